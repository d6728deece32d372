"""mHC's thin products: the streams times `phi`, and the gradient of `phi`.

To multiply 16-bit streams at fp32's accuracy, the small operand is first split into high and low halves.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.mhc import Streams
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.matmul.product import column_slices
from fusedlayers.backends.triton.tiles import dot, dot_precision, load_tile, store_tile
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot

_LOW_SCALE = tl.constexpr(2048.0)  # keeps the low half of a split value clear of fp16's subnormals
_MAX_PARTS = 16  # the next kernel adds a token's parts one after another


@dataclass(frozen=True)
class _SplitSpec(Spec):
    weights: int
    block_weights: int
    stride: int
    block_rows: int = 32


@dataclass(frozen=True)
class _ProjectionSpec(Spec):
    depth: int  # n * width
    weights: int
    block_columns: int  # of the small operand; with `split`, its two halves side by side
    block_tokens: int
    block_depth: int
    split: bool
    precision: str


@Kernel
def _split_kernel(source: tl.tensor, halves: tl.tensor, rows: tl.int32, spec: tl.constexpr) -> None:
    row, half = tl.program_id(0) * spec.block_rows, spec.block_weights
    values = load_tile(source, row, 0, rows, spec.weights, spec.stride, spec.block_rows, spec.block_weights)
    high = values.to(halves.dtype.element_ty)
    low = (values.to(tl.float32) - high.to(tl.float32)) * _LOW_SCALE
    store_tile(halves, row, 0, rows, spec.block_weights, 2 * half, high)
    store_tile(halves + half, row, 0, rows, spec.block_weights, 2 * half, low)


@triton.jit
def _multiply(
    x: tl.tensor,
    other: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    stride: tl.constexpr,
    total: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """`total + x @ other[row:]`. `stride` is that of `other` before any split."""
    width: tl.constexpr = spec.block_columns
    if spec.split:
        total = tl.dot(x, load_tile(other, row, 0, rows, width, width, x.shape[1], width), total)
    else:
        tile = load_tile(other, row, 0, rows, spec.weights, stride, x.shape[1], width)
        total = dot(x, tile.to(tl.float32), total, spec)
    return total


@triton.jit
def _joined(total: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.split:
        high, low = column_slices(total, 2)
        total = high + low / _LOW_SCALE
    return total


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
    total = tl.zeros((spec.block_tokens, spec.block_columns), tl.float32)
    squares = tl.zeros((spec.block_tokens, spec.block_tokens if spec.split else spec.block_depth), tl.float32)
    for step in range(part, (spec.depth + spec.block_depth - 1) // spec.block_depth, parts):
        k = step * spec.block_depth
        values = load_tile(x, row, k, tokens, spec.depth, spec.depth, spec.block_tokens, spec.block_depth)
        total = _multiply(values, phi, k, spec.depth, spec.weights, total, spec)
        if spec.split:  # were `values` also read into registers, Triton would refill its buffer too early
            squares = tl.dot(values, values.T, squares)
        else:
            squares += values.to(tl.float32) * values.to(tl.float32)
    if spec.split:
        index = tl.arange(0, spec.block_tokens)
        squares = tl.where(index[:, None] == index[None, :], squares, 0.0)

    stride: tl.constexpr = spec.weights + 1
    mine = partials + part.to(tl.int64) * tokens * stride
    store_tile(mine, row, 0, tokens, spec.weights, stride, _joined(total, spec))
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
    blocks: tl.constexpr = (spec.depth + spec.block_depth - 1) // spec.block_depth
    part, k = tl.program_id(0) // blocks, tl.program_id(0) % blocks * spec.block_depth
    total = tl.zeros((spec.block_depth, spec.block_columns), tl.float32)
    for step in range(part, tl.cdiv(tokens, spec.block_tokens), parts):
        row = step * spec.block_tokens
        values = load_tile(x, row, k, tokens, spec.depth, spec.depth, spec.block_tokens, spec.block_depth)
        total = _multiply(values.T, grad_projected, row, tokens, spec.weights + 1, total, spec)
    mine = partials + part.to(tl.int64) * (spec.depth * spec.weights)
    store_tile(mine, k, 0, spec.depth, spec.weights, spec.weights, _joined(total, spec))


def _spec(plan: Planner, streams: Streams, kept_tokens: bool, split: bool) -> _ProjectionSpec:
    """Tiles shrink as `phi` gets wider. The largest take 96 KiB of shared memory."""
    columns = max(16, next_power_of_2(streams.weights)) * (2 if split else 1)
    thin = split and columns <= 64
    return _ProjectionSpec(
        streams.n * streams.width,
        streams.weights,
        columns,
        *((64, 128 if plan.chip.is_hopper else 64) if thin else (64, 32) if kept_tokens else (32, 64)),
        split,
        dot_precision(plan, plan.float32),
        warps=8 if columns > 64 else 4,
        stages=4
        if thin and plan.chip.is_hopper and not kept_tokens
        else 3
        if plan.chip.vendor == "cuda"
        else 2,
    )


def _operand(plan: Planner, spec: _ProjectionSpec, source: Slot, dtype: DType) -> Slot:
    if not spec.split:
        return source
    rows, stride = source.shape
    halves = plan.empty((rows, spec.block_columns), dtype)
    split = _SplitSpec(spec.weights, spec.block_columns // 2, stride, warps=4)
    _split_kernel.launch(plan, cdiv(rows, split.block_rows), (source, halves), (rows,), split)
    return halves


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
    tensors = (x, _operand(plan, spec, phi, x.dtype), partials)
    _project_kernel.launch(plan, blocks * parts, tensors, (streams.tokens, parts), spec)
    return partials


def phi_gradient(plan: Planner, streams: Streams, x: Slot, grad_projected: Slot) -> Slot:
    """Partial sums [parts, n * width, weights] of `x.T @ grad_projected[:, :-1]`."""
    spec = _spec(plan, streams, False, split=x.dtype == plan.dtypes["bfloat16"])  # fp16 could overflow
    blocks = cdiv(spec.depth, spec.block_depth)
    parts = _parts(plan, spec, blocks, cdiv(streams.tokens, spec.block_tokens))
    partials = plan.empty((parts, spec.depth, spec.weights), plan.float32)
    tensors = (x, _operand(plan, spec, grad_projected, x.dtype), partials)
    _phi_gradient_kernel.launch(plan, blocks * parts, tensors, (streams.tokens, parts), spec)
    return partials
