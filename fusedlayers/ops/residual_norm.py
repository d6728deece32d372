"""`norm(residual + dropout(x + bias))`, as an op of its own."""

import math
from collections.abc import Collection
from typing import NamedTuple

from fusedlayers.backends.protocols.common import NO_DROPOUT, Dropout, Rows
from fusedlayers.backends.protocols.norm import NormKernels, NormWeights, Residual
from fusedlayers.ops.op import Grads, Layout, Op, norm_input_dtype, rows_obstacle
from fusedlayers.runtime.host import Tensor
from fusedlayers.runtime.planner import Slot

_VECTORS = ("norm_weight", "norm_bias", "bias")  # in the order of the backward kernel's partial sums


class ResidualNormOptions(NamedTuple):
    compute_dtype: str  # of the result
    eps: float
    dropout: float
    rms: bool = False


class ResidualNormInputs(NamedTuple):
    x: Tensor  # [..., width]
    residual: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    bias: Tensor | None
    seed: Tensor | None = None


class ResidualNormSaved(NamedTuple):
    summed: Tensor
    stats: Tensor


class ResidualNorm(Op):
    name = "residual_norm"
    Options = ResidualNormOptions
    Inputs = ResidualNormInputs
    Saved = ResidualNormSaved
    kernels: NormKernels

    @classmethod
    def obstacle(cls, options: ResidualNormOptions, inputs: ResidualNormInputs) -> str | None:
        return rows_obstacle(options.compute_dtype, inputs.x.shape)

    @staticmethod
    def needs_seed(options: ResidualNormOptions) -> bool:
        return options.dropout > 0

    @property
    def _rows(self) -> Rows:
        return Rows(math.prod(self.inputs.x.shape[:-1]))

    @property
    def _norm(self) -> NormWeights:
        return NormWeights(self.inputs.norm_weight, self.inputs.norm_bias, self.options.eps, self.options.rms)

    @property
    def _dropout(self) -> Dropout:
        return Dropout(self.options.dropout, self.inputs.seed, 0) if self.options.dropout else NO_DROPOUT

    def check(self) -> None:
        shape = tuple(self.inputs.x.shape)
        for field, expected in {"residual": shape, **dict.fromkeys(_VECTORS, shape[-1:])}.items():
            tensor = getattr(self.inputs, field)
            if tensor is not None and tuple(tensor.shape) != expected:
                self.refuse(field, list(expected))
        if not 0 <= self.options.dropout <= 1:
            raise ValueError(
                f"{self.name}: the dropout rate must be between 0 and 1, but is {self.options.dropout}"
            )

    def layouts(self) -> list[Layout | None]:
        shape, result = tuple(self.inputs.x.shape), self.plan.dtypes[self.options.compute_dtype]
        stats = (self._rows.total, 2), self.plan.float32
        return [(shape, result), (shape, norm_input_dtype(self.plan, shape[-1], result)), stats]

    def forward(self, keep: bool) -> tuple[Slot, ResidualNormSaved | None]:
        plan, inputs = self.plan, self.inputs
        out, summed, stats = self.allocate(keep)
        residual = Residual(inputs.residual, inputs.bias, self._dropout)
        self.kernels.norm_forward(
            plan, self._rows, inputs.x, out, self._norm, residual, summed=summed, stats=stats
        )
        return out, ResidualNormSaved(summed, stats) if keep else None

    def backward(self, grad_out: Slot, saved: ResidualNormSaved, wanted: Collection[str]) -> Grads:
        plan, inputs = self.plan, self.inputs
        x, residual = inputs.x, inputs.residual
        grad_summed = plan.empty(x.shape, residual.dtype) if "residual" in wanted else None
        shared = (
            grad_summed and not self.options.dropout and x.dtype == residual.dtype
        )  # as for `x + residual`
        grad_branch = plan.empty(x.shape, x.dtype) if "x" in wanted and not shared else None
        grads: Grads = {"x": grad_branch or grad_summed, "residual": grad_summed}
        vectors = [getattr(inputs, name) if name in wanted else None for name in _VECTORS]
        partials = self.kernels.norm_backward(
            plan,
            self._rows,
            grad_out,
            self._norm,
            self._dropout,
            any(vectors),
            summed=saved.summed,
            stats=saved.stats,
            grad_summed=grad_summed,
            grad_branch=grad_branch,
        )
        if partials is not None:
            sums = self.kernels.finish_sums(plan, partials, vectors, [x.shape[-1]] * len(vectors))
            grads.update(zip(_VECTORS, sums, strict=True))
        return grads
