"""Adds up the fp32 partial sums that backward kernels leave, in a fixed order."""

import math
from collections.abc import Sequence

import tilelang.language as T

from fusedlayers.backends.tilelang.block import WARP, Array, Block
from fusedlayers.backends.tilelang.launch import Int, Kernel, Long
from fusedlayers.backends.tilelang.tiles import Shape, Tile, cdiv, vector_length, wide
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import larger


@Kernel
def _sum_parts(
    block: Block,
    shape: Shape,
    partials: Array,
    first: Array | None,
    second: Array | None,
    third: Array | None,
    parts: Int,
    vectors: Long,
    size: Long,
) -> None:
    columns = Tile(block, shape, parts, vectors, 0, wide(block.program) * shape.span)
    totals = block.zeros(shape.vector)
    for step in T.serial(cdiv(parts, shape.rows)):
        tile = columns.at(step * shape.rows, columns.first_vector)
        values = tile.load(partials)
        for i in tile.each():
            totals[i % shape.vector] += tile.masked(i, values[i])
    block.sum(totals, stride=shape.span)
    for index, target in enumerate((first, second, third)):
        if target is not None:
            for lane in block.each(shape.vector):
                column = (columns.first_vector + block.thread) * shape.vector + lane - index * size
                if block.thread < shape.span and 0 <= column < size:
                    target[column] = totals[lane]


def _launch(plan: Planner, partials: Slot, targets: Sequence[Slot | None], size: int, width: int) -> None:
    """Each part holds an array of `size` for each target. `width` divides it, whatever the batch is."""
    columns, vector = len(targets) * size, vector_length(plan, partials, [], width)
    vectors, parts = columns // vector, math.prod(partials.shape) // larger(1, columns)
    shape = Shape(256, 512, 4, vector) if size == width else Shape(256, 16, WARP, vector)
    tensors = [partials, *targets, None, None][:4]
    _sum_parts.launch(plan, cdiv(vectors, shape.span), shape, tensors, (parts, vectors, size))


def sum_partials(plan: Planner, partials: Slot, like: Slot) -> Slot:
    total = plan.empty(like.shape, like.dtype)
    _launch(plan, partials, [total], math.prod(like.shape), math.prod(like.shape[-1:]))
    return total


def finish_sums(
    plan: Planner, partials: Slot, vectors: Sequence[Slot | None], widths: Sequence[int]
) -> list[Slot | None]:
    width = partials.shape[1] // len(vectors)
    if set(widths) != {width}:
        raise NotImplementedError("TileLang finishes only the sums of vectors of one width")
    totals = [plan.empty((width,), like.dtype) if like else None for like in vectors]
    _launch(plan, partials, totals, width, width)
    return totals
