"""AdaLN-Zero: `gate * (scale * layer_norm(x) + shift)`."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from fusedlayers.backends.protocols.ada_norm import AdaNorm, AdaNormKernels, Modulation
from fusedlayers.backends.protocols.norm import SumKernels
from fusedlayers.ops.op import Grads, Layout, Op, rows_obstacle
from fusedlayers.ops.shapes import require_forward_shapes, require_shape
from fusedlayers.runtime.host import Tensor
from fusedlayers.runtime.planner import Slot


class _Kernels(AdaNormKernels, SumKernels, Protocol):
    pass


def modulation_shapes(shape: Sequence[int], width: int) -> list[tuple[int, ...]]:
    """For an `x` of this shape: a row for each token, or for each sample, or one for all."""
    shapes = [(*shape[:-1], width)]
    if len(shape) > 2:
        for samples in (shape[0], 1):
            shapes += [(samples, width), (samples, *[1] * (len(shape) - 2), width)]
    elif len(shape) == 2:
        shapes.append((1, width))
    return [*shapes, (width,)]


class AdaNormOptions(NamedTuple):
    compute_dtype: str
    eps: float
    unit_offset: bool


class AdaNormInputs(NamedTuple):
    x: Tensor  # [samples, ..., width]
    # Each has the shape of `x`, or one row for each sample, or a single row.
    scale: Tensor
    shift: Tensor
    gate: Tensor | None


class AdaNormSaved(NamedTuple):
    stats: Tensor


class AdaLayerNorm(Op):
    name = "ada_layer_norm_zero"
    Options = AdaNormOptions
    Inputs = AdaNormInputs
    Saved = AdaNormSaved
    STRIDED = ("scale", "shift", "gate")
    kernels: _Kernels

    @classmethod
    def obstacle(cls, options: AdaNormOptions, inputs: AdaNormInputs) -> str | None:
        return rows_obstacle(options.compute_dtype, inputs.x.shape)

    def check(self) -> None:
        shape = self.inputs.x.shape
        for name, values in zip(AdaNormInputs._fields[1:], self.inputs[1:], strict=True):
            require_shape(self, name, values, *modulation_shapes(shape, shape[-1]))

    def layouts(self) -> list[Layout | None]:
        x = self.inputs.x
        return [(tuple(x.shape), x.dtype), ((math.prod(x.shape[:-1]), 2), self.plan.float32)]

    def _modulation(self, values: Slot, samples: int) -> Modulation:
        shape, strides, width = values.shape, values.strides, values.shape[-1]
        per_token = shape == self.inputs.x.shape
        token_axes = range(1 if len(shape) > 2 else 0, len(shape) - 1) if per_token else range(0)
        evenly_spaced = all(strides[axis] == strides[axis + 1] * shape[axis + 1] for axis in token_axes[:-1])
        if strides[-1] == 1 and evenly_spaced:
            sample_stride, token_stride = strides[0], strides[-2] if token_axes else 0
        else:
            values = self.plan.contiguous(values)
            sample_stride, token_stride = math.prod(shape[1:]), width
        if samples == 1 or math.prod(shape) == width:
            sample_stride = 0
        return Modulation(values, per_token, sample_stride, token_stride if per_token else 0)

    def _norm(self) -> AdaNorm:
        x, scale, shift, gate = self.inputs
        batched = len(x.shape) > 2
        grid = (x.shape[0] if batched else 1), math.prod(x.shape[1 if batched else 0 : -1])
        modulations = self._modulation(scale, grid[0]), self._modulation(shift, grid[0])
        gate = gate and self._modulation(gate, grid[0])
        return AdaNorm(*grid, *modulations, gate, self.options.eps, float(self.options.unit_offset))

    def forward(self, keep: bool) -> tuple[Slot, AdaNormSaved | None]:
        out, stats = self.allocate(True)  # without `stats` the compiler would round the result differently
        self.kernels.ada_norm_forward(self.plan, self._norm(), self.inputs.x, out, stats)
        return out, AdaNormSaved(stats) if keep else None

    def backward(self, grad_out: Slot, saved: AdaNormSaved, wanted: Collection[str]) -> Grads:
        self.check()
        require_forward_shapes(self, [grad_out], saved)
        inputs = self.inputs
        flags = [name in wanted for name in inputs._fields]
        found = self.kernels.ada_norm_backward(
            self.plan, self._norm(), inputs.x, saved.stats, grad_out, flags
        )
        return {
            name: grad if like.shape == inputs.x.shape else self.kernels.sum_partials(self.plan, grad, like)
            for name, like, grad in zip(inputs._fields, inputs, found, strict=True)
            if grad is not None
        }
