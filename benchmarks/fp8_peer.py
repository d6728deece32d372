"""The FP8 benchmark's peer: a layer written so that torchao and `torch.compile` can do their best with it."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn


class PlainLayer(nn.Module):
    """A post-norm layer whose products are all `nn.Linear`, the only module that torchao converts.

    It packs a padded batch. The real tokens are found once, outside the time that is measured.
    """

    def __init__(self, stock: nn.TransformerEncoderLayer, real: Tensor) -> None:
        super().__init__()
        stock = copy.deepcopy(stock)
        attention, width = stock.self_attn, stock.self_attn.embed_dim
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.qkv.weight, self.qkv.bias = attention.in_proj_weight, attention.in_proj_bias
        self.out.weight, self.out.bias = attention.out_proj.weight, attention.out_proj.bias
        self.up, self.down, self.norm1, self.norm2 = stock.linear1, stock.linear2, stock.norm1, stock.norm2
        self.heads, self.packs = attention.num_heads, not bool(real.all())
        self.tokens = real.flatten().nonzero()[:, 0]
        self.cu_seqlens = F.pad(real.sum(1).cumsum(0), (1, 0)).int()

    def forward(self, padded: Tensor) -> Tensor:
        batch, length, width = padded.shape
        x = padded.view(-1, width)[self.tokens] if self.packs else padded.view(-1, width)
        qkv = self.qkv(x).view(len(x), 3, self.heads, -1)
        if self.packs:
            q, k, v = qkv.unbind(1)
            attended = varlen_attn(q, k, v, self.cu_seqlens, self.cu_seqlens, length, length)
            assert isinstance(attended, Tensor)
        else:
            q, k, v = qkv.unflatten(0, (batch, length)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        x = self.norm1(x + self.out(attended.reshape(-1, width)))
        x = self.norm2(x + self.down(F.gelu(self.up(x))))
        if self.packs:
            x = x.new_zeros(batch * length, width).index_copy(0, self.tokens, x)
        return x.view(batch, length, width)


def with_torchao(stock: nn.TransformerEncoderLayer, real: Tensor) -> Callable[[Tensor], Tensor]:
    """With a scale for each token and each output channel, as ours has. Its weights are rounded only once."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    layer = PlainLayer(stock, real)
    quantize_(layer, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    return torch.compile(layer, dynamic=False, fullgraph=True)
