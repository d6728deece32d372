"""Cross entropy of `x @ weight + bias`, a chunk of rows at a time, over the rows whose labels count.

How many rows count is known only on the device, so every chunk is launched and the empty ones exit.
For a sum or a mean, forward turns each chunk's logits into gradients while it has them, and backward only
scales those. Without a reduction, backward has a factor for each row and computes the logits again.

Forward does not know the loss scale, which keeps small gradients from underflowing in fp16. So it gives each
chunk's gradient the largest scale that fp16 can hold, and takes that scale out of the products in fp32.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.loss import Chunk, ChunkGradient, Head, LossKernels
from fusedlayers.backends.protocols.matmul import MatmulKernels
from fusedlayers.ops.cross_entropy import MAX_CLASSES, Loss, LossOptions
from fusedlayers.ops.op import Grads, Layout, rows_obstacle
from fusedlayers.ops.shapes import require_forward_shapes, require_shape
from fusedlayers.runtime.host import Tensor
from fusedlayers.runtime.planner import Slot

_BAND = 128  # rows in a tile of the products
# Each chunk reads and writes the weight's whole fp32 gradient, which costs as much as multiplying 700 rows.
MAX_CHUNK_ROWS = 44 * _BAND
_MANY_CLASSES = 2**16  # beyond this a chunk is half as tall, to bound its memory


class _Kernels(LossKernels, MatmulKernels, Protocol):
    pass


class LinearLossInputs(NamedTuple):
    x: Tensor  # [..., width]
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    class_weight: Tensor | None
    n_valid: Tensor | None


class LinearLossSaved(NamedTuple):
    # Gradients of the losses' sum. None is in fp16, where it could underflow before backward scales it.
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    divisor: Tensor | None


def _rows_of(chunk: Chunk, x: Slot) -> Rows:
    return Rows(x.shape[0], packed=True, tiled_for=x.shape[0], live=chunk.live)


class LinearCrossEntropy(Loss):
    name = "linear_cross_entropy"
    Inputs = LinearLossInputs
    Saved = LinearLossSaved
    kernels: _Kernels

    @classmethod
    def obstacle(cls, options: LossOptions, inputs: LinearLossInputs) -> str | None:
        if not 0 < inputs.weight.shape[0 if options.weights_out_in else 1] <= MAX_CLASSES:
            return f"the kernels take 1 to {MAX_CLASSES} classes"
        return rows_obstacle(options.compute_dtype, inputs.x.shape)

    @property
    def _classes(self) -> int:
        return self.inputs.weight.shape[0 if self.options.weights_out_in else 1]

    def check(self) -> None:
        inputs, shape = self.inputs, (self._classes, self.inputs.x.shape[-1])
        require_shape(self, "weight", inputs.weight, shape if self.options.weights_out_in else shape[::-1])
        require_shape(self, "bias", inputs.bias, shape[:1])
        self.check_targets(self._classes)

    @property
    def _scales_chunks(self) -> bool:
        return self.options.compute_dtype == "float16" and self.options.reduction != "none"

    def _gradient_layouts(self) -> list[Layout]:
        """The vocabulary is padded to a multiple of 8, which wide loads and TMA need."""
        x, padded, float32 = self.inputs.x, (self._classes + 7) // 8 * 8, self.plan.float32
        weight_shape = (padded, x.shape[-1]) if self.options.weights_out_in else (x.shape[-1], padded)
        widens = x.dtype == self.plan.dtypes["float16"] and self.options.reduction != "none"
        return [
            (tuple(x.shape), float32 if widens else x.dtype),
            (weight_shape, float32),
            ((padded,), float32),
        ]

    @property
    def _prepared(self) -> list[bool]:
        options = self.options
        flags = options.x_gradient, options.weight_gradient, options.bias_gradient
        return [flag and options.reduction != "none" for flag in flags]

    def layouts(self) -> list[Layout | None]:
        pairs = zip(self._gradient_layouts(), self._prepared, strict=True)
        return [
            self.result_layout,
            *(layout if flag else None for layout, flag in pairs),
            self.divisor_layout,
        ]

    def _score(
        self,
        chunk: Chunk,
        x: Slot,
        head: Head,
        losses: Slot | None,
        wanted: list[bool],
        upstream: Slot | None,
    ) -> ChunkGradient:
        """Fill `losses`. The result holds a gradient only if some are `wanted`."""
        kernels, plan, differentiates = self.kernels, self.plan, any(wanted)
        if self.options.compute_dtype != "float16" and not self.targets.smoothing:
            return kernels.score_exponentials(plan, chunk, x, head, self.targets, losses, upstream, wanted[1])
        logits = kernels.linear(plan, _rows_of(chunk, x), x, head.weight, head.transposed, head.bias)
        scored = plan, logits, self._classes, self.targets
        if not (differentiates and self._scales_chunks):
            grad = logits if differentiates else None
            kernels.score_rows(*scored, chunk=chunk, losses=losses, grad=grad, upstream=upstream)
            return ChunkGradient(chunk, logits, x)
        stats = plan.empty((math.prod(self.inputs.labels.shape), 2), plan.float32)
        bounds = plan.empty(logits.shape[:1], plan.float32)
        kernels.score_rows(*scored, chunk=chunk, losses=losses, stats=stats, bounds=bounds)
        unit = kernels.float16_unit(plan, chunk, bounds)
        kernels.score_rows(*scored, chunk=chunk, known_stats=stats, grad=logits, divisor=unit)
        return ChunkGradient(chunk._replace(unit=unit), logits, x)

    def _input_gradient(self, rows: Rows, grad: Slot, weight: Slot) -> Slot:
        kernels, plan, transposed = self.kernels, self.plan, not self.options.weights_out_in
        if not self._scales_chunks:
            return kernels.linear(plan, rows, grad, weight, transposed)
        # `grad` fills fp16's range, so its product needs fp32's.
        zeros = plan.zeros((grad.shape[0], self.inputs.x.shape[-1]), plan.float32)
        return kernels.linear_added_to(plan, rows, zeros, grad, weight, transposed)

    def _sweep(self, losses: Slot | None, wanted: list[bool], upstream: Slot | None) -> list[Any]:
        """Fill `losses`, and return the `wanted` gradients of `x`, the padded weight and the padded bias."""
        kernels, plan, inputs, out_in = self.kernels, self.plan, self.inputs, self.options.weights_out_in
        compute, layouts = plan.dtypes[self.options.compute_dtype], self._gradient_layouts()
        weight = kernels.resized(plan, inputs.weight, layouts[1][0], compute)
        bias = inputs.bias and kernels.resized(plan, inputs.bias, layouts[2][0], inputs.bias.dtype)
        head = Head(weight, out_in, bias, self._classes)
        grad_x = plan.zeros(*layouts[0]) if wanted[0] else None
        grad_weight = plan.empty(*layouts[1]) if wanted[1] else None
        grad_bias = plan.empty(*layouts[2]) if wanted[2] else None

        order, count = kernels.counted_rows(plan, self.targets)
        total = max(1, math.prod(inputs.labels.shape))  # the first chunk initialises the gradients
        most = MAX_CHUNK_ROWS // (2 if self._classes > _MANY_CLASSES else 1)
        size = min(most, math.ceil(total / (2 * _BAND)) * _BAND)
        for first in range(0, total, size):
            chunk, x = kernels.gather_chunk(plan, inputs.x, order, count, first, size, compute)
            chunk, grad, x = self._score(chunk, x, head, losses, wanted, upstream)
            if grad_x:
                kernels.scatter_chunk(
                    plan, chunk, self._input_gradient(_rows_of(chunk, x), grad, weight), grad_x
                )
            if grad_weight:
                kernels.add_product_over_chunk(
                    plan, chunk, *((grad, x) if out_in else (x, grad)), grad_weight
                )
            if grad_bias:
                kernels.add_column_sums_of_chunk(plan, chunk, grad, grad_bias)
        return [grad_x, grad_weight, grad_bias]

    def forward(self, keep: bool) -> tuple[Slot, LinearLossSaved | None]:
        losses = self.plan.zeros(*self.losses_layout)
        grads = self._sweep(losses, [keep and flag for flag in self._prepared], None)
        out, divisor = self.reduce(losses, self._classes)
        return out, LinearLossSaved._make([*grads, divisor]) if keep else None

    def backward(self, grad_out: Slot, saved: LinearLossSaved, wanted: Collection[str]) -> Grads:
        self.check()
        require_forward_shapes(self, [grad_out], saved)
        names = LinearLossSaved._fields[:3]
        if self.options.reduction == "none":
            grads, scaling = self._sweep(None, [name in wanted for name in names], grad_out), []
        else:
            grads, scaling = list(saved[:3]), [grad_out, saved.divisor]
        return {
            name: self.kernels.resized(self.plan, grad, like.shape, like.dtype, *scaling)
            for name, like, grad in zip(names, self.inputs, grads, strict=False)
            if name in wanted
        }
