"""What the two blocks of an encoder layer share.

Each is `norm(x + dropout(out_projection(inner(x))))`, or with the norm first,
`x + dropout(out_projection(inner(norm(x))))`. `inner` begins with the input projection.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from fusedlayers.backends.protocols.common import NO_DROPOUT, Dropout, Rows
from fusedlayers.backends.protocols.norm import NormWeights, Residual
from fusedlayers.ops.block_types import BlockInputs, BlockOptions, BlockSaved
from fusedlayers.ops.op import MAX_ROWS, MAX_WIDTH, Grads, Layout, Op
from fusedlayers.runtime.host import FLOAT_DTYPES, DType
from fusedlayers.runtime.planner import Planner, Slot

_IN_WEIGHTS = ("in_weight", "in_weight_2", "in_weight_3")
_IN_BIASES = ("in_bias", "in_bias_2", "in_bias_3")


class InnerGrads(NamedTuple):
    projected: Slot  # the gradient of the input projection's result
    partials: Slot | None  # partial sums of its columns
    hidden: Any  # not a gradient: the output projection's operand


class Block(Op):
    dropout_site: int  # tells the residual dropouts of one layer apart
    Options = BlockOptions
    Inputs = BlockInputs
    Saved = BlockSaved
    STRIDED = (BlockInputs._fields.index("key_mask"), BlockInputs._fields.index("mask"))

    def __init__(
        self, kernels: ModuleType, plan: Planner, options: BlockOptions, inputs: BlockInputs
    ) -> None:
        super().__init__(kernels, plan, options, inputs)
        self.compute = plan.dtypes[options.compute_dtype]
        *leading, self.width = inputs.x.shape
        self.count = math.prod(leading)
        self.rows = Rows(self.count, inputs.slots is not None)
        self.norm = NormWeights(inputs.norm_weight, inputs.norm_bias, options.eps, options.rms_norm)
        self.parts = 1 if inputs.in_weight_2 is None else 2 if inputs.in_weight_3 is None else 3
        self.out_axis = 0 if options.weights_out_in else 1

    @classmethod
    def obstacle(cls, options: BlockOptions, inputs: BlockInputs) -> str | None:
        shape = inputs.x.shape
        if options.compute_dtype not in FLOAT_DTYPES or options.result_dtype not in FLOAT_DTYPES:
            return f"the kernels take {', '.join(FLOAT_DTYPES)}"
        if shape[-1] > MAX_WIDTH:
            return f"the width is above {MAX_WIDTH}"
        if math.prod(shape[:-1]) > MAX_ROWS:
            return f"there are more than {MAX_ROWS} tokens"
        return None

    @staticmethod
    def needs_seed(options: BlockOptions) -> bool:
        return options.inner_dropout > 0 or options.residual_dropout > 0

    @abstractmethod
    def inner_widths(self) -> tuple[int, int]:
        """Widths of the input projection's result and of the output projection's operand."""

    @abstractmethod
    def inner_layouts(self) -> dict[str, Layout]:
        """Shapes and dtypes of what `inner_forward` keeps, besides `projected`."""

    @abstractmethod
    def inner_forward(
        self, rows: Rows, operand: Slot, weight: Slot, bias: Slot | None, keep: bool
    ) -> tuple[Slot, dict[str, Slot | None]]:
        """The output projection's operand, and fields of `BlockSaved`."""

    @abstractmethod
    def inner_backward(
        self,
        grad_branch: Slot,
        saved: BlockSaved,
        wanted: Collection[str],
        want_partials: bool,
        grads: Grads,
    ) -> InnerGrads:
        """Carry `grad_branch` back to the input projection. Gradients of other inputs go into `grads`."""

    def check(self) -> None:
        inputs, options, width = self.inputs, self.options, self.width
        projected, hidden = self.inner_widths()
        part = projected // self.parts
        in_shape, out_shape = (
            ((part, width), (width, hidden)) if options.weights_out_in else ((width, part), (hidden, width))
        )
        expected = ((width,), (width,), out_shape, (width,), *(in_shape, (part,)) * self.parts)
        for index, shape in enumerate(expected, 1):
            if inputs[index] is not None and tuple(inputs[index].shape) != shape:
                self.refuse(inputs._fields[index], list(shape))
        if not (0 <= options.inner_dropout <= 1 and 0 <= options.residual_dropout <= 1):
            rates = f"{options.inner_dropout} and {options.residual_dropout}"
            raise ValueError(f"{self.name}: dropout rates must be between 0 and 1, but are {rates}")

    def layouts(self) -> list[Layout | None]:
        result = self.plan.dtypes[self.options.result_dtype]
        rows = (self.count, self.width)
        saved: dict[str, Layout] = (
            {"normed": (rows, self.compute)}
            if self.options.norm_first
            else {"summed": (rows, self.norm_input_dtype(result))}
        )
        saved["norm_stats"] = ((self.count, 2), self.plan.float32)
        saved["projected"] = ((self.count, self.inner_widths()[0]), self.compute)
        saved |= self.inner_layouts()
        return [(tuple(self.inputs.x.shape), result), *map(saved.get, BlockSaved._fields)]

    def dropout(self, rate: float, site: int) -> Dropout:
        return Dropout(rate, self.inputs.seed, site) if rate else NO_DROPOUT

    def operand(self, tensor: Slot) -> Slot:
        return self.kernels.resized(self.plan, tensor, tensor.shape, self.compute)

    def _in_projection(self, with_bias: bool) -> tuple[Slot, Slot | None]:
        if self.parts == 1:
            return self.operand(self.inputs.in_weight), self.inputs.in_bias
        weights = [getattr(self.inputs, name) for name in _IN_WEIGHTS[: self.parts]]
        biases = [getattr(self.inputs, name) for name in _IN_BIASES[: self.parts] if with_bias]
        return self.kernels.join_parts(self.plan, weights, biases, self.out_axis, self.compute)

    def forward(self, keep: bool) -> tuple[Slot, BlockSaved | None]:
        kernels, plan, options, inputs, count = self.kernels, self.plan, self.options, self.inputs, self.count
        x, result = inputs.x, plan.dtypes[options.result_dtype]
        if keep and inputs.row_count is not None:
            raise RuntimeError(
                f"{self.name}: tokens packed with gradients off cannot be used with gradients on"
            )
        # Packed inference promises each sequence the same bits whatever else is in the batch.
        rows = self.rows
        if rows.packed and not keep:
            rows = Rows(count, True, math.prod(inputs.slots.shape), inputs.row_count)
        norm_stats = plan.empty((count, 2), plan.float32) if keep else None
        normed = summed = None
        if options.norm_first:
            operand = normed = plan.empty((count, self.width), self.compute)
            kernels.norm_forward(plan, rows, x, normed, self.norm, stats=norm_stats)
        else:
            operand = self.operand(x)

        hidden, saved = self.inner_forward(rows, operand, *self._in_projection(True), keep)
        branch = kernels.linear(plan, rows, hidden, self.operand(inputs.out_weight), options.weights_out_in)

        out = plan.empty(x.shape, result)
        residual = Residual(x, inputs.out_bias, self.dropout(options.residual_dropout, self.dropout_site))
        if options.norm_first:
            kernels.norm_forward(plan, rows, branch, out, None, residual)
        else:
            summed = plan.empty((count, self.width), self.norm_input_dtype(result)) if keep else None
            kernels.norm_forward(
                plan, rows, branch, out, self.norm, residual, summed=summed, stats=norm_stats
            )
        return out, BlockSaved(normed, summed, norm_stats, **saved) if keep else None

    def recomputes_x(self, previous: Op) -> bool:
        """This takes 1% more time for 8% less memory, or no more time where `x` has to be cast anyway."""
        if not isinstance(previous, Block) or previous.options.norm_first or self.options.norm_first:
            return False
        return self.rows.packed or self.inputs.x.dtype != self.compute

    def result_again(self, saved: BlockSaved, dtype: DType) -> Slot:
        out = self.plan.empty((self.count, self.width), dtype)
        self.kernels.norm_forward(self.plan, self.rows, saved.summed, out, self.norm)
        return out

    def backward(self, grad_out: Slot, saved: BlockSaved, wanted: Collection[str]) -> Grads:
        plan, options, inputs = self.plan, self.options, self.inputs
        grads: Grads = {}
        grad_residual, grad_branch = self._residual_backward(grad_out, saved, wanted, grads)
        biases = _IN_BIASES[: self.parts]
        want_partials = any(name in wanted for name in biases)
        grad_projected, partials, hidden = self.inner_backward(
            grad_branch, saved, wanted, want_partials, grads
        )
        self._finish_sums(partials, biases, wanted, grads)

        # The two products come together, so that BLAS breaks the run of launches only once.
        weights, operand = _IN_WEIGHTS[: self.parts], None
        if any(name in wanted for name in weights):
            operand = saved.normed or (
                self.recompute_x(self.compute) if self.recompute_x else self.operand(inputs.x)
            )
        if "out_weight" in wanted:
            grads["out_weight"] = self._weight_gradient(grad_branch, hidden, inputs.out_weight.dtype)
        if operand:
            grad = self._weight_gradient(grad_projected, operand, inputs.in_weight.dtype)
            grads.update(zip(weights, plan.split(grad, self.parts, self.out_axis), strict=True))

        transposed = not options.weights_out_in
        if not options.norm_first:
            if "x" in wanted:
                grads["x"] = self.kernels.linear_added_to(
                    plan, self.rows, grad_residual, grad_projected, self._in_projection(False)[0], transposed
                )
        elif "x" in wanted or "norm_weight" in wanted or "norm_bias" in wanted:
            grad_normed = self.kernels.linear(
                plan, self.rows, grad_projected, self._in_projection(False)[0], transposed
            )
            grads["x"] = plan.empty(inputs.x.shape, inputs.x.dtype) if "x" in wanted else None
            self._norm_backward(
                grad_normed,
                self.norm,
                NO_DROPOUT,
                ("norm_weight", "norm_bias", ""),
                wanted,
                grads,
                summed=inputs.x,
                stats=saved.norm_stats,
                grad_skip=grad_out,
                grad_summed=grads["x"],
            )
        return grads

    def _residual_backward(
        self, grad_out: Slot, saved: BlockSaved, wanted: Collection[str], grads: Grads
    ) -> tuple[Any, Any]:
        """Gradients of the post-norm residual and of the output projection's result."""
        plan, options, x = self.plan, self.options, self.inputs.x
        rate = options.residual_dropout
        grad_residual = None if options.norm_first or "x" not in wanted else plan.empty(x.shape, x.dtype)
        twin = grad_out if options.norm_first else grad_residual
        shares_twin = twin is not None and not rate and twin.dtype == self.compute
        grad_branch = None if shares_twin else plan.empty((self.count, self.width), self.compute)
        self._norm_backward(
            grad_out,
            None if options.norm_first else self.norm,
            self.dropout(rate, self.dropout_site),
            ("", "", "out_bias") if options.norm_first else ("norm_weight", "norm_bias", "out_bias"),
            wanted,
            grads,
            summed=saved.summed,
            stats=saved.norm_stats,
            grad_summed=grad_residual,
            grad_branch=grad_branch,
        )
        return grad_residual, twin if shares_twin else grad_branch

    def _norm_backward(
        self,
        grad: Slot,
        norm: NormWeights | None,
        dropout: Dropout,
        sums: Sequence[str],
        wanted: Collection[str],
        grads: Grads,
        **tensors: Any,
    ) -> None:
        want_partials = any(name in wanted for name in sums)
        partials = self.kernels.norm_backward(
            self.plan, self.rows, grad, norm, dropout, want_partials, **tensors
        )
        self._finish_sums(partials, sums, wanted, grads)

    def _finish_sums(
        self, partials: Slot | None, names: Sequence[str], wanted: Collection[str], grads: Grads
    ) -> None:
        if partials is not None:
            parameters = [getattr(self.inputs, name) if name in wanted else None for name in names]
            widths = [partials.shape[1] // len(names)] * len(names)
            for name, grad in zip(
                names, self.kernels.finish_sums(self.plan, partials, parameters, widths), strict=True
            ):
                if grad is not None:
                    grads[name] = grad

    def _weight_gradient(self, grad: Slot, operand: Slot, dtype: DType) -> Slot:
        left, right = (grad, operand) if self.options.weights_out_in else (operand, grad)
        return self.kernels.weight_gradient(self.plan, self.rows, left, right, dtype)
