"""The drop-in for `paddle.nn.TransformerEncoder`."""

from typing import Any

import paddle
from paddle import Tensor, nn

from fusedlayers.encoder.layer import run_layer
from fusedlayers.encoder.padding import check_skip_padding
from fusedlayers_paddle import bridge
from fusedlayers_paddle.encoder_layer import FusedTransformerEncoderLayer
from fusedlayers_paddle.framework import PADDLE, plan_packing


class FusedTransformerEncoder(nn.TransformerEncoder):
    """`paddle.nn.TransformerEncoder` with fused layers. With `skip_padding` it packs once for the stack."""

    skip_padding = False

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: Any = None,
        *,
        skip_padding: bool = False,
    ) -> None:
        check_skip_padding(skip_padding)
        if type(encoder_layer) is nn.TransformerEncoderLayer:
            encoder_layer = FusedTransformerEncoderLayer.from_stock(encoder_layer)
        super().__init__(encoder_layer, num_layers, norm)
        self.skip_padding = skip_padding or getattr(encoder_layer, "skip_padding", False)

    def forward(self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None) -> Any:  # type: ignore[override]
        return self._dispatch(src, src_mask, cache)

    @bridge.untranslated
    def _dispatch(self, src: Tensor, mask: Tensor | None, cache: Any) -> Any:
        layers: list[Any] = list(self.layers)
        fused = [layer for layer in layers if type(layer).forward is FusedTransformerEncoderLayer.forward]
        packing = None
        if self.skip_padding and cache is None:
            if fused and paddle.in_dynamic_mode():
                fused[0]._check_arguments(src, mask, None)
            packing = plan_packing(src, mask)
        if packing is None:
            return nn.TransformerEncoder.forward(self, src, mask, cache)

        watched = any(
            layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer)
            for layer in layers
        )
        if paddle.in_dynamic_mode() and len(fused) == len(layers) and not watched:
            x = packing.pack(src)
            for layer in layers:
                attention, mlp = layer._blocks(x, mask, [None], src.shape[1])
                x = run_layer(PADDLE, x, attention, mlp, packing)
            x = packing.unpack(x)
        else:  # hooks and other layers expect the padded batch
            x = packing.zero_padding(src)
            for layer in layers:
                x = layer(x, src_mask=mask, **{"_packing": packing} if layer in fused else {})
        return packing.zero_padding(x if self.norm is None else self.norm(x))
