"""The records in which ops describe their work to a back end."""

from typing import NamedTuple

from fusedlayers.runtime.planner import Slot


def dropout_scalars(rate: float) -> tuple[int, float]:
    """The `threshold` and `keep_scale` arguments of a kernel."""
    return min(round(rate * 2**32), 2**32 - 1), 0.0 if rate == 1 else 1 / (1 - rate)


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
    rows_read: int = 0  # packed: later kernels read this many rows, so any of no sequence must be zeros


KEY_TILE = 64  # no kernel takes more keys at a time


def key_bias_shape(sequences: Sequences) -> tuple[int, int]:
    """Rows are padded with -inf to whole tiles, so that loading one needs no bounds."""
    return sequences.batch, (sequences.length + KEY_TILE - 1) // KEY_TILE * KEY_TILE


class Attention(NamedTuple):
    sequences: Sequences
    heads: int
    causal: bool
    rate: float
    seed: Slot | None
    mask: Slot | None  # broadcasts to [batch, heads, length, length]; additive, or True where hidden
    key_bias: Slot | None = None  # these two come from scan_key_mask
    key_extents: Slot | None = None
