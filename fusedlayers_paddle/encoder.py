"""The drop-in for `paddle.nn.TransformerEncoder`."""

from typing import Any

from paddle import Tensor, nn

from fusedlayers.encoder.batch import Batch, check_skip_padding
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_paddle import compat
from fusedlayers_paddle.encoder_layer import FAMILY, FusedTransformerEncoderLayer, batch_identity
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.kinds import KINDS, MODULES
from fusedlayers_paddle.layer_inputs import describe_batch, widens_batch

_Stock = nn.TransformerEncoder
_FUSED_FORWARD = FusedTransformerEncoderLayer.forward


def _read(reader: Reader, stack: nn.Layer, skip_padding: bool) -> Style | None:
    look, layers = reader.look, reader.plain_layers(stack, FAMILY.layers, FAMILY.module)
    if layers is None or not reader.keeps_method(_Stock, "forward", _Stock):
        return None
    for index, layer in enumerate(layers):
        if look.member(look.type_of(layer), "forward") is not _FUSED_FORWARD:
            return None
        if look.entry(look.own(layer, "_config"), "skip_padding") and not skip_padding:
            return None
        reader.read_layer(layer, FAMILY, nn.TransformerEncoderLayer, f"{FAMILY.layers}.{index}.")
    return Style("src")


_SOURCE = Source(PADDLE, KINDS, _read)


class FusedTransformerEncoder(nn.TransformerEncoder):
    """`paddle.nn.TransformerEncoder` with fused layers. It runs them together, unless they have hooks."""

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

    @compat.untranslated
    def _dispatch(self, src: Tensor, mask: Tensor | None, cache: Any) -> Any:
        if cache is not None or not PADDLE.is_tensor(src):
            return _Stock.forward(self, src, mask, cache)
        layers: list[Any] = list(self.layers)
        lead = next(filter(_is_fused, layers), None)
        if lead is not None:
            lead._check_arguments(src, mask)
        if widens_batch(mask, src) or (lead is None and not self.skip_padding):
            return _Stock.forward(self, src, mask)

        batch = describe_batch(src, mask, self.skip_padding)
        job = prepare(_SOURCE, self, src, batch, src.shape, self.skip_padding)
        if job is not None:
            x = job.run(src, lambda index, kind, x: layers[index]._original(kind, x, mask, []))
            if self.norm is None:
                return x
            x = self.norm(x)
        elif batch.skips_padding:
            x = self._run_layer_by_layer(batch.zero_padding(src), mask, batch)
        else:
            return _Stock.forward(self, src, mask)
        is_same_batch = PADDLE.is_tensor(x) and x.shape[:-1] == src.shape[:-1]  # a hook may drop sequences
        return batch.zero_padding(x) if is_same_batch else x

    def _run_layer_by_layer(self, x: Tensor, mask: Tensor | None, batch: Batch) -> Any:
        """Hooks and other layers get the padded batch, and the fused ones share its token index."""
        if not MODULES.keeps_method(_Stock, "forward", _Stock):
            return _Stock.forward(self, x, mask)
        mask = compat.additive(mask, x.dtype)
        batch.given = batch_identity(x, mask)
        for layer in self.layers:
            x = layer(x, src_mask=mask, **{"_packing": batch} if _is_fused(layer) else {})
        return x if self.norm is None else self.norm(x)


def _is_fused(layer: nn.Layer) -> bool:
    return type(layer).forward is _FUSED_FORWARD and "forward" not in vars(layer)
