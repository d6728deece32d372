"""The drop-in for `nn.TransformerEncoder`."""

from typing import Any

from torch import Tensor, nn

from fusedlayers.encoder.padding import Packing, check_skip_padding
from fusedlayers_torch import children
from fusedlayers_torch.encoder_layer import FusedTransformerEncoderLayer, stock_view
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.packing import plan_packing


class FusedTransformerEncoder(nn.TransformerEncoder):
    """`nn.TransformerEncoder` with fused layers. With `skip_padding` it packs once for the whole stack."""

    skip_padding = False

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
        *,
        skip_padding: bool = False,
    ) -> None:
        check_skip_padding(skip_padding)
        if type(encoder_layer) is nn.TransformerEncoderLayer:
            encoder_layer = FusedTransformerEncoderLayer.from_stock(encoder_layer)
        # Nested tensors would give zeros at padded positions, but only in inference.
        super().__init__(encoder_layer, num_layers, norm, False, mask_check)
        self.enable_nested_tensor = enable_nested_tensor
        self.skip_padding = skip_padding or getattr(encoder_layer, "skip_padding", False)

    def __prepare_scriptable__(self) -> nn.TransformerEncoder:
        if self.skip_padding:
            raise RuntimeError(
                "torch.jit.script cannot keep skip_padding: use torch.export, or unpatch_model first"
            )
        return stock_view(self, nn.TransformerEncoder)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding, layers = src_key_padding_mask, list(self.layers)
        if not self.skip_padding or padding is None or src.is_nested:
            return super().forward(src, mask, padding, is_causal)
        fused: list[Any] = [layer for layer in layers if _runs_our_forward(layer)]
        all_bare = len(fused) == len(layers)
        if not all_bare:  # torch's checkpoint wrapper passes attributes and keywords on
            fused = [
                layer
                for layer in layers
                if _runs_our_forward(getattr(layer, "_checkpoint_wrapped_module", layer))
            ]
        if not fused:
            zeroing = Packing(TORCH, padding, src.dim() == 3 and not self.layers[0].self_attn.batch_first)
            return zeroing.zero_padding(super().forward(zeroing.zero_padding(src), mask, padding, is_causal))

        is_causal = bool(is_causal)  # beside a padding mask, the hint is ignored
        fused[0]._check_arguments(src, mask, padding, is_causal)
        axis, unbatched = fused[0]._batch_axis(), src.dim() == 2
        x, padding = (src.unsqueeze(axis), padding[None]) if unbatched else (src, padding)
        packing = plan_packing(x, padding, axis == 1, mask)
        stays_packed = all_bare and not children.global_hooks() and not any(map(children.has_hooks, layers))
        if stays_packed:
            x = packing.pack(x)
            for layer in fused:
                x = layer._run(x, mask, padding, is_causal, packing, padded=False)
            x = packing.unpack(x)
        else:  # hooks and other layers expect the padded batch
            x = packing.zero_padding(x)
            for layer in layers:
                more = {"_packing": packing} if layer in fused else {}
                x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=is_causal, **more)
        if self.norm is not None:
            x = self.norm(x)
        if self.norm is not None or not stays_packed:
            x = packing.zero_padding(x)
        return x.squeeze(axis) if unbatched else x


def _runs_our_forward(layer: nn.Module) -> bool:
    return type(layer).forward is FusedTransformerEncoderLayer.forward and "forward" not in layer.__dict__
