"""Variations on the stock and the fused modules that several suites use."""

import copy

import torch
from torch import nn

from fusedlayers.encoder.description import Projection, Stack, parameter_names
from fusedlayers.encoder.prepare import job_for
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers.encoder.watch import Look
from fusedlayers_torch import FusedTransformerEncoderLayer
from fusedlayers_torch.encoder_layer import FAMILY
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.kinds import KINDS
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

    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        reader = Reader(KINDS, Look())
        reader.read_layer(self, FAMILY, nn.TransformerEncoderLayer)
        (_, attention), (_, mlp) = reader.blocks
        separate = tuple(Projection(f"{part}.weight", f"{part}.bias") for part in "qkv")
        blocks = attention._replace(projections=separate), mlp._replace(gated=True)
        tensors = dict(reader.parameters)
        for packed, names in zip(attention.projections[0][:2], zip(*separate, strict=True), strict=False):
            tensors.update(zip(names, tensors[packed].chunk(3), strict=True))
        parameters = {name: tensors[name] for block in blocks for name in parameter_names(block)}

        batch = self._describe_batch(src_mask, src_key_padding_mask, is_causal, self.skip_padding)
        stack, kind = Stack(tuple((0, block) for block in blocks)), batch.kind(src.shape[:2].numel())
        job = job_for(TORCH, stack, parameters, src, batch, kind, Style("src"))
        return job.run(src, None, {"cos": self.angles.cos(), "sin": self.angles.sin()})
