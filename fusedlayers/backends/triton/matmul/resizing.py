"""Copies a matrix to another size and dtype, cropped or padded with zeros, and scales it on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import live_rows, store_tile
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _ResizeSpec(Spec):
    source_width: int
    width: int
    block_rows: int
    block_columns: int
    unit: int  # the first column is given in these, which tells the compiler its alignment


@Kernel
def _resize_kernel(
    source: tl.tensor,
    factor: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    source_rows: tl.int32,
    rows: tl.int32,
    first: tl.int32,
    spec: tl.constexpr,
) -> None:
    across: tl.constexpr = (spec.width + spec.block_columns - 1) // spec.block_columns
    top, left = tl.program_id(0) // across * spec.block_rows, tl.program_id(0) % across * spec.block_columns
    rows = live_rows(rows, live)
    row = top.to(tl.int64) + tl.arange(0, spec.block_rows)[:, None]
    column = first * spec.unit + left + tl.arange(0, spec.block_columns)[None, :]
    inside = (row < tl.minimum(source_rows, rows)) & (column < spec.source_width)
    values = tl.load(source + row * spec.source_width + column, inside, other=0.0).to(tl.float32)
    if factor is not None:
        scale = tl.load(factor).to(tl.float32)
        if divisor is not None:
            scale /= tl.load(divisor)
        values = tl.where(values == 0, 0.0, values * scale)  # a mean of no rows has a zero gradient
    store_tile(out, top, left, rows, spec.width, spec.width, values)


def _copy(
    plan: Planner,
    source: Slot,
    out: Slot,
    *,
    first_column: int = 0,
    live: Slot | None = None,
    scaling: tuple[Slot | None, Slot | None] = (None, None),
) -> Slot:
    """Leading axes count as rows."""
    rows, width = math.prod(out.shape[:-1]), out.shape[-1]
    columns, unit = min(256, next_power_of_2(width)), math.gcd(first_column, 8)
    spec = _ResizeSpec(source.shape[-1], width, 2048 // columns, columns, unit, warps=4)
    programs = cdiv(rows, spec.block_rows) * cdiv(width, columns)
    scalars = (math.prod(source.shape[:-1]), rows, first_column // unit)
    _resize_kernel.launch(plan, programs, (source, *scaling, out, live), scalars, spec)
    return out


def resized(
    plan: Planner,
    source: Slot,
    shape: Sequence[int],
    dtype: DType,
    factor: Slot | None = None,
    divisor: Slot | None = None,
) -> Slot:
    if factor is None and (source.dtype, source.shape) == (dtype, tuple(shape)):
        return source
    return _copy(plan, source, plan.empty(shape, dtype), scaling=(factor, divisor))


def cast_rows(plan: Planner, rows: Rows, x: Slot, dtype: DType) -> Slot:
    return _copy(plan, x, plan.empty(x.shape, dtype), live=rows.live)


def copy_columns(plan: Planner, matrix: Slot, first: int, count: int) -> Slot:
    return _copy(plan, matrix, plan.empty((*matrix.shape[:-1], count), matrix.dtype), first_column=first)
