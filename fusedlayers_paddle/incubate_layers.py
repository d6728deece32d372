"""The three smaller `paddle.incubate.nn` layers: their arguments and parameters, on our kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.incubate import nn as incubate

from fusedlayers.encoder.batch import Batch
from fusedlayers.functional.checks import Checks
from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers_paddle import compat, modes
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.incubate_blocks import attention_part, dropout_rates, epsilon, mlp_part, run_parts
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
        return run_parts([attention_part(self, mask)], query, "query", describe_batch(query, mask, False))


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
        is_batch = src.ndim == 3 or not paddle.in_dynamic_mode()
        x = src if is_batch else src.unsqueeze([0, 1]).flatten(1, -2)
        out = run_parts([mlp_part(self)], x, "src", Batch(PADDLE))
        return out if is_batch else out.reshape(src.shape)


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
        options = ResidualNormOptions(dtype, epsilon(self), dropout_rates(self, self.dropout_rate)[0])
        return PADDLE.run_op(ResidualNorm, options, inputs)

    def extra_repr(self) -> str:
        """The base class's reads an attribute that it never sets."""
        return f"embed_dim={self.embed_dim}, dropout_rate={self.dropout_rate}, epsilon={self._epsilon}"
