"""Loading, storing and multiplying tiles."""

import triton
import triton.language as tl

from fusedlayers.runtime.planner import Planner

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _pointers_and_bounds(
    base: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    stride: tl.tensor,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> tl.tuple:
    down = tl.arange(0, block_rows)[:, None]
    across = tl.arange(0, block_columns)[None, :]
    inside = row + down < rows
    if columns // block_columns * block_columns != columns:
        inside &= column + across < columns
    # The corner's offset can pass 2**31; offsets within the tile take the type of `stride`.
    corner = base + (tl.zeros((), tl.int64) + row) * stride + column
    return corner + (down * stride + across), inside


@triton.jit
def load_tile(
    base: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    stride: tl.tensor,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> tl.tensor:
    """A tile of a [rows, columns] matrix, zero outside it."""
    pointers, inside = _pointers_and_bounds(
        base, row, column, rows, columns, stride, block_rows, block_columns
    )
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_tile(
    base: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    stride: tl.tensor,
    tile: tl.tensor,
) -> None:
    pointers, inside = _pointers_and_bounds(
        base, row, column, rows, columns, stride, tile.shape[0], tile.shape[1]
    )
    tl.store(pointers, tile.to(base.dtype.element_ty), inside)


@triton.jit
def live_rows(rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    if row_count is not None:
        rows = tl.load(row_count)
    return rows


@triton.jit
def load_vector(base: tl.tensor, start: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """[1, block] values of a bias or a norm's weight, in fp32."""
    index = start + tl.arange(0, block)
    return tl.load(base + index, index < size, other=0.0).to(tl.float32)[None, :]


@triton.jit
def store_column_sums(base: tl.tensor, start: tl.tensor, size: tl.constexpr, tile: tl.tensor) -> None:
    index = start + tl.arange(0, tile.shape[1])
    tl.store(base + index, tl.sum(tile, 0), index < size)


def dot_precision(plan: Planner, dtype: object) -> str:
    """How `dot` treats fp32 operands. Six bf16 products keep all 24 bits on tensor cores."""
    if dtype != plan.float32 or plan.chip.vendor != "cuda":
        return "ieee"
    return "tf32" if plan.allows_tf32 else "bf16x6"


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    # Tensor cores drop the low 13 bits, which would bias every product toward zero.
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < 3e38, rounded, x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """`a @ b`, plus `total` unless it is None; `a` is first rounded to the dtype of `b`."""
    a = a.to(b.dtype)
    if spec.precision == "tf32":
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    if spec.precision == "bf16x6" and total is not None:
        # Tensor cores truncate as they accumulate, and over a long sum that shows in fp32.
        result = tl.fma(tl.dot(a, b, input_precision="bf16x6"), 1.0, total)
    else:
        result = tl.dot(a, b, total, input_precision=spec.precision)
    return result
