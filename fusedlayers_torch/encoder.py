"""The drop-in for `nn.TransformerEncoder`."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.checks import require_bool
from fusedlayers.encoder.modules import Modules
from fusedlayers.encoder.prepare import ROUTES, Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers.encoder.watch import Look
from fusedlayers_torch import modes
from fusedlayers_torch.encoder_layer import FAMILY, FusedTransformerEncoderLayer
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.kinds import KINDS
from fusedlayers_torch.scripting import refuse_overrides, renamed

_Stock = nn.TransformerEncoder


def _read(reader: Reader, stack: nn.Module, variant: tuple[bool, bool]) -> Style | None:
    batch_first, allows_skipping = variant
    layers = reader.plain_layers(stack, FAMILY.layers, FAMILY.module)
    if layers is None or not reader.keeps_method(_Stock, "forward", _Stock):
        return None
    for index, layer in enumerate(layers):
        if (
            reader.look.member(reader.look.type_of(layer), "forward")
            is not FusedTransformerEncoderLayer.forward
        ):
            return None
        if reader.setting(layer, "skip_padding") and not allows_skipping:
            return None
        reader.read_layer(layer, FAMILY, nn.TransformerEncoderLayer, f"{FAMILY.layers}.{index}.")
    return Style("src", copies_x=batch_first)


_SOURCE = Source(TORCH, KINDS, _read)


class FusedTransformerEncoder(nn.TransformerEncoder):
    """`nn.TransformerEncoder` with fused layers. It runs them together, unless they have hooks."""

    skip_padding = False
    _scripted_forward = renamed(_Stock.forward, "_scripted_forward")
    __jit_ignored_attributes__: ClassVar[list[str]] = [ROUTES]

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
        require_bool("skip_padding", skip_padding)
        if type(encoder_layer) is nn.TransformerEncoderLayer:
            encoder_layer = FusedTransformerEncoderLayer.from_stock(encoder_layer)
        # Nested tensors would give zeros at padded positions, but only in inference.
        super().__init__(encoder_layer, num_layers, norm, False, mask_check)
        self.enable_nested_tensor = enable_nested_tensor
        self.skip_padding = skip_padding or getattr(encoder_layer, "skip_padding", False)

    def __prepare_scriptable__(self) -> Self:
        if self.skip_padding:
            raise RuntimeError(
                "torch.jit.script cannot keep skip_padding: use torch.export, or unpatch_model first"
            )
        refuse_overrides(self, type(self))
        return self

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if torch.jit.is_scripting():
            return self._scripted_forward(src, mask, src_key_padding_mask, is_causal)
        else:
            return self._forward(src, mask, src_key_padding_mask, is_causal)

    def _forward(
        self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool | None
    ) -> Tensor:
        if (node := modes.call_in_fx_graph(self, src, mask, padding, is_causal)) is not None:
            return node
        layers: list[Any] = list(self.layers)
        skips = self.skip_padding and padding is not None
        may_be_causal = mask is not None and padding is None and is_causal is None  # the stock loop finds out
        if may_be_causal or not isinstance(src, Tensor) or src.is_nested:
            return _Stock.forward(self, src, mask, padding, is_causal)
        lead = _first_fused(layers)
        if lead is None:
            return self._stock_loop(src, mask, padding, is_causal)

        hint = bool(is_causal)  # beside a padding mask, it is ignored
        lead._check_arguments(src, mask, padding, hint)
        axis, unbatched = lead._batch_axis(), src.dim() == 2
        x = src.unsqueeze(axis) if unbatched else src
        keys = padding[None] if unbatched and padding is not None else padding
        batch, grid = lead._describe_batch(mask, keys, hint, skips), x.shape[:2]
        variant = axis == 0, skips or padding is None
        job = None if modes.global_hooks() else prepare(_SOURCE, self, x, batch, grid, variant)
        if job is not None:
            x = job.run(x, lambda index, kind, x: layers[index]._original(kind, x, mask, keys, hint))
        elif not skips or not Modules(KINDS, Look()).keeps_method(_Stock, "forward", _Stock):
            return self._stock_loop(src, mask, padding, is_causal)
        else:  # hooks and other layers expect the padded batch
            x = batch.zero_padding(x)
            for layer in layers:
                shared = {} if _first_fused([layer]) is None else {"_batch": batch}
                x = layer(x, src_mask=mask, src_key_padding_mask=keys, is_causal=hint, **shared)
        if self.norm is not None:
            x = self.norm(x)
        if (self.norm is not None or job is None) and x.shape[:2] == grid:  # a hook may drop sequences
            x = batch.zero_padding(x)
        return x.squeeze(axis) if unbatched else x

    def _stock_loop(self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: Any) -> Tensor:
        first: Any = self.layers[0]
        skips = self.skip_padding and padding is not None
        sequence_first = skips and src.dim() == 3 and not first.self_attn.batch_first
        zeroed = Batch(TORCH, padding, sequence_first=sequence_first, skips_padding=skips).zero_padding
        return zeroed(_Stock.forward(self, zeroed(src), mask, padding, is_causal))


def _first_fused(layers: list[Any]) -> Any:
    """The first that runs our `forward`. Torch's checkpoint wrapper passes keywords on to its layer."""
    for layer in layers:
        layer = layer._modules.get("_checkpoint_wrapped_module", layer)
        if type(layer).forward is FusedTransformerEncoderLayer.forward and "forward" not in layer.__dict__:
            return layer
    return None
