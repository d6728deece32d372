"""Variations on the stock and the fused modules that several suites use."""

import copy

import torch
from torch import nn

from fusedlayers_torch import FusedTransformerEncoderLayer
from tests.pytorch.support import DEVICE, randomized, stock_layer


def zeroing_padding(stock):
    """A copy of a stock layer or stack that gives what `skip_padding` does: zeros at padded positions."""
    layer = stock.layers[0] if isinstance(stock, nn.TransformerEncoder) else stock
    batch_first = layer.self_attn.batch_first

    def zero(module, arguments, keywords, out):
        mask = arguments[2] if len(arguments) > 2 else keywords.get("src_key_padding_mask")
        if mask is None:
            return out
        padding = mask if mask.dtype == torch.bool else mask <= -1e4
        return out.masked_fill((padding if batch_first or out.dim() == 2 else padding.T)[..., None], 0)

    stock = copy.deepcopy(stock)
    stock.register_forward_hook(zero, with_kwargs=True)
    return stock


class RotaryGatedLayer(FusedTransformerEncoderLayer):
    """Reaches the kernels that only GTE uses, which some versions of transformers lack. Not `portable`.

    Its attention also has separate Q, K and V weights, as most Hugging Face models do.
    """

    @classmethod
    def of(cls, case, dtype, dropout=0.0, skip_padding=False):
        layer = cls.from_stock(stock_layer(case, dtype, dropout), skip_padding=skip_padding)
        layer.linear1 = randomized(nn.Linear(case.width, 2 * case.ffn))
        angles = torch.outer(torch.arange(case.length), 0.7 ** torch.arange(case.head_size // 2))
        layer.register_buffer("angles", angles.repeat(1, 1, 2))
        return layer.to(DEVICE, getattr(torch, dtype))

    def _blocks(self, *arguments):
        attention, mlp = super()._blocks(*arguments)
        inputs, parts = attention.fused[1], {}
        for field in ("in_weight", "in_bias"):
            parts.update(
                zip((field, f"{field}_2", f"{field}_3"), getattr(inputs, field).chunk(3), strict=True)
            )
        rotary = inputs._replace(cos=self.angles.cos(), sin=self.angles.sin(), **parts)
        return (
            attention._replace(fused=(attention.fused[0], rotary)),
            mlp._replace(fused=(mlp.fused[0]._replace(gated=True), mlp.fused[1])),
        )
