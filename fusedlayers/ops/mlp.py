"""The MLP block. Backward recomputes the activation, so only its input is kept."""

from collections.abc import Collection

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.ops.block import Block, InnerGrads
from fusedlayers.ops.block_types import BlockInputs, BlockOptions, BlockSaved
from fusedlayers.ops.op import Grads, Layout
from fusedlayers.runtime.planner import Slot

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


class MlpBlock(Block):
    name = "mlp"
    dropout_site = 3

    @classmethod
    def obstacle(cls, options: BlockOptions, inputs: BlockInputs) -> str | None:
        if options.activation not in ACTIVATIONS:
            return f"the activation is not one of {', '.join(ACTIVATIONS)}"
        if 0 in inputs.out_weight.shape:
            return "the feed-forward width is zero"
        return super().obstacle(options, inputs)

    def inner_widths(self) -> tuple[int, int]:
        hidden = self.inputs.out_weight.shape[1 - self.out_axis]
        return 2 * hidden if self.options.gated else hidden, hidden

    def inner_layouts(self) -> dict[str, Layout]:
        return {}

    def _activation(self) -> Activation:
        options = self.options
        return Activation(options.activation, options.gated, self.dropout(options.inner_dropout, 1))

    def inner_forward(
        self, rows: Rows, operand: Slot, weight: Slot, bias: Slot | None, keep: bool
    ) -> tuple[Slot, dict[str, Slot | None]]:
        hidden, projected = self.kernels.activated_linear(
            self.plan, rows, operand, weight, self.options.weights_out_in, bias, self._activation(), keep
        )
        return hidden, {"projected": projected} if keep else {}

    def inner_backward(
        self,
        grad_branch: Slot,
        saved: BlockSaved,
        wanted: Collection[str],
        want_partials: bool,
        grads: Grads,
    ) -> InnerGrads:
        grad_projected, hidden, partials = self.kernels.activated_linear_backward(
            self.plan,
            self.rows,
            grad_branch,
            self.operand(self.inputs.out_weight),
            not self.options.weights_out_in,
            saved.projected,
            self._activation(),
            "out_weight" in wanted,
            want_partials,
        )
        return InnerGrads(grad_projected, partials, hidden)
