"""The three smaller `paddle.incubate.nn` layers: their arguments and parameters, on our kernels."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.incubate import nn as incubate

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import (
    AttentionBlock,
    Block,
    HeadLayout,
    MlpBlock,
    Norm,
    Projection,
    Stack,
    parameter_names,
)
from fusedlayers.encoder.prepare import job_for
from fusedlayers.encoder.route import Style
from fusedlayers.functional.checks import Checks, check_number
from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers_paddle import compat, modes
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.kinds import KINDS, MODULES
from fusedlayers_paddle.layer_inputs import check_input, check_mask, describe_batch, widens_batch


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


def _present(layer: Any, name: str) -> str | None:
    return None if getattr(layer, name) is None else name


def _epsilon(layer: Any) -> float:
    return float(check_number("epsilon", layer._epsilon, 0, KINDS.largest_eps))


def _norm(layer: Any, prefix: str) -> Norm:
    return Norm(_present(layer, f"{prefix}_scale"), _present(layer, f"{prefix}_bias"), _epsilon(layer))


def _projection(layer: Any, prefix: str, out_first: bool = False) -> Projection:
    return Projection(f"{prefix}_weight", _present(layer, f"{prefix}_bias"), out_first)


def _rates(layer: Any, *rates: float) -> list[float]:
    return [KINDS.number(rate) if layer.training else 0.0 for rate in rates]


def _run(
    block: Block,
    parameters: dict[Any, Tensor],
    x: Tensor,
    name: str,
    batch: Batch,
    branch: Callable[[Tensor], Tensor],
) -> Tensor:
    """`x` is [batch, length, width], and `branch` is the block's Paddle ops, less norm and residual."""

    def norm(values: Tensor) -> Tensor:
        weight, bias = map(parameters.get, block.norm[:2])
        return PADDLE.norm(values, weight, bias, block.norm.eps, False)

    kind = batch.kind(math.prod(x.shape[:-1]))
    job: Any = job_for(PADDLE, Stack(((0, block),)), parameters, x, batch, kind, Style(name))
    return job.run(x, lambda _, __, x: x + branch(norm(x)) if block.norm_first else norm(x + branch(x)))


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

    @compat.untranslated
    def _dispatch(self, query: Tensor, key: Any, value: Any, mask: Any, cache: None) -> Tensor:
        for name, other in (("key", key), ("value", value)):
            if other is not None and other is not query:
                raise NotImplementedError(
                    f"FusedMultiHeadAttention does not support a {name} other than query"
                )
        if cache is not None:
            raise NotImplementedError("FusedMultiHeadAttention does not support cache")
        if paddle.in_dynamic_mode():
            check_input(query, "query", self.embed_dim)
            if mask is not None:
                check_mask(mask, "attn_mask", query, self.num_heads)
            if widens_batch(mask, query):
                raise ValueError("attn_mask has more sequences than query")
        inner_dropout, dropout = _rates(self, self.attn_dropout_rate, self.dropout_rate)
        block = AttentionBlock(
            (_projection(self, "qkv", out_first=not self.transpose_qkv_wb),),
            _projection(self, "linear"),
            _norm(self, "pre_ln" if self.normalize_before else "ln"),
            bool(self.normalize_before),
            inner_dropout,
            dropout,
            HeadLayout(self.num_heads, self.num_heads, self.head_dim, self.head_dim**-0.5),
        )
        parameters = {name: getattr(self, name) for name in parameter_names(block)}
        if not self.transpose_qkv_wb:  # the first three axes are [3, heads, head size]
            parameters |= {name: parameters[name].flatten(0, 2) for name in block.projections[0][:2] if name}
        branch = functools.partial(self._portable_branch, parameters=parameters, mask=mask)
        return _run(block, parameters, query, "query", describe_batch(query, mask, False), branch)

    def _portable_branch(self, x: Tensor, parameters: dict[str, Tensor], mask: Tensor | None) -> Tensor:
        weight, mask = parameters["qkv_weight"], compat.additive(mask, x.dtype)
        projected = F.linear(x, weight if self.transpose_qkv_wb else weight.T, parameters.get("qkv_bias"))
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

    @compat.untranslated
    def _dispatch(self, src: Tensor, cache: Tensor | None) -> Tensor:
        if cache is not None:
            raise NotImplementedError("FusedFeedForward does not support cache")
        if paddle.in_dynamic_mode():
            check_input(src, "src", self._d_model, sequences=False)
        inner_dropout, dropout = _rates(self, self._act_dropout_rate, self._dropout_rate)
        block = MlpBlock(
            (_projection(self, "_linear1"),),
            _projection(self, "_linear2"),
            _norm(self, "_ln1" if self._normalize_before else "_ln2"),
            bool(self._normalize_before),
            inner_dropout,
            dropout,
            MODULES.activation_name(getattr(F, self._act_method)),
        )
        parameters = {name: getattr(self, name) for name in parameter_names(block)}
        is_batch = src.ndim == 3 or not paddle.in_dynamic_mode()
        x = src if is_batch else src.unsqueeze([0, 1]).flatten(1, -2)
        out = _run(block, parameters, x, "src", Batch(PADDLE), self._portable_branch)
        return out if is_batch else out.reshape(src.shape)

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

    @compat.untranslated
    def _dispatch(self, x: Tensor, residual: Tensor) -> Tensor:
        out = self._fused(x, residual)
        if out is not None:
            return out
        biased = x if self.linear_bias is None else x + self.linear_bias
        summed = residual + F.dropout(biased, self.dropout_rate, training=self.training)
        return F.layer_norm(summed, self.embed_dim, self.ln_scale, self.ln_bias, self._epsilon)

    def _fused(self, x: Tensor, residual: Tensor) -> Tensor | None:
        inputs = ResidualNormInputs(x, residual, self.ln_scale, self.ln_bias, self.linear_bias)
        if paddle.in_dynamic_mode():
            check_input(x, "x", self.embed_dim, sequences=False)
            check_input(residual, "residual", self.embed_dim, sequences=False)
            checks = Checks(PADDLE, "x", x)
            checks.shape("residual", residual, x.shape)
            for name, tensor in zip(
                ("residual", "ln_scale", "ln_bias", "linear_bias"), inputs[1:], strict=False
            ):
                if tensor is not None and tensor.dtype != x.dtype:
                    checks.floats(name, tensor, allow_float32=name.startswith("ln"))
        dtype = modes.precision(residual).after_block(PADDLE.dtype_name(residual), norm_first=False)
        options = ResidualNormOptions(dtype, _epsilon(self), *_rates(self, self.dropout_rate))
        return PADDLE.run_op(ResidualNorm, options, inputs)

    def extra_repr(self) -> str:
        """The base class's reads an attribute that it never sets."""
        return f"embed_dim={self.embed_dim}, dropout_rate={self.dropout_rate}, epsilon={self._epsilon}"
