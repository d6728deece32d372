"""The drop-in for `paddle.nn.TransformerEncoder`."""

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.checks import require_bool
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_paddle import compat, paddlenlp_patch
from fusedlayers_paddle.encoder_layer import FAMILY, Extras, FusedTransformerEncoderLayer, batch_identity
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.kinds import KINDS, MODULES
from fusedlayers_paddle.layer_inputs import describe_batch, widens_batch
from fusedlayers_paddle.paddlenlp_patch import Outputs

_Stock = nn.TransformerEncoder
_FUSED_FORWARDS = vars(FusedTransformerEncoderLayer)["forward"].variants


def _read(reader: Reader, stack: nn.Layer, skip_padding: bool) -> Style | None:
    look, layers = reader.look, reader.plain_layers(stack, FAMILY.layers, FAMILY.module)
    if layers is None or not reader.keeps_method(_Stock, "forward", _Stock):
        return None
    for index, layer in enumerate(layers):
        if look.member(look.type_of(layer), "forward") not in _FUSED_FORWARDS:
            return None
        if look.entry(look.own(layer, "_config"), "skip_padding") and not skip_padding:
            return None
        reader.read_layer(layer, FAMILY, nn.TransformerEncoderLayer, f"{FAMILY.layers}.{index}.")
    return Style("src")


_SOURCE = Source(PADDLE, KINDS, _read)


class FusedTransformerEncoder(nn.TransformerEncoder):
    """`paddle.nn.TransformerEncoder` with fused layers. It runs them together, unless they have hooks."""

    skip_padding = False
    enable_recompute = False  # PaddleNLP's; a stack from before its import has none of its own

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: Any = None,
        *,
        skip_padding: bool = False,
        enable_recompute: bool = False,
    ) -> None:
        require_bool("skip_padding", skip_padding)
        require_bool("enable_recompute", enable_recompute)
        if enable_recompute and not paddlenlp_patch.is_imported():
            raise ValueError("enable_recompute is PaddleNLP's option, so import paddlenlp first")
        if type(encoder_layer) is nn.TransformerEncoderLayer:
            encoder_layer = FusedTransformerEncoderLayer.from_stock(encoder_layer)
        super().__init__(encoder_layer, num_layers, norm)
        if enable_recompute:
            self.enable_recompute = paddle.in_dynamic_mode()
        self.skip_padding = skip_padding or getattr(encoder_layer, "skip_padding", False)

    def forward(self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None) -> Any:
        return self._dispatch(src, src_mask, cache)

    forward = paddlenlp_patch.Forward(forward, paddlenlp_patch.Stack.forward)  # type: ignore[assignment]

    @compat.untranslated
    def _dispatch(self, src: Tensor, mask: Tensor | None, cache: Any, *flags: bool) -> Any:
        """`flags` are the fields of `Outputs`, and are given only under PaddleNLP."""
        outputs = Outputs(*map(bool, flags))

        def run_stock(x: Tensor, *caches: Any) -> Any:
            return _Stock.forward(self, x, mask, *caches, **outputs._asdict() if flags else {})

        if cache is not None or (flags and vars(self).get("_use_cache")) or not PADDLE.is_tensor(src):
            return run_stock(src, cache)
        layers: list[Any] = list(self.layers)
        lead = next(filter(_is_fused, layers), None)
        if lead is not None:
            lead._check_arguments(src, mask)
        if widens_batch(mask, src) or (lead is None and not self.skip_padding):
            return run_stock(src)

        batch, job = describe_batch(src, mask, self.skip_padding), None
        if not (outputs.output_attentions or outputs.output_hidden_states or self._recomputes()):
            for layer in filter(_is_fused, layers) if flags else ():
                paddlenlp_patch.ask_for_weights(layer, False)
            job = prepare(_SOURCE, self, src, batch, src.shape, self.skip_padding)
        if job is not None:
            x = job.run(src, lambda index, kind, x: layers[index]._original(kind, x, mask, Extras()))
            return outputs.arrange(
                x if self.norm is None else _zero_padding(self.norm(x), src, batch), [], []
            )
        if not batch.skips_padding:
            return run_stock(src)
        if not MODULES.keeps_method(_Stock, "forward", _Stock):
            return _zero_padding(run_stock(batch.zero_padding(src)), src, batch)
        return self._run_layer_by_layer(src, mask, batch, outputs, bool(flags))

    def _recomputes(self) -> bool:
        return self.enable_recompute and paddle.in_dynamic_mode() and paddle.is_grad_enabled()

    def _run_layer_by_layer(
        self, src: Tensor, mask: Tensor | None, batch: Batch, outputs: Outputs, has_paddlenlp: bool
    ) -> Any:
        """Hooks and other layers get the padded batch, and the fused ones share its token index."""
        x, mask = batch.zero_padding(src), compat.additive(mask, src.dtype)
        batch.given = batch_identity(x, mask)
        states, weights = [src], []
        options = {"cache": None, "output_attentions": outputs.output_attentions} if has_paddlenlp else {}
        for layer in self.layers:
            arguments = {"src_mask": mask, **options, **({"_packing": batch} if _is_fused(layer) else {})}
            if self._recomputes() and not x.stop_gradient:
                x = recompute(layer, x, **arguments)
            else:
                x = layer(x, **arguments)
            if has_paddlenlp and isinstance(x, tuple):
                weights.append(x[-1])
                x = x[0]
            if outputs.output_hidden_states:
                states.append(x)
        states[-1] = _zero_padding(x if self.norm is None else self.norm(x), src, batch)
        return outputs.arrange(states[-1], states, weights)


def _zero_padding(x: Any, src: Tensor, batch: Batch) -> Any:
    is_same_batch = PADDLE.is_tensor(x) and x.shape[:-1] == src.shape[:-1]  # a hook may drop sequences
    return batch.zero_padding(x) if is_same_batch else x


def _is_fused(layer: nn.Layer) -> bool:
    return type(layer).forward in _FUSED_FORWARDS and "forward" not in vars(layer)
