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


class Modulation(NamedTuple):
    """One of AdaLN's scale, shift and gate, seen as [samples, tokens, width] with contiguous rows."""

    values: Slot
    per_token: bool  # otherwise a sample's tokens share one row
    sample_stride: int
    token_stride: int


class AdaNorm(NamedTuple):
    samples: int
    tokens: int  # in each sample
    scale: Modulation
    shift: Modulation
    gate: Modulation | None
    eps: float
    scale_offset: float


class Streams(NamedTuple):
    """The shape of mHC's residual streams."""

    tokens: int
    n: int
    width: int

    @property
    def weights(self) -> int:
        """A token's mixing weights: n for the layer's input, n for its output, then an n by n matrix."""
        return self.n * (self.n + 2)


class Mixing(NamedTuple):
    """How a token's projection becomes its mixing weights."""

    bias: Slot
    alphas: tuple[Slot | None, ...]  # pre, post, res
    fixed_alphas: tuple[float, ...]  # used where `alphas` has None
    repeat: int
    eps: float
    tileops: bool  # the convention, if not DeepSeek's
    norm_eps: float  # added to the mean square, or with `tileops` to its root


class Targets(NamedTuple):
    """What each row of logits is scored against."""

    labels: Slot
    class_weight: Slot | None
    ignored: tuple[int, int]  # the lowest and highest label that is ignored
    smoothing: float
    smooths_per_class: bool  # the uniform part takes each class's weight, rather than the label's


class Mean(NamedTuple):
    """What a loss's sum is divided by: `n_valid`, or else the labels' total weight."""

    n_valid: Slot | None
    counts_ignored: bool  # without class weights, ignored labels count too
    empty_is_zero: bool  # a divisor of zero is replaced by one


class Chunk(NamedTuple):
    """Some of the rows whose labels count: `order[first : first + live]`."""

    order: Slot
    first: int
    live: Slot  # on the device
