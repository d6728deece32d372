"""The MLP block. Backward recomputes the activation, so only its input is kept."""

from typing import Any

from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.encoder.description import MlpBlock
from fusedlayers.ops.encoder.block import InnerGrads, PlannedBlock
from fusedlayers.runtime.planner import Slot


class PlannedMlp(PlannedBlock):
    block: MlpBlock
    projected: Any

    def inner_forward(self, operand: Slot, keep: bool) -> Slot:
        context, first = self.context, self.first
        self.activation = Activation(self.block.activation, self.block.gated, self.inner_dropout)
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
        grad_projected, hidden, partials = context.kernels.activated_linear_backward(
            context.plan,
            context.rows,
            grad_branch,
            last.weight_for_backward(),
            not last.transposed,
            self.projected,
            self.activation,
            last.wants_weights,
            self.first.wants_biases,
        )
        return InnerGrads(grad_projected, partials, hidden)
