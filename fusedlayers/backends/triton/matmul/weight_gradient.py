"""A weight's gradient, for sizes at which calling BLAS would make the host the limit."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, Tiling, cdiv
from fusedlayers.backends.triton.matmul.product import load_block
from fusedlayers.backends.triton.tiles import load_tile, store_tile
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot

_MAX_PARTS = 16


@dataclass(frozen=True)
class _GradientSpec(Spec):
    height: int
    width: int
    block: int
    tma: bool
    block_rows: int = 64
    summing_rows: int = 8


@triton.jit
def _corner(tile: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    across: tl.constexpr = (spec.width + spec.block - 1) // spec.block
    return tile // across * spec.block, tile % across * spec.block


@Kernel
def _product_over_rows_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    rows: tl.int32,
    whole_tiles: tl.int32,
    parts: tl.int32,
    spec: tl.constexpr,
) -> None:
    # Programs past `whole_tiles` each take one of the `parts` of a later tile's sum.
    piece = tl.maximum(tl.program_id(0) - whole_tiles, 0)
    is_whole = tl.program_id(0) < whole_tiles
    top, column = _corner(tl.where(is_whole, tl.program_id(0), whole_tiles + piece // parts), spec)
    steps = tl.cdiv(rows, spec.block_rows)
    first = steps * (piece % parts) // parts
    end = tl.where(is_whole, steps, steps * (piece % parts + 1) // parts)

    total = tl.zeros((spec.block, spec.block), tl.float32)
    for step in range(first, end):
        row = step * spec.block_rows
        a = load_block(left, row, top, rows, spec.height, spec.block_rows, spec.block, spec.tma)
        b = load_block(right, row, column, rows, spec.width, spec.block_rows, spec.block, spec.tma)
        total = tl.dot(a.T, b, total)
    if is_whole:
        store_tile(out, top, column, spec.height, spec.width, spec.width, total)
    elif partials is not None:
        store_tile(partials, piece * spec.block, 0, (piece + 1) * spec.block, spec.block, spec.block, total)


@Kernel
def _sum_parts_kernel(
    partials: tl.tensor, out: tl.tensor, whole_tiles: tl.int32, parts: tl.int32, spec: tl.constexpr
) -> None:
    bands: tl.constexpr = spec.block // spec.summing_rows
    tile, offset = tl.program_id(0) // bands, tl.program_id(0) % bands * spec.summing_rows
    total = tl.zeros((spec.summing_rows, spec.block), tl.float32)
    for part in tl.range(0, parts, loop_unroll_factor=4):
        row = (tile * parts + part) * spec.block + offset
        total += load_tile(
            partials, row, 0, row + spec.summing_rows, spec.block, spec.block, spec.summing_rows, spec.block
        )
    top, column = _corner(whole_tiles + tile, spec)
    store_tile(out, top + offset, column, spec.height, spec.width, spec.width, total)


def product_over_rows(plan: Planner, rows: int, left: Slot, right: Slot, dtype: DType, tma: bool) -> Slot:
    """`left.T @ right` for 16-bit operands."""
    height, width = left.shape[-1], right.shape[-1]
    out = plan.empty((height, width), dtype)
    if not tma:
        spec = _GradientSpec(height, width, 64, False, warps=4, stages=3)
        tiles = cdiv(height, spec.block) * cdiv(width, spec.block)
        _product_over_rows_kernel.launch(plan, tiles, (left, right, out, None), (rows, tiles, 1), spec)
        return out

    # The tiles of a last, partial wave are split along the rows, among all the multiprocessors.
    spec = _GradientSpec(height, width, 128, True, warps=4, stages=6)
    tiles, wave = cdiv(height, spec.block) * cdiv(width, spec.block), plan.chip.multiprocessors
    parts = min(_MAX_PARTS, wave // (tiles % wave or wave))
    split_tiles = tiles % wave if parts > 1 else 0
    whole_tiles = tiles - split_tiles
    partials = plan.empty((split_tiles * parts, spec.block, spec.block), plan.float32)
    tilings = [Tiling((rows, side), (spec.block_rows, spec.block)) for side in (height, width)]
    programs, scalars = whole_tiles + split_tiles * parts, (whole_tiles, parts)
    _product_over_rows_kernel.launch(
        plan, programs, (left, right, out, partials), (rows, *scalars), spec, tilings
    )
    programs = split_tiles * spec.block // spec.summing_rows
    _sum_parts_kernel.launch(
        plan, programs, (partials, out), scalars, _GradientSpec(height, width, 128, False, warps=4)
    )
    return out
