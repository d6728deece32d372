"""The MLP block. Backward recomputes the activation, so only its input is kept."""

from typing import Any

from fusedlayers.backends.protocols.fp8 import Fp8Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.encoder.description import MlpBlock
from fusedlayers.ops.encoder.block import InnerGrads, PlannedBlock
from fusedlayers.ops.encoder.fp8 import Fp8Products
from fusedlayers.runtime.planner import Slot


class PlannedMlp(PlannedBlock):
    block: MlpBlock
    projected: Any

    @property
    def activation(self) -> Activation:
        block = self.block
        return Activation(block.activation, block.gated, self.inner_dropout, block.gate_first)

    def inner_fp8(self, products: Fp8Products) -> Fp8Rows:
        return products.activated(self.activation)

    def inner_forward(self, operand: Slot, keep: bool) -> Slot:
        context, first = self.context, self.first
        if first.adapters:  # they add to the product before the activation
            self.projected = first.forward(operand, with_bias=True)
            return context.kernels.activation_forward(
                context.plan, context.rows, self.projected, self.activation
            )
        hidden, self.projected = context.kernels.activated_linear(
            context.plan,
            context.rows,
            operand,
            first.weight,
            first.transposed,
            first.bias,
            self.activation,
            keep,
        )
        return hidden

    def inner_backward(self, grad_branch: Slot) -> InnerGrads:
        context, last = self.context, self.last
        kernels, plan, rows = context.kernels, context.plan, context.rows
        rest = self.projected, self.activation, last.wants_weights, self.first.wants_biases
        if last.adapters:
            found = kernels.activation_backward(plan, rows, last.input_gradient(grad_branch), *rest)
        else:
            weight = last.weight_for_backward()
            found = kernels.activated_linear_backward(
                plan, rows, grad_branch, weight, not last.transposed, *rest
            )
        grad_projected, hidden, partials = found
        return InnerGrads(grad_projected, partials, hidden)
