"""Moves tiles of a matrix between memory and a block's registers, up to 16 bytes at a time.

Columns, offsets and strides are counted in vectors, which is how the compiler knows their alignment.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.tilelang.block import WARP, Array, Block, Value, held, when, where
from fusedlayers.runtime.planner import Planner, Slot

_MAX_ROW_THREADS = 512  # leaves each 128 registers


def cdiv(count: Value, size: Value) -> Value:
    return (count + size - 1) // size


def wide(index: Value) -> Value:
    return T.cast(index, "int64")


def full_vector(plan: Planner, slot: Slot) -> int:
    return 4 if slot.dtype == plan.float32 else 8


def vector_length(plan: Planner, main: Slot, others: list[Slot | None], *counts: int) -> int:
    """The most elements, up to 16 bytes of `main`, that divide `counts` and keep every access aligned."""
    aligned = all(slot.aligned for slot in (main, *others) if slot)
    return math.gcd(full_vector(plan, main), *counts) if aligned else 1


class Shape(NamedTuple):
    """Of a tile, whose vectors are dealt to the threads in turn."""

    threads: int
    rows: int
    span: int  # vectors in a row
    vector: int

    @property
    def chunks(self) -> int:
        """Vectors that each thread holds."""
        return self.rows * self.span // self.threads

    @property
    def columns(self) -> int:
        return self.span * self.vector


def whole_row(width: int, vector: int, elements_per_thread: int) -> Shape:
    threads = min(_MAX_ROW_THREADS, WARP * cdiv(width, WARP * elements_per_thread))
    return Shape(threads, 1, threads * cdiv(width // vector, threads), vector)


@dataclass(frozen=True)
class Tile:
    """A tile of a matrix that has `height` rows of `vectors` vectors. A thread holds `size` elements of it.

    Where the tile overhangs, loads repeat the matrix's last row or vector. Having no branch, they are all
    issued before the first is needed. Sums must leave those elements out, with `masked` or `chunk_sum`.
    """

    block: Block
    shape: Shape
    height: Value
    vectors: Value
    first_row: Value = 0
    first_vector: Value = 0

    @property
    def size(self) -> int:
        return self.shape.chunks * self.shape.vector

    def at(self, row: Value, vector: Value = 0) -> "Tile":
        return replace(self, first_row=row, first_vector=vector)

    def each(self) -> Iterator[Value]:
        return self.block.each(self.size)

    def place(self, chunk: Value) -> tuple[Value, Value]:
        """The row and the vector, within the tile, of one of this thread's chunks."""
        index = chunk * self.shape.threads + self.block.thread
        return (0, index) if self.shape.rows == 1 else (index // self.shape.span, index % self.shape.span)

    def position(self, chunk: Value) -> tuple[Value, Value]:
        """The same, within the matrix."""
        row, vector = self.place(chunk)
        return self.first_row + row, self.first_vector + vector

    def _nearest(self, chunk: Value) -> tuple[Value, Value]:
        row, vector = self.position(chunk)
        return T.min(row, self.height - 1), T.min(vector, self.vectors - 1)

    def inside(self, chunk: Value) -> Value:
        row, vector = self.position(chunk)
        return (
            vector < self.vectors if self.shape.rows == 1 else T.And(vector < self.vectors, row < self.height)
        )

    def masked(self, i: Value, value: Value) -> Value:
        return where(self.inside(i // self.shape.vector), value)

    def chunk_sum(self, chunk: Value, element: Callable[[Value], Value]) -> Value:
        """The sum of `element(i)` over one chunk, or zero if that overhangs."""
        total = Array(T.alloc_local((1,), "float32"))
        total[0] = 0.0
        with self.block.unrolled(self.shape.vector) as lane:
            total[0] += element(chunk * self.shape.vector + lane)
        return where(self.inside(chunk), total[0])

    def _address(self, row: Value, vector: Value, start: Value, stride: Value | None) -> Value:
        stride = self.vectors if stride is None else stride
        return held(wide(start) + wide(row) * wide(stride) + wide(vector)) * self.shape.vector

    @contextmanager
    def _lanes(self, memory: Array) -> Iterator[Value]:
        """A loop over a vector, 16 bytes at a time. For sm_100, TileLang would assume an alignment of 32."""
        length = self.shape.vector
        if self.block.on_gpu and length == 8 and memory.dtype == "float32":
            with T.unroll(2) as half, T.vectorized(4) as lane:
                yield 4 * half + lane
        else:
            with self.block.vectorized(length) as lane:
                yield lane

    def load(self, memory: Array, start: Value = 0, stride: Value | None = None, planes: int = 0) -> Array:
        """Registers [size] in the dtype of `memory`, or [planes, size] from matrices side by side."""
        values = self.block.registers(*[planes] * bool(planes), self.size, dtype=memory.dtype)
        self.reload(values, memory, start, stride, planes)
        return values

    def reload(
        self, values: Array, memory: Array, start: Value = 0, stride: Value | None = None, planes: int = 0
    ) -> None:
        length = self.shape.vector
        for plane, chunk in self.block.each(planes or 1, self.shape.chunks):
            row, vector = self._nearest(chunk)
            address = self._address(row, vector + plane * self.vectors, start, stride)
            with self._lanes(memory) as lane:
                index = (*[plane] * bool(planes), chunk * length + lane)
                T.buffer_store(values.buffer, memory.buffer[address + lane], values.indices(index))

    def prefetch(self, memory: Array, start: Value) -> None:
        """Start moving the tile to L2, which takes no registers."""
        if self.block.on_gpu:
            for chunk in self.block.each(self.shape.chunks):
                address = self._address(*self._nearest(chunk), start, None)
                T.evaluate(T.call_extern("handle", "prefetch_to_l2", T.address_of(memory.buffer[address])))

    def store(
        self, memory: Array, element: Callable[[Value], Value], start: Value = 0, stride: Value | None = None
    ) -> None:
        """Write `element(i)` for each of the thread's elements that lies in the matrix."""
        length = self.shape.vector
        for chunk in self.block.each(self.shape.chunks):
            values = T.alloc_local((length,), "float32")
            with self.block.unrolled(length) as lane:
                T.buffer_store(values, element(chunk * length + lane), [lane])
            address = self._address(*self.position(chunk), start, stride)
            with when(self.inside(chunk)), self._lanes(memory) as lane:
                memory[address + lane] = values[lane]
