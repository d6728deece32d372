"""The records in which ops describe their work to a back end."""

from typing import NamedTuple

from fusedlayers.host import Tensor


class Rows(NamedTuple):
    count: int
    # When set, each row's result must not depend on `count`: tiles are chosen for this many rows,
    # and BLAS, which reorders its sums as the row count changes, is never used.
    padded: int = 0


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    rms: bool


class Activation(NamedTuple):
    name: str
    gated: bool  # the product's columns are [up, gate], and the result is up * activation(gate)
    rate: float
    seed: Tensor | None


class Sequences(NamedTuple):
    """How the rows of a [tokens, width] matrix form a padded [batch, length] grid."""

    batch: int
    length: int
    rows: int
    interleaved: bool  # row = position * batch + sequence
    starts: Tensor | None  # packed: [batch + 1], each sequence's first row
    origins: Tensor | None  # packed: [rows], each row's sequence * length + position


class Attention(NamedTuple):
    sequences: Sequences
    heads: int
    causal: bool
    rate: float
    seed: Tensor | None
    mask: Tensor | None  # broadcasts to [batch, heads, length, length]; additive, or True where hidden
    key_bias: Tensor | None = None  # these two come from scan_key_mask
    key_extents: Tensor | None = None
