"""Cross entropy, and the chunks of rows in which it is joined to the output projection."""

from typing import NamedTuple, Protocol

from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot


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
    unit: Slot | None = None  # one fp32 value, by which the gradient of the chunk's logits was divided
    factors: Slot | None = None  # the same for each row


class Head(NamedTuple):
    """The output projection, padded to a multiple of 8 classes."""

    weight: Slot
    transposed: bool  # it is stored [classes, width]
    bias: Slot | None
    classes: int  # without the padding


class ChunkGradient(NamedTuple):
    chunk: Chunk
    logits: Slot  # their gradient, still to be multiplied by the chunk's `unit` or `factors`
    x: Slot  # the chunk's rows, times its `factors`


class LossKernels(Protocol):
    """The three launchers that write a chunk's gradients multiply them by its `unit`, in fp32.

    `scatter_chunk` and `add_column_sums_of_chunk` also apply its `factors`.
    """

    def score_rows(
        self,
        plan: Planner,
        logits: Slot,
        classes: int,
        targets: Targets,
        *,
        chunk: Chunk | None = None,
        losses: Slot | None = None,
        stats: Slot | None = None,
        bounds: Slot | None = None,
        known_stats: Slot | None = None,
        grad: Slot | None = None,
        upstream: Slot | None = None,
        divisor: Slot | None = None,
    ) -> None:
        """Fill any of `losses`, `stats` [rows, 2], `bounds` and `grad`, which `upstream / divisor` scales.

        `grad` may be `logits` itself. With the `known_stats` of an earlier call, it is the only result.
        `bounds` receives, for each row of `logits` that counts, a bound on its unscaled gradient's magnitude.
        With a `chunk`, `logits` holds that chunk's rows. Labels, losses, stats and `upstream` cover all rows.
        """

    def score_exponentials(
        self,
        plan: Planner,
        chunk: Chunk,
        x: Slot,
        head: Head,
        targets: Targets,
        losses: Slot | None,
        upstream: Slot | None,
        wants_x: bool,
    ) -> ChunkGradient:
        """The projection and `score_rows` in one pass, for bf16 or fp32 and targets without smoothing.

        Unless it `wants_x`, the result's `x` lacks the factors.
        """

    def reduce_losses(
        self, plan: Planner, losses: Slot, classes: int, targets: Targets, mean: Mean | None, out: Slot
    ) -> Slot | None:
        """Write the sum of the fp32 `losses` to `out`, or their `mean`, whose divisor is then returned."""

    def counted_rows(self, plan: Planner, targets: Targets) -> tuple[Slot, Slot]:
        """The indices of the rows whose labels are not ignored, in order, and how many they are."""

    def gather_chunk(
        self, plan: Planner, x: Slot, order: Slot, count: Slot, first: int, size: int, dtype: DType
    ) -> tuple[Chunk, Slot]:
        """Up to `size` rows of `x`, from `order[first]` on."""

    def float16_unit(self, plan: Planner, chunk: Chunk, bounds: Slot) -> Slot:
        """The smallest power of two that, as a divisor, makes the chunk's finite `bounds` fit in fp16."""

    def scatter_chunk(self, plan: Planner, chunk: Chunk, rows: Slot, target: Slot) -> None:
        """Write `rows` to the rows of `target` that the chunk was gathered from."""

    def add_product_over_chunk(self, plan: Planner, chunk: Chunk, left: Slot, right: Slot, out: Slot) -> None:
        """`out += left.T @ right`, in fp32. The first chunk overwrites `out`."""

    def add_column_sums_of_chunk(self, plan: Planner, chunk: Chunk, matrix: Slot, out: Slot) -> None:
        """`out += matrix.sum(0)`, in fp32. The first chunk overwrites `out`."""
