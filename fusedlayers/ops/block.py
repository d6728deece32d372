"""What the two blocks of an encoder layer share.

Each is `norm(x + dropout(out_projection(inner(x))))`, or with the norm first,
`x + dropout(out_projection(inner(norm(x))))`. `inner` begins with the input projection.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from fusedlayers.backends.arguments import Norm, Rows
from fusedlayers.host import FLOAT_DTYPES, DType, Host, Tensor
from fusedlayers.ops.block_types import BlockInputs, BlockOptions, BlockSaved

MAX_WIDTH = 32768  # the norm kernels hold a whole row
MAX_ROWS = 2**30  # row indices are 32-bit, although addresses are not

_IN_WEIGHTS = ("in_weight", "in_weight_2", "in_weight_3")
_IN_BIASES = ("in_bias", "in_bias_2", "in_bias_3")

Grads = dict[str, Tensor | None]
Layout = tuple[tuple[int, ...], DType]


class InnerGrads(NamedTuple):
    projected: Tensor  # the gradient of the input projection's result
    partials: Tensor | None  # partial sums of its columns
    hidden: Tensor | None  # not a gradient: the output projection's operand


class Block(ABC):
    """One call of a block, forward or backward."""

    name: ClassVar[str]
    Options = BlockOptions
    Inputs = BlockInputs
    Saved = BlockSaved

    def __init__(self, kernels: ModuleType, host: Host, options: BlockOptions, inputs: BlockInputs) -> None:
        self.kernels, self.host, self.options, self.inputs = kernels, host, options, inputs
        self.compute = host.dtypes[options.compute_dtype]
        *leading, self.width = inputs.x.shape
        self.count = math.prod(leading)
        self.norm = Norm(inputs.norm_weight, inputs.norm_bias, options.eps, options.rms_norm)
        self.parts = 1 if inputs.in_weight_2 is None else 2 if inputs.in_weight_3 is None else 3
        self.out_axis = 0 if options.weights_out_in else 1

    @classmethod
    def obstacle(cls, options: BlockOptions, inputs: BlockInputs) -> str | None:
        """Why the kernels do not cover these valid inputs, if they do not."""
        shape = inputs.x.shape
        if options.compute_dtype not in FLOAT_DTYPES or options.result_dtype not in FLOAT_DTYPES:
            return f"the kernels take {', '.join(FLOAT_DTYPES)}"
        if shape[-1] > MAX_WIDTH:
            return f"the width is above {MAX_WIDTH}"
        if math.prod(shape[:-1]) > MAX_ROWS:
            return f"there are more than {MAX_ROWS} tokens"
        return None

    @abstractmethod
    def inner_widths(self) -> tuple[int, int]:
        """Widths of the input projection's result and of the output projection's operand."""

    @abstractmethod
    def inner_layouts(self) -> dict[str, Layout]:
        """Shapes and dtypes of what `inner_forward` keeps, besides `projected`."""

    @abstractmethod
    def inner_forward(
        self, rows: Rows, operand: Tensor, weight: Tensor, bias: Tensor | None, keep: bool
    ) -> tuple[Tensor, dict[str, Tensor | None]]:
        """The output projection's operand, and fields of `BlockSaved`."""

    @abstractmethod
    def inner_backward(
        self,
        grad_branch: Tensor,
        saved: BlockSaved,
        wanted: Collection[str],
        want_partials: bool,
        grads: Grads,
    ) -> InnerGrads:
        """Carry `grad_branch` back to the input projection. Gradients of other inputs go into `grads`."""

    def check(self) -> None:
        """Raise for shapes that would make a kernel read out of bounds."""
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

    def refuse(self, field: str, expected: object) -> None:
        actual = list(getattr(self.inputs, field).shape)
        raise RuntimeError(f"{self.name}: {field} has shape {actual}, expected {expected}")

    def layouts(self) -> tuple[Layout, dict[str, Layout]]:
        """Shapes and dtypes of the result and of the saved tensors, for compilers that trace without data."""
        result = self.host.dtypes[self.options.result_dtype]
        rows = (self.count, self.width)
        saved = {"normed": (rows, self.compute)} if self.options.norm_first else {"summed": (rows, result)}
        saved["norm_stats"] = ((self.count, 2), self.host.float32)
        saved["projected"] = ((self.count, self.inner_widths()[0]), self.compute)
        return (tuple(self.inputs.x.shape), result), saved | self.inner_layouts()

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == self.compute else self.host.cast(tensor, self.compute)

    def _in_weight(self) -> Tensor:
        if self.parts == 1:
            return self.operand(self.inputs.in_weight)
        parts = [getattr(self.inputs, name) for name in _IN_WEIGHTS[: self.parts]]
        return self.operand(self.host.concat(parts, self.out_axis))

    def _in_bias(self) -> Tensor | None:
        if self.parts == 1:
            return self.inputs.in_bias
        parts = [getattr(self.inputs, name) for name in _IN_BIASES[: self.parts]]
        model = next((part for part in parts if part is not None), None)
        if model is None:
            return None
        return self.host.concat(
            [self.host.zeros(model.shape, model.dtype) if part is None else part for part in parts], 0
        )

    def forward(self, keep: bool) -> tuple[Tensor, BlockSaved | None]:
        """The result and, with `keep`, what `backward` needs."""
        kernels, host, options, inputs, count = self.kernels, self.host, self.options, self.inputs, self.count
        x, result = inputs.x, host.dtypes[options.result_dtype]
        # Packed inference promises each sequence the same bits whatever else is in the batch.
        rows = Rows(count, 0 if keep or inputs.slots is None else math.prod(inputs.slots.shape))
        norm_stats = host.empty((count, 2), host.float32) if keep else None
        normed = summed = None
        if options.norm_first:
            operand = normed = host.empty((count, self.width), self.compute)
            kernels.norm_forward(host, count, x, normed, self.norm, stats=norm_stats)
        else:
            operand = self.operand(x)

        hidden, saved = self.inner_forward(rows, operand, self._in_weight(), self._in_bias(), keep)
        branch = kernels.linear(host, rows, hidden, self.operand(inputs.out_weight), options.weights_out_in)
        del hidden

        out = host.empty(x.shape, result)
        residual = (inputs.out_bias, x, options.residual_dropout, inputs.seed)
        if options.norm_first:
            kernels.norm_forward(host, count, branch, out, None, *residual)
        else:
            summed = host.empty((count, self.width), result) if keep else None
            kernels.norm_forward(host, count, branch, out, self.norm, *residual, summed, norm_stats)
        return out, BlockSaved(normed, summed, norm_stats, **saved) if keep else None

    def backward(self, grad_out: Tensor, saved: BlockSaved, wanted: Collection[str]) -> Grads:
        """Gradients of the inputs named in `wanted`, each in its input's shape and dtype."""
        host, options, inputs = self.host, self.options, self.inputs
        grads: Grads = {}
        grad_residual, grad_branch = self._residual_backward(grad_out, saved, wanted, grads)
        biases = _IN_BIASES[: self.parts]
        want_partials = any(name in wanted for name in biases)
        grad_projected, partials, hidden = self.inner_backward(
            grad_branch, saved, wanted, want_partials, grads
        )
        if "out_weight" in wanted:
            grads["out_weight"] = self._weight_gradient(grad_branch, hidden, inputs.out_weight.dtype)
        del grad_branch, hidden
        self._finish_sums(partials, biases, wanted, grads)

        weights = _IN_WEIGHTS[: self.parts]
        if any(name in wanted for name in weights):
            operand = saved.normed if options.norm_first else self.operand(inputs.x)
            grad = self._weight_gradient(grad_projected, operand, inputs.in_weight.dtype)
            grads.update(
                zip(
                    weights,
                    (grad,) if self.parts == 1 else host.split(grad, self.parts, self.out_axis),
                    strict=True,
                )
            )

        transposed = not options.weights_out_in
        if not options.norm_first:
            if "x" in wanted:
                grads["x"] = host.matmul_add(grad_residual, grad_projected, self._in_weight(), transposed)
        elif "x" in wanted or "norm_weight" in wanted or "norm_bias" in wanted:
            grad_normed = self.kernels.linear(
                host, Rows(self.count), grad_projected, self._in_weight(), transposed
            )
            grads["x"] = host.empty(inputs.x.shape, inputs.x.dtype) if "x" in wanted else None
            self._norm_backward(
                grad_normed,
                self.norm,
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
        self, grad_out: Tensor, saved: BlockSaved, wanted: Collection[str], grads: Grads
    ) -> tuple[Tensor | None, Tensor]:
        """Gradients of the post-norm residual and of the output projection's result."""
        host, options, x = self.host, self.options, self.inputs.x
        rate = options.residual_dropout
        grad_residual = None if options.norm_first or "x" not in wanted else host.empty(x.shape, x.dtype)
        twin = grad_out if options.norm_first else grad_residual
        shares_twin = twin is not None and not rate and twin.dtype == self.compute
        grad_branch = None if shares_twin else host.empty((self.count, self.width), self.compute)
        self._norm_backward(
            grad_out,
            None if options.norm_first else self.norm,
            ("", "", "out_bias") if options.norm_first else ("norm_weight", "norm_bias", "out_bias"),
            wanted,
            grads,
            summed=saved.summed,
            stats=saved.norm_stats,
            rate=rate,
            seed=self.inputs.seed,
            grad_summed=grad_residual,
            grad_branch=grad_branch,
        )
        return grad_residual, twin if shares_twin else grad_branch

    def _norm_backward(
        self,
        grad: Tensor,
        norm: Norm | None,
        sums: Sequence[str],
        wanted: Collection[str],
        grads: Grads,
        **tensors: Any,
    ) -> None:
        want_partials = any(name in wanted for name in sums)
        partials = self.kernels.norm_backward(self.host, self.count, grad, norm, want_partials, **tensors)
        self._finish_sums(partials, sums, wanted, grads)

    def _finish_sums(
        self, partials: Tensor | None, names: Sequence[str], wanted: Collection[str], grads: Grads
    ) -> None:
        if partials is not None:
            parameters = [getattr(self.inputs, name) if name in wanted else None for name in names]
            for name, grad in zip(
                names, self.kernels.finish_sums(self.host, partials, parameters), strict=True
            ):
                if grad is not None:
                    grads[name] = grad

    def _weight_gradient(self, grad: Tensor, operand: Tensor, dtype: DType) -> Tensor:
        left, right = (grad, operand) if self.options.weights_out_in else (operand, grad)
        product = self.host.matmul_over_rows(left, right)
        return product if product.dtype == dtype else self.host.cast(product, dtype)
