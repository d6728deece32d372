"""An encoder's blocks as functions, for Paddle layers of your own.

Weights are [inputs, outputs], as in `nn.Linear`.
"""

from paddle import Tensor

from fusedlayers.functional import blocks
from fusedlayers_paddle.framework import call_core
from fusedlayers_paddle.kinds import KINDS


def attention_block(
    x: Tensor,
    qkv_weight: Tensor,
    out_weight: Tensor,
    num_heads: int,
    *,
    qkv_bias: Tensor | None = None,
    out_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm: str | None = "layer",
    norm_first: bool = False,
    eps: float = 1e-5,
    num_key_heads: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    is_causal: bool = False,
    rotary: tuple[Tensor, Tensor] | None = None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    skip_padding: bool = False,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    attention_dropout: float = 0.0,
    dropout: float = 0.0,
) -> Tensor:
    """`norm(x + dropout(self_attention(x)))`, or with `norm_first`, `x + dropout(self_attention(norm(x)))`.

    `x` is [batch, length, width], or [tokens, width] with `cu_seqlens` and `max_seqlen`. `qkv_weight` holds
    Q, K and V in that order. `key_padding_mask` is true at padding, and `attn_mask` is additive or true where
    visible. A query sees the keys that are less than `window` positions away. Dropout always acts.

        y = attention_block(x, qkv.weight, out.weight, 12, norm_weight=norm.weight, norm_first=True)
    """
    tensors = {
        "qkv_weight": qkv_weight,
        "qkv_bias": qkv_bias,
        "out_weight": out_weight,
        "out_bias": out_bias,
        "norm_weight": norm_weight,
        "norm_bias": norm_bias,
    }
    masks = {"key_padding_mask": key_padding_mask, "attn_mask": attn_mask, "cu_seqlens": cu_seqlens}
    frame = blocks.Frame(norm, norm_first, eps, dropout, KINDS.out_first)
    settings = blocks.Attending(
        num_heads, num_key_heads, scale, window, is_causal, attention_dropout, skip_padding, max_seqlen
    )
    return call_core(blocks.attention_block, x, tensors, frame, masks, rotary, settings)


def mlp_block(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm: str | None = "layer",
    norm_first: bool = False,
    eps: float = 1e-5,
    activation: str = "gelu",
    gated: bool = False,
    activation_dropout: float = 0.0,
    dropout: float = 0.0,
) -> Tensor:
    """`norm(x + dropout(down(activation(up(x)))))`, or with `norm_first`, with the norm before `up`.

    `x` is [..., width]. If `gated`, the first half of `up`'s result is multiplied by the activation of its
    second.

        y = mlp_block(x, up.weight, down.weight, activation="silu", gated=True, norm="rms", norm_first=True)
    """
    tensors = {
        "up_weight": up_weight,
        "up_bias": up_bias,
        "down_weight": down_weight,
        "down_bias": down_bias,
        "norm_weight": norm_weight,
        "norm_bias": norm_bias,
    }
    frame = blocks.Frame(norm, norm_first, eps, dropout, KINDS.out_first)
    return call_core(blocks.mlp_block, x, tensors, frame, activation, gated, activation_dropout)


def residual_norm(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    norm: str = "layer",
    eps: float = 1e-5,
    dropout: float = 0.0,
) -> Tensor:
    """`norm(residual + dropout(x + bias))` over the last axis, where `norm` is "layer" or "rms"."""
    tensors = {"norm_weight": norm_weight, "norm_bias": norm_bias, "bias": bias}
    return call_core(blocks.residual_norm, x, residual, tensors, norm, eps, dropout)
