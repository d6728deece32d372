"""LayerNorm without weights, forward and backward, on a row that a block holds whole."""

from collections.abc import Callable

import tilelang.language as T

from fusedlayers.backends.tilelang.block import Array, Value, when
from fusedlayers.backends.tilelang.tiles import Shape, Tile, whole_row, wide
from fusedlayers.runtime.planner import Planner

BACKWARD_ELEMENTS = 8  # in a thread, unless the row is too wide; each takes about ten registers
_BACKWARD_THREADS_PER_MULTIPROCESSOR = 512  # as many as fit with 128 registers each

Element = Callable[[Value], Value]  # from an index among the thread's elements


def forward_shape(width: int, vector: int) -> Shape:
    return whole_row(width, vector, max(8, 4 * vector))  # four loads of each tensor in flight in a thread


def backward_shape(width: int, vector: int) -> Shape:
    return whole_row(width, vector, BACKWARD_ELEMENTS)


def resident_programs(plan: Planner, shape: Shape) -> int:
    """How many backward programs run at once. Each leaves partial sums, so no more are launched."""
    return plan.chip.multiprocessors * (_BACKWARD_THREADS_PER_MULTIPROCESSOR // shape.threads)


def _means(row: Tile, *terms: Element) -> Array:
    means = row.block.zeros(len(terms))
    for chunk in row.block.each(row.shape.chunks):
        for index, term in enumerate(terms):
            means[index] += row.chunk_sum(chunk, term)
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


class BackwardRows:
    """Reads a block's rows a step ahead, so that memory is busy while the block sums.

    `offset` is the number of rows in `x`, `grad_out` and `stats` before the tiles' matrix.
    """

    def __init__(self, first: Tile, x: Array, grad_out: Array, stats: Array, offset: Value = 0) -> None:
        self._sources, self._stats, self._offset = (x, grad_out), stats, offset
        self._next = [first.block.registers(first.size, dtype=source.dtype) for source in self._sources]
        self._next_stats, self._inverse_deviation = first.block.registers(2), first.block.registers(1)
        self._read(first)

    def _read(self, row: Tile) -> None:
        for values, source in zip(self._next, self._sources, strict=True):
            row.reload(values, source, wide(self._offset) * row.vectors)
        for i in row.block.each(2):
            self._next_stats[i] = self._stats[2 * wide(self._offset + row.first_row) + i]

    def advance(self, row: Tile, step: Value | None, prefetch: bool = False) -> tuple[Array, Array]:
        """`row` normalized, and its gradient. Starts to read the row `step` further on, if there is one.

        With `prefetch` it also asks L2 for the one after, for a kernel that has few threads.
        """
        normalized, upstream = row.block.registers(row.size), row.block.registers(row.size)
        for i in row.each():
            normalized[i] = (self._next[0][i] - self._next_stats[0]) * self._next_stats[1]
            upstream[i], self._inverse_deviation[0] = self._next[1][i], self._next_stats[1]
        if step is not None:
            with when(row.first_row + step < row.height):
                self._read(row.at(row.first_row + step))
                for source in self._sources if prefetch else ():
                    row.at(row.first_row + 2 * step).prefetch(source, wide(self._offset) * row.vectors)
        return normalized, upstream

    def through_norm(self, row: Tile, grad: Array, normalized: Array) -> None:
        """Turn `grad` from the gradient of the normalized row into that of the row itself."""
        means = _means(row, grad.__getitem__, lambda i: grad[i] * normalized[i])
        for i in row.each():
            grad[i] = (grad[i] - (means[0] + normalized[i] * means[1])) * self._inverse_deviation[0]
