"""mHC's thin products: the streams times `phi`, and the gradient of `phi`."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.arguments import Streams
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import dot, dot_precision, load_tile, store_tile
from fusedlayers.plan import Planner, Slot

_LOW_SCALE = tl.constexpr(2048.0)  # keeps the low half of a split value clear of fp16's subnormals
_MAX_PARTS = 16  # the next kernel adds a token's parts one after another


@dataclass(frozen=True)
class _ProjectionSpec(Spec):
    depth: int  # n * width
    weights: int
    block_weights: int
    block_tokens: int
    block_depth: int
    split: bool  # multiply 16-bit streams by the high and the low half of each fp32 value
    precision: str


@triton.jit
def _multiply(
    x: tl.tensor, other: tl.tensor, high: tl.tensor, low: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """Adds `x @ other` to the total `high + low / _LOW_SCALE`."""
    if spec.split:
        leading = other.to(x.dtype)
        high = tl.dot(x, leading, high)
        if other.dtype == tl.float32:
            low = tl.dot(x, ((other - leading.to(tl.float32)) * _LOW_SCALE).to(x.dtype), low)
    else:
        high = dot(x, other.to(tl.float32), high, spec)
    return high, low


@Kernel
def _project_kernel(
    x: tl.tensor,
    phi: tl.tensor,
    partials: tl.tensor,
    tokens: tl.int32,
    parts: tl.int32,
    spec: tl.constexpr,
) -> None:
    part, row = tl.program_id(0) % parts, tl.program_id(0) // parts * spec.block_tokens
    high = tl.zeros((spec.block_tokens, spec.block_weights), tl.float32)
    low = high
    squares = tl.zeros((spec.block_tokens, spec.block_depth), tl.float32)
    for step in range(part, (spec.depth + spec.block_depth - 1) // spec.block_depth, parts):
        k = step * spec.block_depth
        values = load_tile(x, row, k, tokens, spec.depth, spec.depth, spec.block_tokens, spec.block_depth)
        other = load_tile(
            phi, k, 0, spec.depth, spec.weights, spec.weights, spec.block_depth, spec.block_weights
        )
        high, low = _multiply(values, other, high, low, spec)
        squares += values.to(tl.float32) * values.to(tl.float32)

    stride: tl.constexpr = spec.weights + 1
    mine = partials + part.to(tl.int64) * tokens * stride
    store_tile(mine, row, 0, tokens, spec.weights, stride, high + low / _LOW_SCALE)
    store_tile(mine + spec.weights, row, 0, tokens, 1, stride, tl.sum(squares, 1)[:, None])


@Kernel
def _phi_gradient_kernel(
    x: tl.tensor,
    grad_projected: tl.tensor,
    partials: tl.tensor,
    tokens: tl.int32,
    parts: tl.int32,
    spec: tl.constexpr,
) -> None:
    part, k = tl.program_id(0) % parts, tl.program_id(0) // parts * spec.block_depth
    high = tl.zeros((spec.block_depth, spec.block_weights), tl.float32)
    low = high
    for step in range(part, tl.cdiv(tokens, spec.block_tokens), parts):
        row = step * spec.block_tokens
        values = load_tile(x, row, k, tokens, spec.depth, spec.depth, spec.block_tokens, spec.block_depth)
        grad = load_tile(
            grad_projected,
            row,
            0,
            tokens,
            spec.weights,
            spec.weights + 1,
            spec.block_tokens,
            spec.block_weights,
        )
        high, low = _multiply(values.T, grad, high, low, spec)
    mine = partials + part.to(tl.int64) * (spec.depth * spec.weights)
    store_tile(mine, k, 0, spec.depth, spec.weights, spec.weights, high + low / _LOW_SCALE)


def _spec(plan: Planner, streams: Streams, kept_tokens: bool, split: bool) -> _ProjectionSpec:
    """Tiles are long on the axis that the product keeps, and shrink as `phi` gets wider."""
    block_weights = max(16, next_power_of_2(streams.weights))
    long_step = 128 if plan.chip.is_hopper and not kept_tokens else 64  # 128 takes 136 KiB of shared memory
    kept, summed = (128, long_step) if split and block_weights <= 32 else (64, 32)
    return _ProjectionSpec(
        streams.n * streams.width,
        streams.weights,
        block_weights,
        *((kept, summed) if kept_tokens else (summed, kept)),
        split,
        dot_precision(plan, plan.float32),
        warps=8 if kept == 128 or block_weights > 64 else 4,
        stages=3 if plan.chip.vendor == "cuda" else 2,
    )


def _parts(plan: Planner, spec: _ProjectionSpec, blocks: int, steps: int) -> int:
    """Among how many programs each block's sum is split."""
    resident = 2 if spec.split else 3  # 16-bit streams come in larger tiles
    wanted = resident * plan.chip.multiprocessors // max(1, blocks)
    return max(1, min(wanted, steps, _MAX_PARTS))


def project_streams(plan: Planner, streams: Streams, x: Slot, phi: Slot) -> Slot:
    """Partial sums [parts, tokens, weights + 1] of `x @ phi` and, in the last column, of `x * x`."""
    spec = _spec(plan, streams, True, split=x.dtype != plan.float32 and phi.dtype in (x.dtype, plan.float32))
    blocks = cdiv(streams.tokens, spec.block_tokens)
    parts = _parts(plan, spec, blocks, cdiv(spec.depth, spec.block_depth))
    partials = plan.empty((parts, streams.tokens, spec.weights + 1), plan.float32)
    _project_kernel.launch(plan, blocks * parts, (x, phi, partials), (streams.tokens, parts), spec)
    return partials


def phi_gradient(plan: Planner, streams: Streams, x: Slot, grad_projected: Slot) -> Slot:
    """Partial sums [parts, n * width, weights] of `x.T @ grad_projected[:, :-1]`."""
    spec = _spec(plan, streams, False, split=x.dtype == plan.dtypes["bfloat16"])  # fp16 could overflow
    blocks = cdiv(spec.depth, spec.block_depth)
    parts = _parts(plan, spec, blocks, cdiv(streams.tokens, spec.block_tokens))
    partials = plan.empty((parts, spec.depth, spec.weights), plan.float32)
    tensors = (x, grad_projected, partials)
    _phi_gradient_kernel.launch(plan, blocks * parts, tensors, (streams.tokens, parts), spec)
    return partials
