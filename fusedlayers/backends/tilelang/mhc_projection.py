"""mHC's thin products, `x @ phi` and the gradient of `phi`. Several programs share each sum."""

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


class _Walk(NamedTuple):
    """A program's share of the summed axis, whose tiles are dealt to the parts in turn."""

    spec: _Spec
    streams: Tile  # at the program's place on the axis that is kept
    thin: Tile
    part: Value
    parts: Value

    def steps(self) -> Value:
        tiles = cdiv(self.thin.height, self.thin.shape.rows)
        return divided(tiles - self.part + self.parts - 1, self.parts)[0]

    def tiles(self, step: Value) -> tuple[Tile, Tile]:
        index, streams = held(self.part + step * self.parts), self.streams
        thin = self.thin.at(index * self.thin.shape.rows)
        if self.spec.over_tokens:
            return streams.at(thin.first_row, streams.first_vector), thin
        return streams.at(streams.first_row, index * streams.shape.span), thin


@T.macro
def _summed_product(walk: _Walk, x: Array, other: Array, other_stride: Value, squares: Array | None) -> Any:
    """The sum of the products of the walk's tiles, each pair of which is loaded a step ahead."""
    block, spec, steps = walk.streams.block, walk.spec, walk.steps()
    if spec.thin.columns == _NARROW:  # wider accumulators would spill
        block.leave_room_for(_PROGRAMS_PER_MULTIPROCESSOR)
    first, first_thin = walk.tiles(0)
    values, factors = first.load(x), first_thin.load(other, stride=other_stride)
    dtype = "bfloat16" if x.dtype == "bfloat16" else "float32"
    left = Operand(first, dtype, split=x.dtype == "float32")
    right = Operand(first_thin, dtype, split=other.dtype == "float32")
    kept = spec.streams.columns if spec.over_tokens else spec.streams.rows
    product, total = accumulator(block, kept, spec.thin.columns), accumulator(block, kept, spec.thin.columns)
    for step in T.serial(steps):
        tile, thin = walk.tiles(step)
        left.fill(tile, values)
        right.fill(thin, factors)
        if squares is not None:
            for chunk in block.each(tile.shape.chunks):
                squares[chunk] += tile.chunk_sum(chunk, lambda k: values[k] * values[k])
        if step + 1 < steps:
            following, following_thin = walk.tiles(step + 1)
            following.reload(values, x)
            following_thin.reload(factors, other, stride=other_stride)
        multiply(block, left, right, product, transpose_A=spec.over_tokens)
        for i, j in entries(block, total):  # a tensor core's own long sums drift, since it truncates
            total[i, j] += product[i, j]
    return total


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
    total = _summed_product(_Walk(spec, rows, thin, part, parts), x, phi, weights, squares)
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
    columns = Tile(block, spec.streams, tokens, vectors, 0, band * spec.streams.span)
    walk = _Walk(spec, columns, Tile(block, spec.thin, tokens, weights), part, parts)
    total = _summed_product(walk, x, grad, weights + 1, None)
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
