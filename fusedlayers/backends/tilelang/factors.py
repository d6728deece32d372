"""Splits a product's small operand once, and stores it in the order in which warps load it."""

from collections.abc import Sequence
from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.tilelang.block import WARP, Array, Block, Value, divided, held, where
from fusedlayers.backends.tilelang.launch import Int, Kernel
from fusedlayers.backends.tilelang.products import GROUP, GROUPS, RUN, SUMMED, Operand, part_dtype, split
from fusedlayers.backends.tilelang.tiles import Shape, Tile, cdiv, wide
from fusedlayers.runtime.planner import Planner, Slot


class Factors(NamedTuple):
    """Their buffer is [planes, bands, steps, products, parts, rows, lanes, RUN], zero beyond the matrix."""

    parts: int
    rows: int  # for each group of a warp; eight times as many make a band
    products: int = 1  # in a step. A thread's values for them are adjacent, so a group loads a whole line.

    @property
    def summed(self) -> int:
        return self.products * SUMMED

    @property
    def threads(self) -> int:
        return self.rows * WARP

    def load(self, block: Block, memory: Array, index: Value) -> Operand:
        """Those of one product, of which every warp gets all."""
        values = block.registers(self.parts, self.rows * RUN, dtype=memory.dtype)
        for part, row in block.each(self.parts, self.rows):
            first = held(wide(index) * (self.parts * self.threads) + block.thread % WARP)
            start = (first + (part * self.rows + row) * WARP) * RUN
            with block.vectorized(RUN) as k:
                T.buffer_store(values.buffer, memory.buffer[start + k], values.indices((part, row * RUN + k)))
        return Operand(values, self.parts, self.rows)

    def share(self, block: Block, memory: Array, indices: Sequence[Value]) -> Array:
        """A copy in shared memory, where `load` finds each product by its place in `indices`."""
        span = self.parts * self.threads
        shape = Shape(block.threads, 1, span, RUN)
        loaded = [Tile(block, shape, index + 1, span, index).load(memory) for index in indices]
        shared = block.shared(len(indices) * span * RUN, dtype=memory.dtype)
        for place, values in enumerate(loaded):
            for chunk in block.each(shape.chunks):
                start = (place * span + chunk * block.threads + block.thread) * RUN
                with block.vectorized(RUN) as k:
                    value = values.buffer[tuple(values.indices(chunk * RUN + k))]
                    T.buffer_store(shared.buffer, value, [start + k])
        return shared


class Axis(NamedTuple):
    size: int
    stride: int


@Kernel
def _arrange_factors(
    block: Block,
    spec: Factors,
    matrix: Array,
    factors: Array,
    rows: Int,
    row_stride: Int,
    summed: Int,
    summed_stride: Int,
    bands: Int,
    products: Int,
) -> None:
    outer, product = divided(block.program, products)
    step, within = divided(product, spec.products)
    plane, band = divided(outer, bands)
    values = block.registers(RUN)
    for k in block.each(RUN):
        row = (band * GROUPS + block.thread % WARP // GROUP) * spec.rows + block.thread // WARP
        index = step * spec.summed + (block.thread % GROUP * spec.products + within) * RUN + k
        start = wide(plane * rows + T.min(row, rows - 1)) * wide(row_stride)
        value = held(matrix[start + wide(T.min(index, summed - 1)) * wide(summed_stride)])
        values[k] = where(T.And(row < rows, index < summed), value)
    parts = split(block, values, spec.parts).values
    shape, first = Shape(spec.threads, spec.parts, spec.threads, RUN), block.program * spec.parts
    Tile(block, shape, first + spec.parts, spec.threads, first).store(
        factors, lambda i: parts[i // RUN, i % RUN]
    )


def arranged(plan: Planner, spec: Factors, matrix: Slot, rows: Axis, summed: Axis, planes: int = 1) -> Slot:
    """`matrix` holds `planes` matrices, one after another along `rows`."""
    bands, dtype = cdiv(rows.size, GROUPS * spec.rows), plan.dtypes[part_dtype(plan.chip.vendor != "cpu")]
    products = cdiv(summed.size, spec.summed) * spec.products
    factors = plan.empty((planes, bands, products, spec.parts, spec.threads, RUN), dtype)
    scalars = (*rows, *summed, bands, products)
    _arrange_factors.launch(plan, planes * bands * products, spec, (matrix, factors), scalars)
    return factors
