"""A weight's gradient, where BLAS would make the host the limit or cannot know the rows in use."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.triton.launch import Kernel, Spec, Tiling, cdiv
from fusedlayers.backends.triton.matmul.product import load_block
from fusedlayers.backends.triton.tiles import dot, dot_precision, live_rows, load_tile, store_tile
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot

_MAX_PARTS = 16


class GradientTiles(NamedTuple):
    side: int
    rows: int  # summed at each step
    stages: int
    resident: int = 0  # programs on each multiprocessor, among which sums are split; 0 never to split one
    tma: bool = False


@dataclass(frozen=True)
class _TiledSpec(Spec):
    height: int
    width: int
    block: int


@dataclass(frozen=True)
class _GradientSpec(_TiledSpec):
    block_rows: int
    tma: bool
    precision: str


@dataclass(frozen=True)
class _PartsSpec(_TiledSpec):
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
    live: tl.tensor,
    rows: tl.int32,
    whole_tiles: tl.int32,
    parts: tl.int32,
    spec: tl.constexpr,
) -> None:
    # Programs past `whole_tiles` each take one of the `parts` of a later tile's sum.
    piece = tl.maximum(tl.program_id(0) - whole_tiles, 0)
    is_whole = tl.program_id(0) < whole_tiles
    top, column = _corner(tl.where(is_whole, tl.program_id(0), whole_tiles + piece // parts), spec)
    rows = live_rows(rows, live)  # whole steps or all rows, so TMA too reads none that is unused
    steps = tl.cdiv(rows, spec.block_rows)
    first = steps * (piece % parts) // parts
    end = tl.where(is_whole, steps, steps * (piece % parts + 1) // parts)

    total = tl.zeros((spec.block, spec.block), tl.float32)
    for step in range(first, end):
        row = step * spec.block_rows
        a = load_block(left, row, top, rows, spec.height, spec.block_rows, spec.block, spec.tma)
        b = load_block(right, row, column, rows, spec.width, spec.block_rows, spec.block, spec.tma)
        total = dot(a.T, b, total, spec)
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


def product_over_rows(
    plan: Planner, tiles: GradientTiles, rows: Rows, left: Slot, right: Slot, dtype: DType
) -> Slot:
    """`left.T @ right`."""
    height, width, block = left.shape[-1], right.shape[-1], tiles.side
    precision = dot_precision(plan, left.dtype)
    spec = _GradientSpec(height, width, block, tiles.rows, tiles.tma, precision, warps=4, stages=tiles.stages)

    # The tiles of a last, partial wave are split along the rows, among all the multiprocessors.
    count = cdiv(height, block) * cdiv(width, block)
    wave = max(1, tiles.resident * plan.chip.multiprocessors)
    parts = min(_MAX_PARTS, wave // (count % wave or wave))
    split_tiles = count % wave if parts > 1 else 0
    whole_tiles = count - split_tiles

    out = plan.empty((height, width), dtype)
    partials = plan.empty((split_tiles * parts, block, block), plan.float32) if split_tiles else None
    tilings = [Tiling((rows.total, side), (tiles.rows, block)) for side in (height, width) if tiles.tma]
    tensors, scalars = (left, right, out, partials, rows.live), (rows.total, whole_tiles, parts)
    _product_over_rows_kernel.launch(plan, whole_tiles + split_tiles * parts, tensors, scalars, spec, tilings)
    summing = _PartsSpec(height, width, block, warps=4)
    programs = split_tiles * block // summing.summing_rows
    _sum_parts_kernel.launch(plan, programs, (partials, out), (whole_tiles, parts), summing)
    return out
