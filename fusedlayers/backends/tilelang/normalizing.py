"""LayerNorm without weights, forward and backward, on a row that a block holds whole."""

from collections.abc import Callable

import tilelang.language as T

from fusedlayers.backends.tilelang.block import Array, Value, when
from fusedlayers.backends.tilelang.tiles import Shape, Tile, whole_row, wide
from fusedlayers.plan import Planner

_BACKWARD_THREADS_PER_MULTIPROCESSOR = 512  # as many as fit with 128 registers each

Element = Callable[[Value], Value]  # from an index among the thread's elements


def forward_shape(width: int, vector: int) -> Shape:
    return whole_row(width, vector, max(8, 4 * vector))  # four loads of each tensor in flight in a thread


def backward_shape(width: int, vector: int) -> Shape:
    return whole_row(width, vector, 8)  # an element takes about ten registers


def resident_programs(plan: Planner, shape: Shape) -> int:
    """How many backward programs run at once. Each leaves partial sums, so no more are launched."""
    return plan.chip.multiprocessors * (_BACKWARD_THREADS_PER_MULTIPROCESSOR // shape.threads)


def _means(row: Tile, *terms: Element) -> Array:
    means = row.block.zeros(len(terms))
    for i in row.each():
        for index, term in enumerate(terms):
            means[index] += row.masked(i, term(i))
    row.block.sum(means)
    for index in row.block.each(len(terms)):
        means[index] /= T.cast(row.vectors * row.shape.vector, "float32")
    return means


def normalize(row: Tile, values: Array, eps: Value, stats: Array | None, index: Value) -> Element:
    """`stats[index]` receives the row's mean and inverse deviation."""
    mean = _means(row, values.__getitem__)
    spread = _means(row, lambda i: (values[i] - mean[0]) * (values[i] - mean[0]))
    for _ in row.block.each():
        spread[0] = 1.0 / T.sqrt(spread[0] + eps)
        if stats is not None:
            with when(row.block.thread == 0):
                stats[2 * wide(index)], stats[2 * wide(index) + 1] = mean[0], spread[0]
    return lambda i: (values[i] - mean[0]) * spread[0]


def load_stats(row: Tile, stats: Array, index: Value) -> Array:
    kept = row.block.registers(2)
    for i in row.block.each(2):
        kept[i] = stats[2 * wide(index) + i]
    return kept


def renormalize(row: Tile, values: Array, kept: Array) -> Array:
    normalized = row.block.registers(row.size)
    for i in row.each():
        normalized[i] = (values[i] - kept[0]) * kept[1]
    return normalized


def through_norm(row: Tile, grad: Array, normalized: Array, kept: Array) -> None:
    """Turn `grad` from the gradient of the normalized row into that of the row itself."""
    means = _means(row, grad.__getitem__, lambda i: grad[i] * normalized[i])
    for i in row.each():
        grad[i] = (grad[i] - (means[0] + normalized[i] * means[1])) * kept[1]
