"""Thin products on tensor cores, straight from a warp's registers.

Through shared memory, each warp would read the whole of the small operand for a sliver of the large one,
and that traffic would set the pace. Here a warp is eight groups of four threads. A group holds a few rows
of each operand, and each of its threads eight of the 32 values that one product sums.

Tensor cores take bf16, so a wider value is split into parts, which are multiplied in turn. The CPU target
rounds and splits in the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.tilelang.block import WARP, Array, Block, Value, held, where
from fusedlayers.backends.tilelang.tiles import Shape, Tile

RUN, GROUP = 8, 4
SUMMED, GROUPS = RUN * GROUP, WARP // GROUP
EXACT_PARTS = {"bfloat16": 1, "float16": 2, "float32": 3}
_BF16_STEP, _EXPONENT = 1 << 16, 0xFF << 23  # among the bits of an fp32


def part_dtype(on_gpu: bool) -> str:
    return "bfloat16" if on_gpu else "float32"


@dataclass(frozen=True)
class Patch(Tile):
    """A tile of which each thread holds a rectangle, `RUN` columns wide. Its shape is that of one of them."""

    corner: Callable[[Value], tuple[Value, Value]] = divmod  # type: ignore[assignment]  # by thread

    def place(self, chunk: Value) -> tuple[Value, Value]:
        (down, across), span = self.corner(self.block.thread), self.shape.span
        return down * self.shape.rows + chunk // span, across * span + chunk % span


def patch_shape(rows: int, vector: int) -> Shape:
    return Shape(1, rows, RUN // vector, vector)


class Operand(NamedTuple):
    values: Array  # registers [parts, rows * RUN]
    parts: int
    rows: int  # that each group holds


def _nearest_bf16(value: Value) -> Value:
    """For the CPU. A NaN gets no half step, which could carry it over to zero."""
    bits = held(T.reinterpret(held(value), "int32"))
    half_step = where((bits & _EXPONENT) != _EXPONENT, T.int32(_BF16_STEP // 2))
    return T.reinterpret((bits + half_step) & -_BF16_STEP, "float32")


def split(block: Block, source: Array, parts: int, transposed: bool = False) -> Operand:
    """Of registers [rows * RUN], or [RUN * rows] if `transposed`."""
    rows = int(source.buffer.shape[-1]) // RUN
    values = block.registers(parts, rows * RUN, dtype=part_dtype(block.on_gpu))
    for row, k in block.each(rows, RUN):
        index = k * rows + row if transposed else row * RUN + k
        if source.dtype == "bfloat16" and parts == 1:  # nvcc would not cancel the two conversions
            T.buffer_store(values.buffer, source.buffer[index], [0, row * RUN + k])
            continue
        rest = source[index]
        for part in range(parts):
            values[part, row * RUN + k] = rest if block.on_gpu else _nearest_bf16(rest)
            rest = held(rest - values[part, row * RUN + k])
    return Operand(values, parts, rows)


def add_product(left: Operand, right: Operand, total: Array, block: Block, *plane: Value) -> None:
    """Member `q` of a group adds to `total[*plane, i, j, k]` its row `i` times row `k` of group `2q + j`."""
    most = max(left.parts, right.parts)
    terms = [(i, j) for i in range(left.parts) for j in range(right.parts) if i + j < most]
    terms.sort(key=sum, reverse=True)  # the small ones first
    apart = most == EXACT_PARTS["float32"]  # tensor cores truncate as they add, which a long sum shows
    for pair, row in block.each(left.rows // 2, right.rows):
        product = Array(T.alloc_local((4,), "float32"))
        with block.unrolled(4) as entry:
            product[entry] = 0.0 if apart else total[*plane, 2 * pair + entry // 2, entry % 2, row]
        for i, j in terms:
            multiply = _on_tensor_cores if block.on_gpu else _thread_by_thread
            multiply(block, (left.values, i, 2 * pair * RUN), (right.values, j, row * RUN), product)
        with block.unrolled(4) as entry:
            index = *plane, 2 * pair + entry // 2, entry % 2, row
            total[index] = total[index] + product[entry] if apart else product[entry]


def add_squares(
    operand: Operand, counts: Callable[[Value], Value] | None, total: Array, block: Block
) -> None:
    """Member `g // 2` of group `g` adds to `total[i, i % 2, g % 2, 0]` the square of its row `i`.

    Only the values whose index `counts` are summed, if that is given.
    """
    source, parts = operand.values, operand.parts
    for row in range(operand.rows):
        own, pair = (block.registers(parts, rows * RUN, dtype=source.dtype) for rows in (1, 2))
        for part, k in block.each(parts, 2 * RUN):
            pair[part, k] = source.buffer[tuple(source.indices((part, row // 2 * 2 * RUN + k)))]
        for part, k in block.each(parts, RUN):
            value = source.buffer[tuple(source.indices((part, row * RUN + k)))]
            own[part, k] = where(counts(row * RUN + k), value) if counts else value
        add_product(Operand(pair, parts, 2), Operand(own, parts, 1), total, block, row)


_Rows = tuple[Array, int, Value]  # an operand's values, the part, and where in it they start


def _on_tensor_cores(block: Block, left: _Rows, right: _Rows, product: Array) -> None:
    """Which of a thread's values meet in which instruction is free, as long as both sides agree."""
    a, b = T.alloc_local((8,), "bfloat16"), T.alloc_local((4,), "bfloat16")
    with T.unroll(2) as half:
        with T.unroll(4) as register, T.vectorized(2) as k:
            index = left[2] + register % 2 * RUN + 4 * half + register // 2 * 2 + k
            T.buffer_store(a, left[0].buffer[left[1], index], [2 * register + k])
        with T.vectorized(4) as k:
            T.buffer_store(b, right[0].buffer[right[1], right[2] + 4 * half + k], [k])
        kinds = ("float32", "m16n8k16", "row", "col", "bf16", "bf16", "fp32")
        T.evaluate(T.ptx_mma(*kinds, a.data, 0, b.data, 0, product.buffer.data, 0, T.bool(False)))


def _thread_by_thread(block: Block, left: _Rows, right: _Rows, product: Array) -> None:
    own_group, first_of_warp = block.thread // GROUP * GROUP, block.thread // WARP * WARP
    with T.serial(4) as entry, T.serial(GROUP) as member, T.serial(RUN) as k:
        other_group = first_of_warp + (block.thread % GROUP * 2 + entry % 2) * GROUP
        product[entry] += (
            left[0].buffer[own_group + member, left[1], left[2] + entry // 2 * RUN + k]
            * right[0].buffer[other_group + member, right[1], right[2] + k]
        )
