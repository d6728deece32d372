"""Makes stock layers round their products' operands as the FP8 kernels do, in plain torch on any device."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGEST, MARGIN = 448.0, 1.25


class Bounded(NamedTuple):
    """A block whose last operand takes its scale from the weights."""

    norm: Any  # it makes the block's input
    weight: Tensor  # of V, or of the MLP's first product
    bias: Tensor | None
    last_weight: Tensor


def row_scales(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST


def rounded(x: Tensor, scale: Tensor | float | None = None) -> Tensor:
    """To E4M3 and back, by default with a scale for each row. A value that does not fit becomes NaN."""
    scale = row_scales(x) if scale is None else scale
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def bound_scale(weight: Tensor, bias: Tensor | None, gain: Tensor | None, shift: Tensor | None) -> float:
    """Fits into E4M3 any product of `weight` with the result of a norm that has this gain and shift."""
    limits = math.sqrt(weight.shape[1]) * (weight if gain is None else weight * gain).norm(dim=1)
    limits = limits if shift is None else limits + weight.abs() @ shift.abs()
    limits = limits if bias is None else limits + bias.abs()
    return 2.0 ** math.ceil(math.log2(limits.max().item() * MARGIN / LARGEST))


def bounded_in_bert(layers: Iterable[Any]) -> Iterator[Bounded]:
    """Also for RoBERTa and MPNet. The first attention block's input comes from no norm of the stack."""
    norm = None
    for layer in layers:
        attention, up = layer.attention, layer.intermediate.dense
        if hasattr(attention, "attn"):
            value, out, middle = attention.attn.v, attention.attn.o, attention.LayerNorm
        else:
            value, out, middle = attention.self.value, attention.output.dense, attention.output.LayerNorm
        if norm is not None:
            yield Bounded(norm, value.weight, value.bias, out.weight)
        yield Bounded(middle, up.weight, up.bias, layer.output.dense.weight)
        norm = layer.output.LayerNorm


def bounded_in_torch(layers: Iterable[Any]) -> Iterator[Bounded]:
    """For `nn.TransformerEncoderLayer`."""
    earlier = None
    for layer in layers:
        attention, width = layer.self_attn, layer.self_attn.embed_dim
        first, second = (layer.norm1, layer.norm2) if layer.norm_first else (earlier, layer.norm1)
        if first is not None:
            bias = None if attention.in_proj_bias is None else attention.in_proj_bias[-width:]
            yield Bounded(first, attention.in_proj_weight[-width:], bias, attention.out_proj.weight)
        yield Bounded(second, layer.linear1.weight, layer.linear1.bias, layer.linear2.weight)
        earlier = layer.norm2


@contextmanager
def rounded_products(layers: nn.Module, bounded: Iterable[Bounded]) -> Iterator[None]:
    """Inside it, each `F.linear` with a weight of `layers` rounds both its operands."""
    linear, own = F.linear, set(layers.parameters())
    scales = {last: bound_scale(weight, bias, norm.weight, norm.bias) for norm, weight, bias, last in bounded}

    def rounded_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight in own:
            x, weight = rounded(x, scales.get(weight)), rounded(weight)
        return linear(x, weight, bias)

    with mock.patch.object(F, "linear", rounded_linear):
        yield
