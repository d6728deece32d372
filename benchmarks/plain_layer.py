"""A layer written so that `torch.compile` can do its best with it, and the two peers that are built on it."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

# From [tokens, 3, heads, head size], the padded length, and `cu_seqlens` if the tokens are packed.
Attend = Callable[[Tensor, int, Tensor | None], Tensor]


def _torch_attention(qkv: Tensor, length: int, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        q, k, v = qkv.unflatten(0, (-1, length)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    q, k, v = qkv.unbind(1)
    attended = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, length, length)
    assert isinstance(attended, Tensor)
    return attended


@torch.compiler.disable  # the break in the graph costs nothing once the call is captured
def _flash_attention(qkv: Tensor, length: int, cu_seqlens: Tensor | None) -> Tensor:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    if cu_seqlens is None:
        return flash_attn_func(*qkv.unflatten(0, (-1, length)).unbind(2))[0]
    lengths = {"max_seqlen_q": length, "max_seqlen_k": length}
    return flash_attn_varlen_func(
        *qkv.unbind(1), cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, **lengths
    )[0]


class PlainLayer(nn.Module):
    """A post-norm layer without dropout. Its products are `nn.Linear`, since torchao converts nothing else.

    It packs a padded batch. The real tokens are found once, outside the time that is measured.
    """

    def __init__(
        self, stock: nn.TransformerEncoderLayer, real: Tensor, attend: Attend = _torch_attention
    ) -> None:
        super().__init__()
        stock = copy.deepcopy(stock)
        attention, width = stock.self_attn, stock.self_attn.embed_dim
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.qkv.weight, self.qkv.bias = attention.in_proj_weight, attention.in_proj_bias
        self.out.weight, self.out.bias = attention.out_proj.weight, attention.out_proj.bias
        self.up, self.down, self.norm1, self.norm2 = stock.linear1, stock.linear2, stock.norm1, stock.norm2
        self.heads, self.attend, self.packs = attention.num_heads, attend, not bool(real.all())
        self.tokens = real.flatten().nonzero()[:, 0]
        self.cu_seqlens = F.pad(real.sum(1).cumsum(0), (1, 0)).int() if self.packs else None

    def forward(self, padded: Tensor) -> Tensor:
        batch, length, width = padded.shape
        x = padded.view(-1, width)[self.tokens] if self.packs else padded.view(-1, width)
        attended = self.attend(self.qkv(x).view(len(x), 3, self.heads, -1), length, self.cu_seqlens)
        x = self.norm1(x + self.out(attended.reshape(-1, width)))
        x = self.norm2(x + self.down(F.gelu(self.up(x))))
        if self.packs:
            x = x.new_zeros(batch * length, width).index_copy(0, self.tokens, x)
        return x.view(batch, length, width)


def expert(stock: nn.TransformerEncoderLayer, real: Tensor) -> nn.Module:
    """Compiled, on packed tokens, with FlashAttention-4."""
    layer = PlainLayer(stock, real, _flash_attention)
    layer.compile(dynamic=False)
    return layer


def with_torchao(stock: nn.TransformerEncoderLayer, real: Tensor) -> Callable[[Tensor], Tensor]:
    """With a scale for each token and each output channel, as ours has. Its weights are rounded only once."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    layer = PlainLayer(stock, real)
    quantize_(layer, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    return torch.compile(layer, dynamic=False, fullgraph=True)
