"""One product, or several that share an input and run as one: its forward and its gradients."""

from collections.abc import Sequence

from fusedlayers.encoder.checks import sides
from fusedlayers.encoder.description import Projection
from fusedlayers.ops.encoder.context import Context
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Slot


class Product:
    """Creating it plans the cast or join of its weights. No such copy outlives the call's backward."""

    def __init__(self, context: Context, parts: Sequence[Projection], dtype: DType) -> None:
        self.context, self.parts, self.dtype = context, parts, dtype
        self.transposed = parts[0].out_first
        self.widths = [sides(part, context.inputs)[1] for part in parts]
        self.stored = [context.inputs[part.weight] for part in parts]
        self.weight, self.bias = self._joined([context.slot(part.bias) for part in parts])

    def _joined(self, biases: Sequence[Slot | None]) -> tuple[Slot, Slot | None]:
        kernels, plan, (first, *others) = self.context.kernels, self.context.plan, self.stored
        if others:
            return kernels.join_parts(plan, self.stored, biases, 0 if self.transposed else 1, self.dtype)
        return kernels.resized(plan, first, first.shape, self.dtype), biases[0] if biases else None

    def weight_for_backward(self) -> Slot:
        """A cast is kept, as autocast keeps it. A mere join is made again, or FSDP could not free it."""
        return self._joined(())[0] if self.stored[0].dtype == self.dtype else self.weight

    def forward(self, x: Slot, with_bias: bool) -> Slot:
        context, bias = self.context, self.bias if with_bias else None
        return context.kernels.linear(context.plan, context.rows, x, self.weight, self.transposed, bias)

    def input_gradient(self, grad: Slot, added_to: Slot | None = None) -> Slot:
        kernels, plan, rows = self.context.kernels, self.context.plan, self.context.rows
        weight = self.weight_for_backward()
        if added_to is None:
            return kernels.linear(plan, rows, grad, weight, not self.transposed)
        return kernels.linear_added_to(plan, rows, added_to, grad, weight, not self.transposed)

    @property
    def wants_weights(self) -> bool:
        return self.context.wants_any([part.weight for part in self.parts])

    @property
    def wants_biases(self) -> bool:
        return self.context.wants_any([part.bias for part in self.parts])

    def bias_gradients(self, partials: Slot | None) -> None:
        self.context.finish_sums(partials, [part.bias for part in self.parts], self.widths)

    def weight_gradients(self, grad: Slot, x: Slot) -> None:
        context, kernels, plan = self.context, self.context.kernels, self.context.plan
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
