"""The self-attention block."""

from collections.abc import Collection

from fusedlayers.backends import arguments
from fusedlayers.backends.protocols.attention import (
    Attention,
    Columns,
    Heads,
    KeyBias,
    Sequences,
    key_bias_shape,
    softmax_stats_shape,
)
from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.ops.block import Block, InnerGrads
from fusedlayers.ops.block_types import BlockInputs, BlockOptions, BlockSaved
from fusedlayers.ops.op import Grads, Layout
from fusedlayers.runtime.planner import Slot

MAX_HEAD_SIZE = 256


class AttentionBlock(Block):
    name = "attention"
    dropout_site = 0

    @classmethod
    def obstacle(cls, options: BlockOptions, inputs: BlockInputs) -> str | None:
        if inputs.x.shape[-1] > MAX_HEAD_SIZE * options.heads:
            return f"the head size is above {MAX_HEAD_SIZE}"
        return super().obstacle(options, inputs)

    def inner_widths(self) -> tuple[int, int]:
        return 3 * self.width, self.width

    def _sequences(self) -> Sequences:
        inputs = self.inputs
        if inputs.slots is not None:
            batch, length = inputs.slots.shape
            rows = Rows(self.count, True, live=inputs.row_count)
            return Sequences(
                batch, length, rows, False, inputs.starts, inputs.origins, inputs.row_count is None
            )
        shape = inputs.x.shape
        if self.options.sequence_first:
            return Sequences(shape[1], shape[0], Rows(self.count), True)
        return Sequences(shape[0], shape[1], Rows(self.count))

    def _layout(self) -> HeadLayout:
        heads = self.options.heads
        return HeadLayout(heads, heads, self.width // heads, (self.width // heads) ** -0.5)

    def _heads(self, matrix: Slot) -> Heads:
        return Heads(*(Columns(matrix, part * self.width) for part in range(3)))

    def _attention(self, sequences: Sequences, key_bias: KeyBias | None) -> Attention:
        options, inputs = self.options, self.inputs
        dropout = Dropout(options.inner_dropout, inputs.seed, 0)
        return Attention(sequences, self._layout(), options.causal, dropout, inputs.mask, key_bias)

    def check(self) -> None:
        super().check()
        inputs, heads = self.inputs, self.options.heads
        if heads < 1 or self.width % heads:
            raise RuntimeError(f"{self.name}: the width {self.width} does not divide into {heads} heads")
        if inputs.key_mask is None and inputs.mask is None and inputs.cos is None:
            return
        batch, length = self._sequences()[:2]
        table = ((1, batch), (length,), (self.width // heads // 2 * 2,))
        for field, allowed in (
            ("key_mask", ((1, batch), (length,))),
            ("mask", ((1, batch), (1, heads), (1, length), (length,))),
            ("cos", table),
            ("sin", table),
        ):
            tensor = getattr(inputs, field)
            if tensor is not None and (
                len(tensor.shape) != len(allowed)
                or any(size not in sizes for size, sizes in zip(tensor.shape, allowed, strict=True))
            ):
                self.refuse(field, f"[{', '.join(' or '.join(map(str, sizes)) for sizes in allowed)}]")

    def _stats_shape(self, sequences: Sequences) -> tuple[int, ...]:
        masked = self.inputs.key_mask is not None or self.inputs.mask is not None
        return softmax_stats_shape(sequences, self._layout(), masked)

    def inner_layouts(self) -> dict[str, Layout]:
        plan, sequences = self.plan, self._sequences()
        layouts: dict[str, Layout] = {
            "context": ((self.count, self.width), self.compute),
            "softmax_stats": (self._stats_shape(sequences), plan.float32),
        }
        if self.inputs.key_mask is not None:
            layouts["key_bias"] = (key_bias_shape(sequences), plan.float32)
            layouts["key_extents"] = ((sequences.batch, 3), plan.int32)
        return layouts

    def inner_forward(
        self, rows: arguments.Rows, operand: Slot, weight: Slot, bias: Slot | None, keep: bool
    ) -> tuple[Slot, dict[str, Slot | None]]:
        kernels, plan, options, inputs = self.kernels, self.plan, self.options, self.inputs
        sequences = self._sequences()
        qkv = kernels.linear(plan, rows, operand, weight, options.weights_out_in, bias)
        if inputs.cos is not None:
            kernels.rotate(plan, self._heads(qkv), self._layout(), inputs.cos, inputs.sin, sequences)
        key_bias = None
        if inputs.key_mask is not None:
            only_mask = inputs.mask is None and not options.causal
            key_bias = kernels.scan_key_mask(plan, inputs.key_mask, sequences, only_mask)
        context = plan.empty((self.count, self.width), self.compute)
        stats = plan.empty(self._stats_shape(sequences), plan.float32) if keep else None
        kernels.attention_forward(
            plan, self._heads(qkv), self._attention(sequences, key_bias), context, stats
        )
        if not keep:
            return context, {}
        return context, {
            "projected": qkv,
            "context": context,
            "softmax_stats": stats,
            "key_bias": key_bias and key_bias.values,
            "key_extents": key_bias and key_bias.extents,
        }

    def inner_backward(
        self,
        grad_branch: Slot,
        saved: BlockSaved,
        wanted: Collection[str],
        want_partials: bool,
        grads: Grads,
    ) -> InnerGrads:
        kernels, plan, inputs = self.kernels, self.plan, self.inputs
        sequences = self._sequences()
        attention = self._attention(sequences, saved.key_bias and KeyBias(saved.key_bias, saved.key_extents))
        qkv, stats, rotary = self._heads(saved.projected), saved.softmax_stats, inputs.cos is not None
        weight = self.operand(inputs.out_weight)
        grad_context = kernels.linear(plan, self.rows, grad_branch, weight, not self.options.weights_out_in)
        grad_qkv = plan.empty((self.count, 3 * self.width), self.compute)
        grad_heads = self._heads(grad_qkv)
        expectations, partials = kernels.attention_backward(
            plan, qkv, attention, saved.context, stats, grad_context, grad_heads, want_partials and not rotary
        )
        if rotary:
            partials = kernels.rotate(
                plan, grad_heads, attention.layout, inputs.cos, inputs.sin, sequences, True, want_partials
            )
        for name in ("key_mask", "mask"):
            if name in wanted:
                mask = getattr(inputs, name)
                grads[name] = kernels.mask_gradient(
                    plan, qkv, attention, stats, grad_context, expectations, tuple(mask.shape), mask.dtype
                )
        return InnerGrads(grad_qkv, partials, saved.context)
