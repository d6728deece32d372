"""The self-attention block."""

from typing import Any

from fusedlayers.backends.protocols.attention import Attention, Columns, Heads, softmax_stats_shape
from fusedlayers.encoder.description import AttentionBlock
from fusedlayers.ops.encoder.block import InnerGrads, PlannedBlock
from fusedlayers.runtime.planner import Slot

MASKS = ("key_mask", "mask")


class PlannedAttention(PlannedBlock):
    block: AttentionBlock
    softmax_stats: Any

    def _heads(self, matrix: Slot) -> Heads:
        layout = self.block.heads
        queries, keys = layout.query_heads * layout.head_size, layout.key_heads * layout.head_size
        return Heads(Columns(matrix), Columns(matrix, queries), Columns(matrix, queries + keys))

    def _rotate(self, heads: Heads, backward: bool = False, want_partials: bool = False) -> Slot | None:
        context, cos, sin = self.context, self.context.inputs["cos"], self.context.inputs["sin"]
        return context.kernels.rotate(
            context.plan, heads, self.block.heads, cos, sin, context.sequences, backward, want_partials
        )

    def inner_forward(self, operand: Slot, keep: bool) -> Slot:
        context, layout = self.context, self.block.heads
        kernels, plan, sequences = context.kernels, context.plan, context.sequences
        key_mask, mask = map(context.inputs.get, MASKS)
        self.qkv = self._heads(self.first.forward(operand, with_bias=True))
        if "cos" in context.inputs:
            self._rotate(self.qkv)
        if key_mask and (context.key_bias is None or layout.window):
            only_mask = mask is None and not context.causal and not layout.window
            context.key_bias = kernels.scan_key_mask(plan, key_mask, sequences, only_mask)
        self.attention = Attention(
            sequences, layout, context.causal, self.inner_dropout, mask, context.key_bias
        )
        self.attended = plan.empty((context.rows.total, layout.query_heads * layout.head_size), self.compute)
        stats_shape = softmax_stats_shape(sequences, layout, bool(key_mask or mask))
        self.softmax_stats = plan.empty(stats_shape, plan.float32) if keep else None
        kernels.attention_forward(plan, self.qkv, self.attention, self.attended, self.softmax_stats)
        return self.attended

    def inner_backward(self, grad_branch: Slot) -> InnerGrads:
        context, kernels, plan = self.context, self.context.kernels, self.context.plan
        rotary, want_partials = "cos" in context.inputs, self.first.wants_biases
        grad_attended = self.last.input_gradient(grad_branch)
        grad_qkv = plan.empty(self.qkv.q.matrix.shape, self.compute)
        expectations, partials = kernels.attention_backward(
            plan,
            self.qkv,
            self.attention,
            self.attended,
            self.softmax_stats,
            grad_attended,
            self._heads(grad_qkv),
            want_partials and not rotary,
        )
        if rotary:
            partials = self._rotate(self._heads(grad_qkv), True, want_partials)
        for name in MASKS:
            if name in context.wanted:  # a segment then has one attention block
                mask = context.inputs[name]
                context.grads[name] = kernels.mask_gradient(
                    plan,
                    self.qkv,
                    self.attention,
                    self.softmax_stats,
                    grad_attended,
                    expectations,
                    *mask[1:3],
                )
        return InnerGrads(grad_qkv, partials, self.attended)
