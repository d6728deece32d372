"""The three smaller `paddle.incubate.nn` layers: their arguments and parameters, on our kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.incubate import nn as incubate
from paddle.nn.layer.transformer import _convert_attention_mask

from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.mlp import MlpBlock
from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers_paddle import bridge
from fusedlayers_paddle.children import activation_name, dropout_rate
from fusedlayers_paddle.layer_inputs import check_block, check_input, check_mask, core_masks, widens_batch
from fusedlayers_paddle.precision import block_dtypes


def _refusing_unsupported(constructor: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        same_width = (None, given.get("embed_dim"))
        supported = {"kdim": same_width, "vdim": same_width, "need_weights": (False,)}
        supported |= {"nranks": (1,), "ring_id": (-1,)}
        for name, value in given.items():
            if name in supported and value not in supported[name]:
                raise NotImplementedError(f"{type(self).__name__} does not support {name}={value!r}")
            if name.endswith("dropout_rate") and value is not None and not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, but is {value}")
            if name == "activation" and not hasattr(F, value):
                raise ValueError(f"activation must name a function of paddle.nn.functional, not {value!r}")
        constructor(self, *args, **kwargs)

    return construct


def _parameters(layer: paddle.nn.Layer, *names: str) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in names}


def _portable_block(
    x: Tensor, branch: Callable[[Tensor], Tensor], norm: dict[str, Any], norm_first: bool, epsilon: float
) -> Tensor:
    weight, bias = norm.values()
    if norm_first:
        return x + branch(F.layer_norm(x, x.shape[-1], weight, bias, epsilon))
    return F.layer_norm(x + branch(x), x.shape[-1], weight, bias, epsilon)


class FusedMultiHeadAttention(incubate.FusedMultiHeadAttention):
    """Self-attention with its residual and norm."""

    __init__ = _refusing_unsupported(incubate.FusedMultiHeadAttention.__init__)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: None = None,
    ) -> Tensor:
        return self._dispatch(query, key, value, attn_mask, cache)

    @bridge.untranslated
    def _dispatch(self, query: Tensor, key: Any, value: Any, mask: Any, cache: None) -> Tensor:
        for name, other in (("key", key), ("value", value)):
            if other is not None and other is not query:
                raise NotImplementedError(
                    f"FusedMultiHeadAttention does not support a {name} other than query"
                )
        if cache is not None:
            raise NotImplementedError("FusedMultiHeadAttention does not support cache")
        prefix = "pre_ln" if self.normalize_before else "ln"
        norm = _parameters(self, f"{prefix}_scale", f"{prefix}_bias")
        out = None
        if paddle.in_dynamic_mode():
            out = self._fused(query, mask, norm)
        else:
            bridge.record_portable(AttentionBlock.name, bridge.STATIC_GRAPH)
        if out is not None:
            return out
        branch = functools.partial(self._portable_branch, mask=_convert_attention_mask(mask, query.dtype))
        return _portable_block(query, branch, norm, self.normalize_before, self._epsilon)

    def _packed_projection(self) -> tuple[Tensor, Tensor | None]:
        """A weight [3 * width, width], or its transpose under `transpose_qkv_wb`, and a bias."""
        bias = None if self.qkv_bias is None else self.qkv_bias.flatten()
        return self.qkv_weight if self.transpose_qkv_wb else self.qkv_weight.flatten(0, 2), bias

    def _fused(self, query: Tensor, mask: Tensor | None, norm: dict[str, Any]) -> Tensor | None:
        check_input(query, "query", self.embed_dim)
        if mask is not None:
            check_mask(mask, "attn_mask", query, self.num_heads)
        if widens_batch(mask, query):
            raise ValueError("attn_mask has more sequences than query")
        projections = _parameters(self, "linear_weight", "linear_bias", "qkv_weight", "qkv_bias")
        check_block(query, "query", norm | projections, self._epsilon)
        options = BlockOptions(
            *block_dtypes(query, self.normalize_before),
            self.normalize_before,
            self._epsilon,
            dropout_rate(self, self.attn_dropout_rate),
            dropout_rate(self, self.dropout_rate),
            weights_out_in=not self.transpose_qkv_wb,
            heads=self.num_heads,
        )
        # A block takes both weights in one layout, and the output projection's is the smaller to turn.
        out_weight = self.linear_weight.T if options.weights_out_in else self.linear_weight
        parameters = [*norm.values(), out_weight, self.linear_bias, *self._packed_projection()]
        inputs = BlockInputs(query, *parameters, **core_masks(mask, query.shape[1]))
        return bridge.run_op(AttentionBlock, options, inputs)

    def _portable_branch(self, x: Tensor, mask: Tensor | None) -> Tensor:
        weight, bias = self._packed_projection()
        projected = F.linear(x, weight if self.transpose_qkv_wb else weight.T, bias)
        heads = projected.reshape([0, 0, 3, self.num_heads, self.head_dim]).transpose([2, 0, 3, 1, 4])
        scores = paddle.matmul(heads[0] * self.head_dim**-0.5, heads[1], transpose_y=True)
        weights = F.softmax(scores if mask is None else scores + mask)
        weights = F.dropout(weights, self.attn_dropout_rate, training=self.training)
        context = paddle.matmul(weights, heads[2]).transpose([0, 2, 1, 3]).reshape([0, 0, self.embed_dim])
        out = F.linear(context, self.linear_weight, self.linear_bias)
        return F.dropout(out, self.dropout_rate, training=self.training)


class FusedFeedForward(incubate.FusedFeedForward):
    """The two-layer MLP with its residual and norm."""

    __init__ = _refusing_unsupported(incubate.FusedFeedForward.__init__)

    def forward(self, src: Tensor, cache: Tensor | None = None) -> Tensor:
        return self._dispatch(src, cache)

    @bridge.untranslated
    def _dispatch(self, src: Tensor, cache: Tensor | None) -> Tensor:
        if cache is not None:
            raise NotImplementedError("FusedFeedForward does not support cache")
        prefix = "_ln1" if self._normalize_before else "_ln2"
        norm = _parameters(self, f"{prefix}_scale", f"{prefix}_bias")
        out = None
        if paddle.in_dynamic_mode():
            out = self._fused(src, norm)
        else:
            bridge.record_portable(MlpBlock.name, bridge.STATIC_GRAPH)
        if out is not None:
            return out
        return _portable_block(src, self._portable_branch, norm, self._normalize_before, self._epsilon)

    def _fused(self, src: Tensor, norm: dict[str, Any]) -> Tensor | None:
        check_input(src, "src", self._d_model, sequences=False)
        names = ("_linear2_weight", "_linear2_bias", "_linear1_weight", "_linear1_bias")
        parameters = norm | _parameters(self, *names)
        check_block(src, "src", parameters, self._epsilon)
        options = BlockOptions(
            *block_dtypes(src, self._normalize_before),
            self._normalize_before,
            self._epsilon,
            dropout_rate(self, self._act_dropout_rate),
            dropout_rate(self, self._dropout_rate),
            weights_out_in=False,
            activation=activation_name(getattr(F, self._act_method)),
        )
        return bridge.run_op(MlpBlock, options, BlockInputs(src, *parameters.values()))

    def _portable_branch(self, x: Tensor) -> Tensor:
        hidden = getattr(F, self._act_method)(F.linear(x, self._linear1_weight, self._linear1_bias))
        hidden = F.dropout(hidden, self._act_dropout_rate, training=self.training)
        out = F.linear(hidden, self._linear2_weight, self._linear2_bias)
        return F.dropout(out, self._dropout_rate, training=self.training)


class FusedBiasDropoutResidualLayerNorm(incubate.FusedBiasDropoutResidualLayerNorm):
    """`layer_norm(residual + dropout(x + linear_bias))`."""

    __init__ = _refusing_unsupported(incubate.FusedBiasDropoutResidualLayerNorm.__init__)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._dispatch(x, residual)

    @bridge.untranslated
    def _dispatch(self, x: Tensor, residual: Tensor) -> Tensor:
        out = None
        if paddle.in_dynamic_mode():
            out = self._fused(x, residual)
        else:
            bridge.record_portable(ResidualNorm.name, bridge.STATIC_GRAPH)
        if out is not None:
            return out
        biased = x if self.linear_bias is None else x + self.linear_bias
        summed = residual + F.dropout(biased, self.dropout_rate, training=self.training)
        return F.layer_norm(summed, self.embed_dim, self.ln_scale, self.ln_bias, self._epsilon)

    def _fused(self, x: Tensor, residual: Tensor) -> Tensor | None:
        check_input(x, "x", self.embed_dim, sequences=False)
        check_input(residual, "residual", self.embed_dim, sequences=False)
        if residual.shape != x.shape:
            raise ValueError(f"residual must have x's shape, {list(x.shape)}, but has {list(residual.shape)}")
        parameters = _parameters(self, "ln_scale", "ln_bias", "linear_bias")
        check_block(x, "x", parameters | {"residual": residual}, self._epsilon)
        _, result_dtype = block_dtypes(residual, norm_first=False)
        options = ResidualNormOptions(result_dtype, self._epsilon, dropout_rate(self, self.dropout_rate))
        return bridge.run_op(ResidualNorm, options, ResidualNormInputs(x, residual, *parameters.values()))

    def extra_repr(self) -> str:
        """The base class's reads an attribute that it never sets."""
        return f"embed_dim={self.embed_dim}, dropout_rate={self.dropout_rate}, epsilon={self._epsilon}"
