"""The drop-in for `paddle.nn.TransformerEncoderLayer` and for its `paddle.incubate.nn` namesake."""

from typing import Any, Self, TypeVar

import paddle
from paddle import Tensor, nn
from paddle.nn.layer.transformer import _convert_attention_mask

from fusedlayers.adapter.modules import copy_sharing_tensors
from fusedlayers.checkpoints import INCUBATE
from fusedlayers.encoder.layer import LayerBlock, run_layer
from fusedlayers.encoder.padding import Packing, check_skip_padding
from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.mlp import MlpBlock
from fusedlayers_paddle import bridge
from fusedlayers_paddle.checkpoints import load_checkpoint
from fusedlayers_paddle.children import activation_name, dropout_rate, first_change
from fusedlayers_paddle.framework import PADDLE, plan_packing
from fusedlayers_paddle.incubate_views import AttentionView, FeedForwardView
from fusedlayers_paddle.layer_inputs import check_block, check_input, check_mask, core_masks, widens_batch
from fusedlayers_paddle.precision import block_dtypes

_Stock = nn.TransformerEncoderLayer
_Layer = TypeVar("_Layer", bound=nn.Layer)
_Fused = tuple[BlockOptions, BlockInputs]

_DEFAULT_DROPOUT = 0.1
_ATTENTION_CHILDREN = {"self_attn": nn.MultiHeadAttention, "dropout1": nn.Dropout, "norm1": nn.LayerNorm}
_PROJECTIONS: dict[str, type] = dict.fromkeys(("out_proj", "q_proj", "k_proj", "v_proj"), nn.Linear)
_MLP_CHILDREN = {
    "linear1": nn.Linear,
    "linear2": nn.Linear,
    "dropout": nn.Dropout,
    "dropout2": nn.Dropout,
    "norm2": nn.LayerNorm,
}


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
        check_skip_padding(value)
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

    def forward(  # type: ignore[override]
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Any = None,
        # From FusedTransformerEncoder, which plans it once. `recompute` refuses keyword-only parameters.
        _packing: Packing | None = None,
    ) -> Any:
        return self._dispatch(src, src_mask, cache, _packing)

    @bridge.untranslated
    def _dispatch(self, src: Tensor, mask: Tensor | None, cache: Any, packing: Packing | None) -> Any:
        if paddle.in_dynamic_mode():
            self._check_arguments(src, mask, cache)
        if packing is None and self.skip_padding and cache is None:
            packing = plan_packing(src, mask)
        if not paddle.in_dynamic_mode():
            bridge.record_portable(AttentionBlock.name, bridge.STATIC_GRAPH)
            bridge.record_portable(MlpBlock.name, bridge.STATIC_GRAPH)
            if packing is None:
                return _Stock.forward(self, src, mask, cache)
            return packing.unpack(_Stock.forward(self, packing.pack(src), mask))

        caches = [cache]
        out = run_layer(PADDLE, src, *self._blocks(src, mask, caches, src.shape[1]), packing, padded=True)
        return out if cache is None else (out, caches[0])

    def _check_arguments(self, src: Tensor, mask: Tensor | None, cache: Any) -> None:
        attention = self._sub_layers.get("self_attn")
        if type(attention) is nn.MultiHeadAttention:
            check_input(src, "src", attention.embed_dim)
            if mask is not None and cache is None:
                check_mask(mask, "src_mask", src, attention.num_heads)

    def _blocks(
        self, x: Tensor, mask: Tensor | None, caches: list[Any], length: int
    ) -> tuple[LayerBlock, LayerBlock]:
        """`x` is a batch, padded or packed. `caches` holds the cache or None, and receives the new one."""

        def portable_attention(x: Tensor) -> Tensor:
            x, caches[0] = self._portable_attention(x, mask, caches[0])
            return x

        attention = self._attention_change() or self._fused_attention(x, mask, caches[0], length)
        return (
            LayerBlock(AttentionBlock, attention, portable_attention),
            LayerBlock(MlpBlock, self._mlp_change() or self._fused_mlp(x), self._portable_mlp),
        )

    def _attention_change(self) -> str | None:
        return (
            first_change(self, _ATTENTION_CHILDREN)
            or first_change(self.self_attn, _PROJECTIONS, "self_attn.")
            or ("self_attn has need_weights set" if self.self_attn.need_weights else None)
        )

    def _mlp_change(self) -> str | None:
        if "activation" in self._sub_layers:
            return f"activation is a {type(self._sub_layers['activation']).__name__}"
        return first_change(self, _MLP_CHILDREN)

    def _fused_attention(self, src: Tensor, mask: Tensor | None, cache: Any, length: int) -> _Fused | str:
        if cache is not None:
            return bridge.fall_back(AttentionBlock, "a cache is given")
        if src.ndim == 3 and widens_batch(mask, src):
            return bridge.fall_back(AttentionBlock, "src_mask has more sequences than src")
        attention, dropout = self.self_attn, self.dropout1
        options = BlockOptions(
            *block_dtypes(src, self.normalize_before),
            self.normalize_before,
            self.norm1._epsilon,
            dropout_rate(attention, attention.dropout),
            dropout_rate(dropout, dropout.p),
            weights_out_in=False,
            heads=attention.num_heads,
        )
        projections = {f"self_attn.{name}": attention._sub_layers[name] for name in _PROJECTIONS}
        parameters = _checked_parameters({"norm1": self.norm1} | projections, src)
        return options, BlockInputs(src, *parameters, **core_masks(mask, length))

    def _fused_mlp(self, src: Tensor) -> _Fused:
        inner, residual = self.dropout, self.dropout2
        options = BlockOptions(
            *block_dtypes(src, self.normalize_before),
            self.normalize_before,
            self.norm2._epsilon,
            dropout_rate(inner, inner.p),
            dropout_rate(residual, residual.p),
            weights_out_in=False,
            activation=activation_name(self.activation),
        )
        children = {name: self._sub_layers[name] for name in ("norm2", "linear2", "linear1")}
        return options, BlockInputs(src, *_checked_parameters(children, src))

    def _portable_attention(self, src: Tensor, mask: Any, cache: Any) -> tuple[Tensor, Any]:
        mask = _convert_attention_mask(mask, src.dtype)
        x = self.norm1(src) if self.normalize_before else src
        if cache is None:
            branch = self.self_attn(x, x, x, mask)
        else:
            branch, cache = self.self_attn(x, x, x, mask, cache)
        summed = src + self.dropout1(branch)
        return summed if self.normalize_before else self.norm1(summed), cache

    def _portable_mlp(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.linear1(self.norm2(x) if self.normalize_before else x))
        summed = x + self.dropout2(self.linear2(self.dropout(hidden)))
        return summed if self.normalize_before else self.norm2(summed)


