"""The records in which ops describe their work to a back end."""

from typing import NamedTuple

from fusedlayers.plan import Slot


class Rows(NamedTuple):
    actual: int
    packed: bool = False  # `actual` then differs from batch to batch
    # When set, each row's result must not depend on `actual`: tiles are chosen for this many rows,
    # and BLAS, which reorders its sums as the row count changes, is never used.
    padded: int = 0
    live: Slot | None = None  # with `padded`: a smaller row count, which is known only on the device


class Norm(NamedTuple):
    weight: Slot | None
    bias: Slot | None
    eps: float
    rms: bool


class Activation(NamedTuple):
    name: str
    gated: bool  # the product's columns are [up, gate], and the result is up * activation(gate)
    rate: float
    seed: Slot | None


class Sequences(NamedTuple):
    """How the rows of a [tokens, width] matrix form a padded [batch, length] grid."""

    batch: int
    length: int
    rows: int
    interleaved: bool  # row = position * batch + sequence
    starts: Slot | None  # packed: [batch + 1], each sequence's first row
    origins: Slot | None  # packed: [rows], each row's sequence * length + position


class Attention(NamedTuple):
    sequences: Sequences
    heads: int
    causal: bool
    rate: float
    seed: Slot | None
    mask: Slot | None  # broadcasts to [batch, heads, length, length]; additive, or True where hidden
    key_bias: Slot | None = None  # these two come from scan_key_mask
    key_extents: Slot | None = None
