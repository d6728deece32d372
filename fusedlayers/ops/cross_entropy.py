"""Cross entropy of logits against class labels."""

import math
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from fusedlayers.backends.protocols.loss import LossKernels, Mean, Targets
from fusedlayers.ops.op import MAX_ROWS, Grads, Layout, NothingSaved, Op, rows_obstacle
from fusedlayers.ops.shapes import require_forward_shapes, require_shape
from fusedlayers.runtime.host import Tensor
from fusedlayers.runtime.planner import Slot

MAX_CLASSES = MAX_ROWS


class LossOptions(NamedTuple):
    compute_dtype: str
    result_dtype: str
    reduction: str
    ignore_index: int
    smoothing: float
    # Where Paddle's loss differs from torch's; see `Targets` and `Mean`.
    smooths_per_class: bool = True
    counts_ignored: bool = False
    empty_is_zero: bool = False
    # With a projection:
    weights_out_in: bool = True
    # Which gradients its forward prepares.
    x_gradient: bool = False
    weight_gradient: bool = False
    bias_gradient: bool = False


class CrossEntropyInputs(NamedTuple):
    x: Tensor  # [..., classes]
    labels: Tensor  # int32 or int64, one for each row
    class_weight: Tensor | None
    n_valid: Tensor | None


class CrossEntropySaved(NamedTuple):
    stats: Tensor
    divisor: Tensor | None


class Loss(Op):
    """What the losses share: their targets, and the step from each row's loss to the result."""

    Options = LossOptions
    kernels: LossKernels

    def check_targets(self, classes: int) -> None:
        inputs = self.inputs
        require_shape(self, "labels", inputs.labels, inputs.x.shape[:-1])
        require_shape(self, "the class weight", inputs.class_weight, (classes,))
        require_shape(self, "n_valid", inputs.n_valid, (), (1,))

    @property
    def targets(self) -> Targets:
        options, inputs = self.options, self.inputs
        ignored = (options.ignore_index, options.ignore_index)
        return Targets(
            inputs.labels, inputs.class_weight, ignored, options.smoothing, options.smooths_per_class
        )

    @property
    def result_layout(self) -> Layout:
        shape = tuple(self.inputs.labels.shape) if self.options.reduction == "none" else ()
        return shape, self.plan.dtypes[self.options.result_dtype]

    @property
    def losses_layout(self) -> Layout:
        reduced = self.options.reduction != "none"
        return (tuple(self.inputs.labels.shape), self.plan.float32) if reduced else self.result_layout

    @property
    def divisor_layout(self) -> Layout | None:
        return ((), self.plan.float32) if self.options.reduction == "mean" else None

    def reduce(self, losses: Slot, classes: int) -> tuple[Slot, Slot | None]:
        """The result, and the divisor of a mean."""
        options = self.options
        if options.reduction == "none":
            return losses, None
        mean = None
        if options.reduction == "mean":
            mean = Mean(self.inputs.n_valid, options.counts_ignored, options.empty_is_zero)
        out = self.plan.empty(*self.result_layout)
        return out, self.kernels.reduce_losses(self.plan, losses, classes, self.targets, mean, out)


class CrossEntropy(Loss):
    """Forward keeps two numbers for each row, so backward reads the logits once more and writes once."""

    name = "cross_entropy"
    Inputs = CrossEntropyInputs
    Saved: ClassVar[Any] = CrossEntropySaved

    @classmethod
    def obstacle(cls, options: LossOptions, inputs: CrossEntropyInputs) -> str | None:
        return rows_obstacle(options.compute_dtype, inputs.x.shape, MAX_CLASSES)

    def check(self) -> None:
        self.check_targets(self.inputs.x.shape[-1])

    @property
    def _stats_layout(self) -> Layout:
        return (math.prod(self.inputs.x.shape[:-1]), 2), self.plan.float32

    def layouts(self) -> list[Layout | None]:
        return [self.result_layout, self._stats_layout, self.divisor_layout]

    def forward(self, keep: bool) -> tuple[Any, Any]:
        plan, x = self.plan, self.inputs.x
        losses = plan.empty(*self.losses_layout)
        stats = plan.empty(*self._stats_layout) if keep else None
        self.kernels.score_rows(plan, x, x.shape[-1], self.targets, losses=losses, stats=stats)
        out, divisor = self.reduce(losses, x.shape[-1])
        return out, CrossEntropySaved(stats, divisor) if keep else None

    def backward(self, grad_out: Slot, saved: CrossEntropySaved, wanted: Collection[str]) -> Grads:
        self.check()
        require_forward_shapes(self, [grad_out], saved)
        plan, x = self.plan, self.inputs.x
        grad = plan.empty(x.shape, x.dtype)
        self.kernels.score_rows(
            plan,
            x,
            x.shape[-1],
            self.targets,
            known_stats=saved.stats,
            grad=grad,
            upstream=grad_out,
            divisor=saved.divisor,
        )
        return {"x": grad}


class CrossEntropyWithGrad(CrossEntropy):
    """Returns the mean over `n_valid` and its gradient. Every negative label is ignored."""

    name = "cross_entropy_with_grad"
    Saved = NothingSaved
    results = 2

    @property
    def targets(self) -> Targets:
        return super().targets._replace(ignored=(-(2**63), -1))

    def layouts(self) -> list[Layout | None]:
        return [self.result_layout, (tuple(self.inputs.x.shape), self.inputs.x.dtype)]

    def forward(self, keep: bool) -> tuple[Any, Any]:
        plan, x = self.plan, self.inputs.x
        losses, grad = plan.empty(*self.losses_layout), plan.empty(x.shape, x.dtype)
        self.kernels.score_rows(
            plan, x, x.shape[-1], self.targets, losses=losses, grad=grad, divisor=self.inputs.n_valid
        )
        return (self.reduce(losses, x.shape[-1])[0], grad), ()
