"""Products on tensor cores, whose operands are too short for fp32: bf16, or else tf32.

A value that does not fit is split into a high and a low part, and the parts are multiplied in turn.
The CPU target rounds and splits in the same way.
"""

from typing import Any

import tilelang.language as T

from fusedlayers.backends.tilelang.block import Array, Block, Value, held, where
from fusedlayers.backends.tilelang.tiles import Tile

_TF32_STEP, _EXPONENT = 1 << 13, 0xFF << 23  # among the bits of an fp32


def padded_weights(weights: int) -> int:
    """The columns of a tile that holds all of a token's mixing weights."""
    return max(32, 1 << (weights - 1).bit_length())


def _nearest_tf32(value: Value) -> Value:
    """Tensor cores would truncate. A NaN gets no half step, which could carry it over to zero."""
    bits = held(T.reinterpret(held(value), "int32"))
    half_step = where((bits & _EXPONENT) != _EXPONENT, T.int32(_TF32_STEP // 2))
    return T.reinterpret((bits + half_step) & -_TF32_STEP, "float32")


class Operand:
    """A tile in shared memory, as bf16 or as tf32 within float32."""

    def __init__(self, tile: Tile, dtype: str, split: bool) -> None:
        rows, columns = tile.shape.rows, tile.shape.columns
        self.parts = [tile.block.shared(rows, columns, dtype=dtype) for _ in range(1 + split)]

    def fill(self, tile: Tile, values: Array) -> None:
        """From what `tile` loaded, with zeros where it overhangs."""
        block, length, dtype = tile.block, tile.shape.vector, self.parts[0].dtype
        to_tf32 = dtype == values.dtype == "float32"
        for chunk in block.each(tile.shape.chunks):
            row, vector = tile.place(chunk)
            rest, part = T.alloc_local((length,), "float32"), Array(T.alloc_local((length,), dtype))
            with block.unrolled(length) as lane:
                T.buffer_store(rest, tile.masked(chunk * length, values[chunk * length + lane]), [lane])
            for target in self.parts:
                with block.unrolled(length) as lane:
                    part[lane] = _nearest_tf32(rest[lane]) if to_tf32 else rest[lane]
                    T.buffer_store(rest, rest[lane] - part[lane], [lane])
                with block.vectorized(length) as lane:
                    T.buffer_store(target.buffer, part.buffer[lane], [row, vector * length + lane])


def accumulator(block: Block, rows: int, columns: int) -> Any:
    total = (T.alloc_fragment if block.on_gpu else T.alloc_local)((rows, columns), "float32")
    T.evaluate(T.clear(total))
    return total


def entries(block: Block, total: Any) -> Any:
    """A loop over an accumulator's rows and columns."""
    return (T.Parallel if block.on_gpu else T.grid)(*total.shape)


def multiply(block: Block, left: Operand, right: Operand, total: Any, **transposes: bool) -> None:
    """Set `total` to the product, once every thread has filled the operands. They may be refilled after."""
    block.synchronize()
    T.evaluate(T.clear(total))
    for i, j in ((1, 0), (0, 1), (0, 0)):  # the small terms first; that of both low parts is too small
        if i < len(left.parts) and j < len(right.parts):
            operands = left.parts[i].buffer, right.parts[j].buffer
            T.evaluate(T.gemm(*operands, total, policy=T.GemmWarpPolicy.FullRow, **transposes))
    block.synchronize()
