"""One product, or several that share an input and run as one: its forward and its gradients."""

from collections.abc import Iterator, Sequence

from fusedlayers.backends.protocols.attention import Columns
from fusedlayers.backends.protocols.low_rank import Side
from fusedlayers.encoder.checks import sides
from fusedlayers.encoder.description import LowRank, Projection
from fusedlayers.ops.encoder.context import Context
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Slot


class _Adapter:
    """A low-rank term on some of a product's columns."""

    def __init__(self, context: Context, term: LowRank, first_column: int, site: int, plane: int) -> None:
        self.context, self.term, self.first_column = context, term, first_column
        self.dropout, self.plane = context.dropout(term.dropout, site), plane

    def _down(self, x: Slot) -> Side:
        return Side(self.context.inputs[self.term.down], True, Columns(x), self.dropout, self.plane)

    def _up(self, out: Slot) -> Side:
        return Side(self.context.inputs[self.term.up], False, Columns(out, self.first_column))

    def forward(self, x: Slot, out: Slot) -> None:
        kernels, plan, rows = self.context.kernels, self.context.plan, self.context.rows
        self.narrow = kernels.to_low_rank(plan, rows, self._down(x), self.term.scale)
        kernels.add_from_low_rank(plan, rows, self._up(out), self.narrow)
        self.grad_narrow: Slot | None = None

    def _grad_narrow(self, grad: Slot) -> Slot:
        kernels, plan, rows = self.context.kernels, self.context.plan, self.context.rows
        self.grad_narrow = self.grad_narrow or kernels.to_low_rank(
            plan, rows, self._up(grad), self.term.scale
        )
        return self.grad_narrow

    def add_input_gradient(self, grad: Slot, total: Slot) -> None:
        context = self.context
        context.kernels.add_from_low_rank(
            context.plan, context.rows, self._down(total), self._grad_narrow(grad)
        )

    def factor_gradients(self, grad: Slot, x: Slot) -> None:
        context, term, gradient = self.context, self.term, self.context.kernels.factor_gradient
        if term.up in context.wanted:
            context.grads[term.up] = gradient(context.plan, context.rows, self._up(grad), self.narrow)
        if term.down in context.wanted:
            context.grads[term.down] = gradient(
                context.plan, context.rows, self._down(x), self._grad_narrow(grad)
            )


class Product:
    """It needs `prepare_weights`, whose casts and joins do not outlive the call's backward."""

    weight: Slot
    bias: Slot | None
    keeps_cast = True

    def __init__(
        self, context: Context, parts: Sequence[Projection], dtype: DType, site: int, planes: Iterator[int]
    ) -> None:
        """Each adapter's dropout takes one of the `planes` of `site`."""
        self.context, self.parts, self.dtype = context, parts, dtype
        self.transposed = parts[0].out_first
        self.widths = [sides(part, context.inputs)[1] for part in parts]
        self.stored = [context.inputs[part.weight] for part in parts]
        self.adapters = [
            _Adapter(context, term, sum(self.widths[:index]), site, next(planes))
            for index, part in enumerate(parts)
            for term in part.adapters
        ]

    def _joined(
        self, biases: Sequence[Slot | None], last: Slot | None
    ) -> tuple[Slot, Slot | None, Slot | None]:
        if len(self.stored) == 1 and self.stored[0].dtype == self.dtype and last is None:
            return self.stored[0], None, None
        axis, context = 0 if self.transposed else 1, self.context
        return context.kernels.join_parts(context.plan, self.stored, biases, axis, self.dtype, last)

    def prepare_weights(self, last: "Product") -> None:
        """Its own, and in the same launch those of the block's `last` product, which has one part."""
        biases, (stored,) = [self.context.slot(part.bias) for part in self.parts], last.stored
        to_join, to_cast = biases if len(biases) > 1 else [], None if stored.dtype == last.dtype else stored
        self.weight, joined_bias, cast = self._joined(to_join, to_cast)
        self.bias = joined_bias if to_join else biases[0]
        last.weight, last.bias = cast or stored, self.context.slot(last.parts[0].bias)

    def weight_for_backward(self) -> Slot:
        """By default a cast is kept, as in autocast. A mere join is made again, or FSDP could not free it."""
        is_kept = self.keeps_cast and self.stored[0].dtype != self.dtype
        return self.weight if is_kept else self._joined((), None)[0]

    def forward(self, x: Slot, with_bias: bool) -> Slot:
        context, bias = self.context, self.bias if with_bias else None
        out = context.kernels.linear(context.plan, context.rows, x, self.weight, self.transposed, bias)
        for adapter in self.adapters:
            adapter.forward(x, out)
        return out

    def added_to(self, residual: Slot, x: Slot) -> Slot:
        """For a product without adapters."""
        context = self.context
        return context.kernels.linear_added_to(
            context.plan, context.rows, residual, x, self.weight, self.transposed, self.bias
        )

    def input_gradient(self, grad: Slot, added_to: Slot | None = None) -> Slot:
        kernels, plan, rows = self.context.kernels, self.context.plan, self.context.rows
        weight = self.weight_for_backward()
        if added_to is None:
            total = kernels.linear(plan, rows, grad, weight, not self.transposed)
        else:
            total = kernels.linear_added_to(plan, rows, added_to, grad, weight, not self.transposed)
        for adapter in self.adapters:
            adapter.add_input_gradient(grad, total)
        return total

    @property
    def wants_weights(self) -> bool:
        factors = [name for adapter in self.adapters for name in adapter.term[:2]]
        return self.context.wants_any([*factors, *(part.weight for part in self.parts)])

    @property
    def wants_biases(self) -> bool:
        return self.context.wants_any([part.bias for part in self.parts])

    def bias_gradients(self, partials: Slot | None) -> None:
        self.context.finish_sums(partials, [part.bias for part in self.parts], self.widths)

    def weight_gradients(self, grad: Slot, x: Slot) -> None:
        context, kernels, plan = self.context, self.context.kernels, self.context.plan
        for adapter in self.adapters:
            adapter.factor_gradients(grad, x)
        if not context.wants_any([part.weight for part in self.parts]):
            return
        left, right = (grad, x) if self.transposed else (x, grad)
        joined, first = kernels.weight_gradient(plan, context.rows, left, right, self.stored[0].dtype), 0
        for part, stored, width in zip(self.parts, self.stored, self.widths, strict=True):
            if part.weight in context.wanted:
                if self.transposed or len(self.parts) == 1:
                    own = plan.rows_of(joined, first, stored.shape[0])
                else:
                    own = kernels.copy_columns(plan, joined, first, width)
                context.grads[part.weight] = kernels.resized(plan, own, own.shape, stored.dtype)
            first += width
