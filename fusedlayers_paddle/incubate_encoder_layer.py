"""What `patch_model` makes of `paddle.incubate.nn.FusedTransformerEncoderLayer`."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.incubate import nn as incubate

from fusedlayers.dispatch import PORTABLE
from fusedlayers.encoder.description import ATTENTION, MLP
from fusedlayers.encoder.fp8 import wants_fp8
from fusedlayers_paddle import compat
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.incubate_blocks import attention_part, mlp_part, run_parts
from fusedlayers_paddle.kinds import MODULES
from fusedlayers_paddle.layer_inputs import check_input, check_mask, describe_batch, widens_batch

_Stock = incubate.FusedTransformerEncoderLayer
_CHILDREN = {"fused_attn": incubate.FusedMultiHeadAttention, "ffn": incubate.FusedFeedForward}


class PatchedIncubateEncoderLayer(incubate.FusedTransformerEncoderLayer):
    """The incubate layer on our kernels, with its own sublayers and keys."""

    skip_padding = False

    def forward(self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None) -> Any:  # type: ignore[override]
        return self._dispatch(src, src_mask, cache)

    @compat.untranslated
    def _dispatch(self, src: Tensor, mask: Tensor | None, cache: Any) -> Any:
        reason = self._change()
        if cache is not None:
            reason = reason or PADDLE.fallback_reason(ATTENTION, "a cache is given")
        if reason:
            return self._run_stock(src, mask, cache, reason)
        if paddle.in_dynamic_mode():
            check_input(src, "src", self.fused_attn.embed_dim)
            if mask is not None:
                check_mask(mask, "src_mask", src, self.fused_attn.num_heads)
            if widens_batch(mask, src):
                raise ValueError("src_mask has more sequences than src")
        parts = attention_part(self.fused_attn, mask), mlp_part(self.ffn)
        return run_parts(parts, src, "src", describe_batch(src, mask, self.skip_padding), wants_fp8(self))

    def _change(self) -> str | None:
        """Why the sublayers have to be called, if they have to."""
        if not MODULES.keeps_method(_Stock, "forward", _Stock):
            return f"{_Stock.__name__}.forward is replaced"
        for name, kind in _CHILDREN.items():
            child = getattr(self, name)
            if change := MODULES.change(child, name, type(child) is kind):
                return change
            if child._ring_id != -1:
                return f"{name} is split over ranks"
        return None

    def _run_stock(self, src: Tensor, mask: Tensor | None, cache: Any, reason: str) -> Any:
        for op in (ATTENTION, MLP):
            PADDLE.record(op, PORTABLE, reason, src)
        if cache is not None or not self.skip_padding:
            return _Stock.forward(self, src, mask, cache)
        batch = describe_batch(src, mask, True)
        return batch.zero_padding(_Stock.forward(self, batch.zero_padding(src), mask))