def _either_rate(name: str, stock: float | None, incubate: float | None, default: float | None = None) -> Any:
    if incubate is not None and stock not in (default, incubate):
        raise TypeError(f"{name}={stock} and {name}_rate={incubate} name the same rate; give one of them")
    rate = stock if incubate is None else incubate
    if rate is not None and not 0 <= rate <= 1:
        raise ValueError(
            f"{name}{'' if incubate is None else '_rate'} must be between 0 and 1, but is {rate}"
        )
    return rate


def _checked_parameters(children: dict[str, Any], src: Tensor) -> list[Any]:
    """Each child's weight and bias. Children come in the order of `BlockInputs`, the norm first."""
    parameters = {}
    for name, child in children.items():
        parameters[f"{name}.weight"], parameters[f"{name}.bias"] = child.weight, child.bias
    check_block(src, "src", parameters, next(iter(children.values()))._epsilon)
    return list(parameters.values())


def _recast(layer: nn.Layer, target: type[_Layer]) -> _Layer:
    known = (_Stock.forward, FusedTransformerEncoderLayer.forward, target.forward)
    if type(layer).forward not in known or "forward" in layer.__dict__:
        raise TypeError(f"layer overrides forward, which converting it to {target.__name__} would lose")
    return copy_sharing_tensors(layer, target, "_sub_layers")
