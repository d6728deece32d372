"""The self-attention block."""

from typing import Any

from fusedlayers.backends.protocols.attention import Attention, Columns, Heads, KeyBias, Sequences
from fusedlayers.backends.protocols.fp8 import Fp8Rows
from fusedlayers.encoder.description import AttentionBlock
from fusedlayers.ops.encoder.block import InnerGrads, PlannedBlock
from fusedlayers.ops.encoder.fp8 import Fp8Products
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Slot

MASKS = ("key_mask", "mask")
# Inputs that each attention block of a segment has for itself: an additive mask, and rotary tables.
BIAS, TABLES = "bias", ("cos", "sin")


def own_input(name: str, block_index: int) -> str:
    return f"{name} of block {block_index}"


class PlannedAttention(PlannedBlock):
    block: AttentionBlock
    attended: Any

    def _heads(self, matrix: Slot) -> Heads:
        layout = self.block.heads
        queries, keys = layout.query_heads * layout.head_size, layout.key_heads * layout.head_size
        return Heads(Columns(matrix), Columns(matrix, queries), Columns(matrix, queries + keys))

    def _rotate(self, heads: Heads, backward: bool = False, want_partials: bool = False) -> Slot | None:
        context, sequences, (cos, sin) = self.context, self.context.sequences, self.tables
        if context.is_flat:  # the tables have an entry for each row
            sequences = Sequences(1, context.rows.total, context.rows)
        return context.kernels.rotate(
            context.plan, heads, self.block.heads, cos, sin, sequences, backward, want_partials
        )

    def _key_bias(self, mask: Slot | None) -> KeyBias | None:
        context, key_mask = self.context, self.context.inputs.get("key_mask")
        only_mask = mask is None and not context.causal and not self.block.heads.window
        if key_mask and only_mask not in context.key_biases:
            scanned = context.kernels.scan_key_mask(context.plan, key_mask, context.sequences, only_mask)
            context.key_biases[only_mask] = scanned
        return context.key_biases.get(only_mask)

    def inner_forward(self, operand: Slot, keep: bool) -> Slot:
        return self._attend(self.first.forward(operand, with_bias=True), self.compute, keep)

    def inner_fp8(self, products: Fp8Products) -> Fp8Rows:
        return products.attended(self._attend(products.project(), products.attended_dtype, False))

    def _attend(self, projected: Slot, dtype: DType, keep: bool) -> Slot:
        context, layout = self.context, self.block.heads
        kernels, plan, sequences = context.kernels, context.plan, context.sequences
        self.projected = projected
        self.qkv, self.head_norms = (
            self._heads(self.projected),
            list(map(context.norm, self.block.head_norms)),
        )
        if self.head_norms:
            normed = kernels.head_norm_forward(plan, context.rows, self.projected, layout, self.head_norms)
            self.qkv = self._heads(normed)._replace(v=self.qkv.v)
        names = [own_input(name, self.index) for name in TABLES]
        self.tables = [context.inputs[name] for name in names if name in context.inputs]
        if self.tables:
            self._rotate(self.qkv)
        mask = context.inputs.get("mask") or context.inputs.get(own_input(BIAS, self.index))
        key_bias = self._key_bias(mask)
        self.attention = Attention(sequences, layout, context.causal, self.inner_dropout, mask, key_bias)
        out = plan.empty((context.rows.total, layout.query_heads * layout.head_size), dtype)
        self.attended = kernels.attention_forward(plan, self.qkv, self.attention, out, keep)
        return out

    def inner_backward(self, grad_branch: Slot) -> InnerGrads:
        context, kernels, plan = self.context, self.context.kernels, self.context.plan
        want_partials = self.first.wants_biases  # from the last kernel that writes `grad_qkv`
        grad_attended = self.last.input_gradient(grad_branch)
        grad_qkv = plan.empty(self.projected.shape, self.compute)
        expectations, partials = kernels.attention_backward(
            plan,
            self.qkv,
            self.attention,
            self.attended,
            grad_attended,
            self._heads(grad_qkv),
            want_partials and not (self.tables or self.head_norms),
        )
        if self.tables:
            partials = self._rotate(self._heads(grad_qkv), True, want_partials and not self.head_norms)
        if self.head_norms:
            norm_partials, partials = kernels.head_norm_backward(
                plan, context.rows, self.projected, self.block.heads, self.head_norms, grad_qkv, want_partials
            )
            for norm, sums in zip(self.block.head_norms, norm_partials, strict=True):
                context.finish_sums(sums, norm[:2], [self.block.heads.head_size] * 2)
        for name in (*MASKS, own_input(BIAS, self.index)):
            if name in context.wanted:  # if one of `MASKS` is, a segment has one attention block
                mask = context.inputs[name]
                context.grads[name] = kernels.mask_gradient(
                    plan,
                    self.qkv,
                    self.attention,
                    self.attended.stats,
                    grad_attended,
                    expectations,
                    *mask[1:3],
                )
        return InnerGrads(grad_qkv, partials, self.attended.context)
