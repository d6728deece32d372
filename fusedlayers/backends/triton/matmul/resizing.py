"""Copies a matrix to another size and dtype, cropped or padded with zeros, and scales it on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import store_tile
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _ResizeSpec(Spec):
    source_width: int
    width: int
    block_rows: int
    block_columns: int


@Kernel
def _resize_kernel(
    source: tl.tensor,
    factor: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    source_rows: tl.int32,
    rows: tl.int32,
    spec: tl.constexpr,
) -> None:
    across: tl.constexpr = (spec.width + spec.block_columns - 1) // spec.block_columns
    top, left = tl.program_id(0) // across * spec.block_rows, tl.program_id(0) % across * spec.block_columns
    row = top.to(tl.int64) + tl.arange(0, spec.block_rows)[:, None]
    column = left + tl.arange(0, spec.block_columns)[None, :]
    inside = (row < source_rows) & (column < spec.source_width)
    values = tl.load(source + row * spec.source_width + column, inside, other=0.0).to(tl.float32)
    if factor is not None:
        scale = tl.load(factor).to(tl.float32)
        if divisor is not None:
            scale /= tl.load(divisor)
        values = tl.where(values == 0, 0.0, values * scale)  # a mean of no rows has a zero gradient
    store_tile(out, top, left, rows, spec.width, spec.width, values)


def resized(
    plan: Planner,
    source: Slot,
    shape: Sequence[int],
    dtype: DType,
    factor: Slot | None = None,
    divisor: Slot | None = None,
) -> Slot:
    """`source * factor / divisor` in `shape`. Leading axes count as rows."""
    if factor is None and (source.shape, source.dtype) == (tuple(shape), dtype):
        return source
    rows, width = math.prod(shape[:-1]), shape[-1]
    columns = min(256, next_power_of_2(width))
    spec = _ResizeSpec(source.shape[-1], width, 2048 // columns, columns, warps=4)
    out = plan.empty(shape, dtype)
    programs = cdiv(rows, spec.block_rows) * cdiv(width, columns)
    _resize_kernel.launch(
        plan, programs, (source, factor, divisor, out), (math.prod(source.shape[:-1]), rows), spec
    )
    return out
