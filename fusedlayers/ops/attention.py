"""The self-attention block."""

from collections.abc import Collection

from fusedlayers.backends.arguments import Attention, Sequences, key_bias_shape
from fusedlayers.backends.protocols.common import Rows
from fusedlayers.ops.block import Block, InnerGrads
from fusedlayers.ops.block_types import BlockInputs, BlockOptions, BlockSaved
from fusedlayers.ops.op import Grads, Layout
from fusedlayers.runtime.planner import Slot

MAX_HEAD_SIZE = 256


class AttentionBlock(Block):
    name = "attention"
    dropout_site = 2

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
            rows_read = self.count if inputs.row_count is None else 0
            return Sequences(batch, length, self.count, False, inputs.starts, inputs.origins, rows_read)
        shape = inputs.x.shape
        if self.options.sequence_first:
            return Sequences(shape[1], shape[0], self.count, True, None, None)
        return Sequences(shape[0], shape[1], self.count, False, None, None)

    def _attention(self, sequences: Sequences, key_bias: Slot | None, key_extents: Slot | None) -> Attention:
        options, inputs = self.options, self.inputs
        return Attention(
            sequences,
            options.heads,
            options.causal,
            options.inner_dropout,
            inputs.seed,
            inputs.mask,
            key_bias,
            key_extents,
        )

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
        # Rows are padded to 16 values so that kernels can load them in wide pieces.
        return sequences.batch * self.options.heads * (3 if masked else 1), (sequences.length + 15) // 16 * 16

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
        self, rows: Rows, operand: Slot, weight: Slot, bias: Slot | None, keep: bool
    ) -> tuple[Slot, dict[str, Slot | None]]:
        kernels, plan, options, inputs = self.kernels, self.plan, self.options, self.inputs
        sequences = self._sequences()
        qkv = kernels.linear(plan, rows, operand, weight, options.weights_out_in, bias)
        if inputs.cos is not None:
            kernels.rotate(plan, qkv, inputs.cos, inputs.sin, sequences, row_count=rows.live)
        key_bias = key_extents = None
        if inputs.key_mask is not None:
            only_mask = inputs.mask is None and not options.causal
            key_bias, key_extents = kernels.scan_key_mask(plan, inputs.key_mask, sequences, only_mask)
        context = plan.empty((self.count, self.width), self.compute)
        stats = plan.empty(self._stats_shape(sequences), plan.float32) if keep else None
        kernels.attention_forward(
            plan, qkv, self._attention(sequences, key_bias, key_extents), context, stats
        )
        if not keep:
            return context, {}
        return context, {
            "projected": qkv,
            "context": context,
            "softmax_stats": stats,
            "key_bias": key_bias,
            "key_extents": key_extents,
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
        attention = self._attention(sequences, saved.key_bias, saved.key_extents)
        qkv, stats, rotary = saved.projected, saved.softmax_stats, inputs.cos is not None
        weight = self.operand(inputs.out_weight)
        grad_context = kernels.linear(plan, self.rows, grad_branch, weight, not self.options.weights_out_in)
        grad_qkv = plan.empty((self.count, 3 * self.width), self.compute)
        expectations, partials = kernels.attention_backward(
            plan, qkv, attention, saved.context, stats, grad_context, grad_qkv, want_partials and not rotary
        )
        if rotary:
            partials = kernels.rotate(plan, grad_qkv, inputs.cos, inputs.sin, sequences, True, want_partials)
        for name in ("key_mask", "mask"):
            if name in wanted:
                mask = getattr(inputs, name)
                if sequences.length == 1:  # a lone key's weight is 1; the kernel would leave rounding error
                    grads[name] = plan.zeros(mask.shape, mask.dtype)
                    continue
                grads[name] = kernels.mask_gradient(
                    plan, qkv, attention, stats, grad_context, expectations, tuple(mask.shape), mask.dtype
                )
        return InnerGrads(grad_qkv, partials, saved.context)
