"""The drop-in for `paddle.nn.TransformerEncoderLayer` and for its `paddle.incubate.nn` namesake."""

from typing import Any, Self, TypeVar

import paddle
from paddle import Tensor, nn

from fusedlayers.adapter.modules import copy_sharing_tensors
from fusedlayers.checkpoints import INCUBATE
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.checks import require_bool
from fusedlayers.encoder.description import ATTENTION, MLP
from fusedlayers.encoder.families import Attention, Family, Mlp
from fusedlayers.encoder.fp8 import set_fp8
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_paddle import compat, paddlenlp_patch
from fusedlayers_paddle.checkpoints import load_checkpoint
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.incubate_views import AttentionView, FeedForwardView
from fusedlayers_paddle.kinds import KINDS
from fusedlayers_paddle.layer_inputs import check_input, check_mask, describe_batch

_Stock = nn.TransformerEncoderLayer
_Layer = TypeVar("_Layer", bound=nn.Layer)
_DEFAULT_DROPOUT = 0.1


class Extras:
    """What one call of a layer takes and returns besides hidden states. The kernels serve neither."""

    def __init__(self, cache: Any = None, wants_weights: bool = False) -> None:
        self.caches, self.wants_weights = [] if cache is None else [cache], wants_weights
        self.obstacle = "attention weights are asked for" if wants_weights else None
        if self.caches:
            self.obstacle = "a cache is given"
        self.results: list[Any] = []  # the new cache, then the weights


def _stock_attention(layer: Any, src: Tensor, mask: Tensor | None, extras: Extras) -> Tensor:
    mask = compat.additive(mask, src.dtype)
    x = layer.norm1(src) if layer.normalize_before else src
    branch = layer.self_attn(x, x, x, mask, *extras.caches)
    if extras.obstacle:
        branch, extras.results = branch[0], list(branch[:0:-1])
    summed = src + layer.dropout1(branch)
    return summed if layer.normalize_before else layer.norm1(summed)


def _stock_mlp(layer: Any, x: Tensor) -> Tensor:
    hidden = layer.activation(layer.linear1(layer.norm2(x) if layer.normalize_before else x))
    summed = x + layer.dropout2(layer.linear2(layer.dropout(hidden)))
    return summed if layer.normalize_before else layer.norm2(summed)


FAMILY = Family(
    "paddle.nn.TransformerEncoderLayer",
    _Stock.__module__,
    "TransformerEncoderLayer",
    "TransformerEncoder",
    "layers",
    Attention(
        module="self_attn",
        head_size="head_dim",
        heads="num_heads",
        weights_dropout="dropout",
        projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        dropout="dropout1",
        norm="norm1",
        original=_stock_attention,
        unset=("need_weights",),
        methods=("self_attn._prepare_qkv", "self_attn.compute_kv"),
        functions=("_convert_attention_mask",),
    ),
    Mlp(
        projections=("linear1",),
        activation="activation",
        inner_dropout="dropout",
        out="linear2",
        dropout="dropout2",
        norm="norm2",
        original=_stock_mlp,
    ),
    norm_first="normalize_before",
)


def _read(reader: Reader, layer: nn.Layer, variant: None) -> Style:
    reader.read_layer(layer, FAMILY, _Stock)
    return Style("src")


_SOURCE = Source(PADDLE, KINDS, _read)


class FusedTransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`paddle.nn.TransformerEncoderLayer` on fused kernels: the same arguments, parameters and results.

    It also answers to the incubate layer's `*_rate` arguments, `fused_attn`, `ffn` and checkpoints.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float = _DEFAULT_DROPOUT,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: Any = None,
        bias_attr: Any = None,
        layer_norm_eps: float = 1e-5,
        *,
        dropout_rate: float | None = None,
        attn_dropout_rate: float | None = None,
        act_dropout_rate: float | None = None,
        skip_padding: bool = False,
    ) -> None:
        # The stock constructor records these in `_config`, from which `TransformerEncoder` clones.
        super().__init__(
            d_model,
            nhead,
            dim_feedforward,
            _either_rate("dropout", dropout, dropout_rate, _DEFAULT_DROPOUT),
            activation,
            _either_rate("attn_dropout", attn_dropout, attn_dropout_rate),
            _either_rate("act_dropout", act_dropout, act_dropout_rate),
            normalize_before,
            weight_attr,
            bias_attr,
            layer_norm_eps,
        )
        self.skip_padding = skip_padding

    @property
    def skip_padding(self) -> bool:
        """Whether padded tokens cost nothing and come out as zeros. In `_config`, so that clones have it."""
        return self._config.get("skip_padding", False)

    @skip_padding.setter
    def skip_padding(self, value: bool) -> None:
        require_bool("skip_padding", value)
        self._config.pop("skip_padding", None)
        if value:
            self._config["skip_padding"] = True

    @classmethod
    def from_stock(cls, layer: nn.TransformerEncoderLayer, *, skip_padding: bool = False) -> Self:
        """A new fused layer that shares the parameters of `layer`."""
        if not isinstance(layer, _Stock):
            raise TypeError(f"layer must be a paddle.nn.TransformerEncoderLayer, not {type(layer).__name__}")
        fused = _recast(layer, cls)
        fused.skip_padding = skip_padding
        return fused

    def to_stock(self) -> nn.TransformerEncoderLayer:
        """A new stock layer that shares this layer's parameters."""
        stock = _recast(self, _Stock)
        stock._config.pop("skip_padding", None)
        set_fp8(stock, False)
        return stock

    @property
    def fused_attn(self) -> AttentionView:
        return AttentionView(self)

    @property
    def ffn(self) -> FeedForwardView:
        return FeedForwardView(self)

    def set_state_dict(
        self, state_dict: Any, use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """As the stock method, and it also takes the incubate layer's checkpoint, whole or not at all."""
        if use_structured_name and any(key.startswith(("fused_attn.", "ffn.")) for key in state_dict):
            load_checkpoint(self, state_dict, INCUBATE)
            return [], []
        return super().set_state_dict(state_dict, use_structured_name)

    set_dict = load_dict = set_state_dict

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Any = None,
        # From FusedTransformerEncoder, which plans it once. `recompute` refuses keyword-only parameters.
        _packing: Batch | None = None,
    ) -> Any:
        return self._dispatch(src, src_mask, cache, _packing)

    forward = paddlenlp_patch.Forward(forward, paddlenlp_patch.Layer.forward)  # type: ignore[assignment]

    @compat.untranslated
    def _dispatch(
        self,
        src: Tensor,
        mask: Tensor | None,
        cache: Any,
        batch: Batch | None,
        wants_weights: bool | None = None,
    ) -> Any:
        """`wants_weights` is None without PaddleNLP."""
        self._check_arguments(src, mask if cache is None else None)
        if wants_weights is not None:
            paddlenlp_patch.ask_for_weights(self, wants_weights)
        extras = Extras(cache, bool(wants_weights))
        if extras.obstacle or batch is None or batch.given != batch_identity(src, mask):
            skips = cache is None and (self.skip_padding or batch is not None)
            batch = describe_batch(src, mask, skips, extras.obstacle)
        job: Any = prepare(_SOURCE, self, src, batch, src.shape)
        out = job.run(src, lambda _, kind, x: self._original(kind, x, mask, extras))
        return (out, *extras.results) if extras.obstacle else out

    def _check_arguments(self, src: Tensor, mask: Tensor | None) -> None:
        attention = self.self_attn
        if type(attention) is nn.MultiHeadAttention and paddle.in_dynamic_mode():
            check_input(src, "src", attention.embed_dim)
            if mask is not None:
                check_mask(mask, "src_mask", src, attention.num_heads)

    def _original(self, kind: str, x: Tensor, mask: Tensor | None, extras: Extras) -> Tensor:
        if kind == ATTENTION:
            return _stock_attention(self, x, mask, extras)
        if kind == MLP:
            return _stock_mlp(self, x)
        options = {"output_attentions": True} if extras.wants_weights else {}
        out: Any = _Stock.forward(self, x, mask, *extras.caches, **options)  # type: ignore[call-overload]
        if extras.obstacle:
            out, *extras.results = out
        return out


def batch_identity(src: Tensor, mask: Tensor | None) -> tuple[int, ...]:
    """It changes if a hook gives a layer another mask, edits the mask, or drops sequences."""
    version = mask.inplace_version if mask is not None and paddle.in_dynamic_mode() else 0
    return id(mask), version, *src.shape[:2]


def _either_rate(name: str, stock: float | None, incubate: float | None, default: float | None = None) -> Any:
    if incubate is not None and stock not in (default, incubate):
        raise TypeError(f"{name}={stock} and {name}_rate={incubate} name the same rate; give one of them")
    rate = stock if incubate is None else incubate
    if rate is not None and not 0 <= rate <= 1:
        raise ValueError(
            f"{name}{'' if incubate is None else '_rate'} must be between 0 and 1, but is {rate}"
        )
    return rate


def _recast(layer: nn.Layer, target: type[_Layer]) -> _Layer:
    known = (_Stock.forward, FusedTransformerEncoderLayer.forward, target.forward)
    if type(layer).forward not in known or "forward" in layer.__dict__:
        raise TypeError(f"layer overrides forward, which converting it to {target.__name__} would lose")
    return copy_sharing_tensors(layer, target, "_sub_layers")
