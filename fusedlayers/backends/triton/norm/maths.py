"""LayerNorm and RMSNorm of a tile of whole rows, in fp32."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import Spec
from fusedlayers.backends.triton.tiles import load_vector


@dataclass(frozen=True)
class NormSpec(Spec):
    width: int
    block_rows: int
    block_columns: int
    normalize: bool
    rms: bool
    unit_offset: bool = False


@triton.jit
def centre(x: tl.tensor, eps: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """`x` less its mean, and each row's mean and inverse deviation. `x` is zero past the width."""
    mean = tl.zeros((x.shape[0],), tl.float32)
    if not spec.rms:
        mean = tl.sum(x, 1) / spec.width
        x = tl.where(tl.arange(0, x.shape[1])[None, :] < spec.width, x - mean[:, None], 0.0)
    return x, mean, tl.rsqrt(tl.sum(x * x, 1) / spec.width + eps)


@triton.jit
def load_scale(weight: tl.tensor, block: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    scale = load_vector(weight, 0, spec.width, block)
    if spec.unit_offset:
        scale += 1.0
    return scale


@triton.jit
def scale_and_shift(
    centred: tl.tensor, inverse_deviation: tl.tensor, weight: tl.tensor, bias: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """The norm's output. `weight` and `bias` are pointers or None."""
    x = centred * inverse_deviation[:, None]
    if weight is not None:
        x *= load_scale(weight, x.shape[1], spec)
    if bias is not None:
        x += load_vector(bias, 0, spec.width, x.shape[1])
    return x


@triton.jit
def store_stats(
    stats: tl.tensor, row: tl.tensor, rows: tl.tensor, mean: tl.tensor, inverse_deviation: tl.tensor
) -> None:
    if stats is not None:
        index = row.to(tl.int64) + tl.arange(0, mean.shape[0])
        tl.store(stats + 2 * index, mean, index < rows)
        tl.store(stats + 2 * index + 1, inverse_deviation, index < rows)


@triton.jit
def load_stats(stats: tl.tensor, row: tl.tensor, rows: tl.tensor, height: tl.constexpr) -> tl.tuple:
    """Means and inverse deviations, each [height, 1] and zero past `rows`."""
    index = (tl.zeros((), tl.int64) + row) + tl.arange(0, height)[:, None]
    mean = tl.load(stats + 2 * index, index < rows, other=0.0)
    return mean, tl.load(stats + 2 * index + 1, index < rows, other=0.0)


@triton.jit
def input_gradient(
    grad: tl.tensor, normalized: tl.tensor, inverse_deviation: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """The gradient of the norm's input, from that of `normalized = (x - mean) * inverse_deviation`."""
    along_normalized = tl.sum(grad * normalized, 1)[:, None] / spec.width
    if not spec.rms:
        grad -= tl.sum(grad, 1)[:, None] / spec.width
    return (grad - normalized * along_normalized) * inverse_deviation
