"""mHC's thin products, `x @ phi` and the gradient of `phi`. Several programs share each sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilelang.language as T

from fusedlayers.backends.arguments import Streams
from fusedlayers.backends.tilelang.block import WARP, Array, Block, Value, divided, held
from fusedlayers.backends.tilelang.launch import Int, Kernel
from fusedlayers.backends.tilelang.products import Operand, accumulator, entries, multiply, padded_weights
from fusedlayers.backends.tilelang.tiles import Shape, Tile, cdiv, full_vector, vector_length, wide
from fusedlayers.plan import Planner, Slot

_THREADS = 256
_PROGRAMS_PER_MULTIPROCESSOR = 2
_NARROW = 32  # the padded weights of up to four streams
_MAX_PARTS = 16  # the kernel that follows reads them all


class _Spec(NamedTuple):
    streams: Shape  # of a tile of x
    thin: Shape  # of a tile of the other operand, which has a column for each mixing weight
    over_tokens: bool  # the sum runs over the rows of x, rather than its columns
    threads: int = _THREADS


@T.macro
def _summed_product(
    block: Block,
    spec: _Spec,
    x: Array,
    other: Array,
    other_stride: Value,
    tiles_at: Callable,
    steps: Value,
    squares: Array | None,
) -> Any:
    """The sum over `steps` of the products of the two `tiles_at(step)`, each loaded a step ahead."""
    if spec.thin.columns == _NARROW:  # wider accumulators would spill
        block.leave_room_for(_PROGRAMS_PER_MULTIPROCESSOR)
    first, first_thin = tiles_at(0)
    values, factors = first.load(x), first_thin.load(other, stride=other_stride)
    dtype = "bfloat16" if x.dtype == "bfloat16" else "float32"
    left = Operand(first, dtype, split=x.dtype == "float32")
    right = Operand(first_thin, dtype, split=other.dtype == "float32")
    kept = spec.streams.columns if spec.over_tokens else spec.streams.rows
    product, total = accumulator(block, kept, spec.thin.columns), accumulator(block, kept, spec.thin.columns)
    for step in T.serial(steps):
        tile, thin = tiles_at(step)
        left.fill(tile, values)
        right.fill(thin, factors)
        if squares is not None:
            for chunk in block.each(tile.shape.chunks):
                squares[chunk] += tile.chunk_sum(chunk, lambda k: values[k] * values[k])
        if step + 1 < steps:
            following, following_thin = tiles_at(step + 1)
            following.reload(values, x)
            following_thin.reload(factors, other, stride=other_stride)
        multiply(block, left, right, product, transpose_A=spec.over_tokens)
        for i, j in entries(block, total):  # a tensor core's own long sums drift, since it truncates
            total[i, j] += product[i, j]
    return total


def _share(part: Value, parts: Value, count: Value, size: int) -> Value:
    """How many of the tiles that cover `count` fall to this part, when they are dealt in turn."""
    return divided(cdiv(count, size) - part + parts - 1, parts)[0]


@Kernel
def _project_streams(
    block: Block,
    spec: _Spec,
    x: Array,
    phi: Array,
    partials: Array,
    tokens: Int,
    vectors: Int,
    weights: Int,
    parts: Int,
) -> None:
    band, part = divided(block.program, parts)
    rows = Tile(block, spec.streams, tokens, vectors, band * spec.streams.rows)
    thin = Tile(block, spec.thin, vectors * spec.streams.vector, weights)
    squares = block.zeros(spec.streams.chunks)
    total = _summed_product(
        block,
        spec,
        x,
        phi,
        weights,
        lambda step: (
            rows.at(rows.first_row, (index := held(part + step * parts)) * spec.streams.span),
            thin.at(index * spec.thin.rows),
        ),
        _share(part, parts, vectors, spec.streams.span),
        squares,
    )
    start = held((wide(part) * tokens + rows.first_row) * (weights + 1))
    for i, j in entries(block, total):
        if rows.first_row + i < tokens and j < weights:
            partials[start + i * (weights + 1) + j] = total[i, j]
    block.sum(squares, group=spec.streams.span)
    for chunk in block.each(spec.streams.chunks):
        row, vector = rows.place(chunk)
        if rows.first_row + row < tokens and vector == 0:
            partials[start + row * (weights + 1) + weights] = squares[chunk]


@Kernel
def _phi_gradient(
    block: Block,
    spec: _Spec,
    x: Array,
    grad: Array,
    partials: Array,
    tokens: Int,
    vectors: Int,
    weights: Int,
    parts: Int,
) -> None:
    band, part = divided(block.program, parts)
    columns, thin = Tile(block, spec.streams, tokens, vectors), Tile(block, spec.thin, tokens, weights)
    total = _summed_product(
        block,
        spec,
        x,
        grad,
        weights + 1,
        lambda step: (
            columns.at(row := held((part + step * parts) * spec.streams.rows), band * spec.streams.span),
            thin.at(row),
        ),
        _share(part, parts, tokens, spec.streams.rows),
        None,
    )
    depth, first = vectors * spec.streams.vector, band * spec.streams.columns
    start = held((wide(part) * depth + first) * weights)
    for i, j in entries(block, total):
        if first + i < depth and j < weights:
            partials[start + i * weights + j] = total[i, j]


def _launch(plan: Planner, streams: Streams, x: Slot, other: Slot, over_tokens: bool) -> Slot:
    depth, weights = streams.n * streams.width, padded_weights(streams.weights)
    vector = vector_length(plan, x, [], depth)
    # A step reads up to 16 KB of x. Wider accumulators and shorter loads take more registers.
    kept = 128 if weights == _NARROW and vector == full_vector(plan, x) else 64
    summed = 64 if vector == 8 and weights <= 64 else WARP
    rows, columns = (summed, kept) if over_tokens else (kept, summed)
    spec = _Spec(
        Shape(_THREADS, rows, columns // vector, vector), Shape(_THREADS, summed, weights, 1), over_tokens
    )

    kept_count, summed_count = (depth, streams.tokens) if over_tokens else (streams.tokens, depth)
    bands = cdiv(kept_count, kept)
    room = _PROGRAMS_PER_MULTIPROCESSOR * plan.chip.multiprocessors // max(1, bands)
    parts = min(max(1, room), cdiv(summed_count, summed), _MAX_PARTS)
    partials = plan.empty((parts, kept_count, streams.weights + (not over_tokens)), plan.float32)
    scalars = (streams.tokens, depth // vector, streams.weights, parts)
    kernel = _phi_gradient if over_tokens else _project_streams
    kernel.launch(plan, bands * parts, spec, (x, other, partials), scalars)
    return partials


def project_streams(plan: Planner, streams: Streams, x: Slot, phi: Slot) -> Slot:
    """[parts, tokens, weights + 1], which sum to `x @ phi` and then each token's sum of squares."""
    return _launch(plan, streams, x, phi, over_tokens=False)


def phi_gradient(plan: Planner, streams: Streams, x: Slot, grad_projected: Slot) -> Slot:
    """[parts, n * width, weights], which sum to the gradient."""
    return _launch(plan, streams, x, grad_projected, over_tokens=True)
