"""Works on a chunk of rows whose number only the device knows. A program with no rows exits at once."""

import math
from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.protocols.loss import Chunk
from fusedlayers.backends.triton.launch import Kernel, Spec, Tiling, cdiv, next_power_of_2
from fusedlayers.backends.triton.loss.cross_entropy import CHUNK_TILE
from fusedlayers.backends.triton.matmul.product import column_slices, load_block
from fusedlayers.backends.triton.tiles import (
    dot,
    dot_precision,
    load_tile,
    load_vector,
    store_column_sums,
    store_tile,
)
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot

_FLOAT16_TOP = tl.constexpr(65000.0)
_SMALLEST_UNIT = tl.constexpr(2.0**-100)  # its inverse is finite in fp32
_MANTISSA, _EXPONENT = tl.constexpr(0x007FFFFF), tl.constexpr(0x7F800000)  # among the bits of an fp32


@dataclass(frozen=True)
class _MoveSpec(Spec):
    width: int
    block_rows: int
    block_columns: int


@Kernel
def _move_rows_kernel(
    source: tl.tensor,
    target: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,  # given when gathering, which writes `live`
    live: tl.tensor,
    unit: tl.tensor,
    factors: tl.tensor,
    first: tl.int32,
    size: tl.int32,
    spec: tl.constexpr,
) -> None:
    if count is not None:
        rows = tl.minimum(tl.maximum(tl.load(count) - first, 0), size)
        tl.store(live, rows, tl.program_id(0) == 0)
    else:
        rows = tl.load(live)
    top = tl.program_id(0) * spec.block_rows
    if top >= (rows + CHUNK_TILE - 1) // CHUNK_TILE * CHUNK_TILE:
        return
    row = top + tl.arange(0, spec.block_rows)[:, None]
    origin = tl.load(order + first + row, row < rows, other=0).to(tl.int64) * spec.width
    for left in range(0, spec.width, spec.block_columns):
        column = left + tl.arange(0, spec.block_columns)[None, :]
        inside = (row < rows) & (column < spec.width)
        if count is not None:
            values = tl.load(source + origin + column, inside, other=0.0)
            store_tile(target, top, left, size, spec.width, spec.width, values)
        else:
            values = load_tile(
                source, top, left, rows, spec.width, spec.width, spec.block_rows, spec.block_columns
            )
            if unit is not None:
                values = values.to(tl.float32) * tl.load(unit)
            if factors is not None:
                values = values.to(tl.float32) * tl.load(factors + row, row < rows, other=0.0)
            tl.store(target + origin + column, values.to(target.dtype.element_ty), inside)


def _move_rows(
    plan: Planner, source: Slot, target: Slot, chunk: Chunk, count: Slot | None, size: int
) -> None:
    width = source.shape[-1]
    columns = min(256, next_power_of_2(width))
    spec = _MoveSpec(width, min(CHUNK_TILE.value, 2048 // columns), columns, warps=4)
    tensors = (source, target, chunk.order, count, chunk.live, chunk.unit, chunk.factors)
    _move_rows_kernel.launch(plan, cdiv(size, spec.block_rows), tensors, (chunk.first, size), spec)


def gather_chunk(
    plan: Planner, x: Slot, order: Slot, count: Slot, first: int, size: int, dtype: DType
) -> tuple[Chunk, Slot]:
    """Up to `size` rows of `x`, from `order[first]` on."""
    chunk, rows = Chunk(order, first, plan.empty((1,), plan.int32)), plan.empty((size, x.shape[-1]), dtype)
    _move_rows(plan, x, rows, chunk, count, size)
    return chunk, rows


def scatter_chunk(plan: Planner, chunk: Chunk, rows: Slot, target: Slot) -> None:
    _move_rows(plan, rows, target, chunk, None, rows.shape[0])


@dataclass(frozen=True)
class _UnitSpec(Spec):
    block: int = 1024


@Kernel
def _float16_unit_kernel(bounds: tl.tensor, live: tl.tensor, unit: tl.tensor, spec: tl.constexpr) -> None:
    rows = tl.load(live)
    largest = tl.zeros((spec.block,), tl.float32)
    for first in range(0, rows, spec.block):
        row = first + tl.arange(0, spec.block)
        values = tl.load(bounds + row, row < rows, other=0.0)
        # A row of NaN must not spoil the others' gradients.
        largest = tl.maximum(largest, tl.where(values < float("inf"), values, 0.0))
    bits = tl.maximum(tl.max(largest) / _FLOAT16_TOP, _SMALLEST_UNIT).to(tl.int32, bitcast=True)
    # Rounded up to a power of two, which changes no digit of the gradient.
    tl.store(unit, ((bits + _MANTISSA) & _EXPONENT).to(tl.float32, bitcast=True))


def float16_unit(plan: Planner, chunk: Chunk, bounds: Slot) -> Slot:
    unit = plan.empty((), plan.float32)
    _float16_unit_kernel.launch(plan, 1, (bounds, chunk.live, unit), (), _UnitSpec(warps=4))
    return unit


@dataclass(frozen=True)
class _AccumulateSpec(Spec):
    height: int
    width: int
    block_height: int
    block_width: int
    block_rows: int
    slices: int = 1
    tma: bool = False
    precision: str = "ieee"


@Kernel
def _add_product_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    unit: tl.tensor,
    first: tl.int32,
    spec: tl.constexpr,
) -> None:
    rows = tl.load(live)
    if (rows == 0) & (first > 0):
        return
    # Neighbouring programs go along the short side, so the logits come from memory only once.
    down: tl.constexpr = (spec.height + spec.block_height - 1) // spec.block_height
    across: tl.constexpr = (spec.width + spec.block_width - 1) // spec.block_width
    if across <= down:
        band, strip = tl.program_id(0) // across, tl.program_id(0) % across
    else:
        band, strip = tl.program_id(0) % down, tl.program_id(0) // down
    top, corner = band * spec.block_height, strip * spec.block_width

    total = tl.zeros((spec.block_height, spec.block_width), tl.float32)
    for row in range(0, rows, spec.block_rows):
        a = load_block(left, row, top, rows, spec.height, spec.block_rows, spec.block_height, spec.tma)
        b = load_block(right, row, corner, rows, spec.width, spec.block_rows, spec.block_width, spec.tma)
        total = dot(a.T, b, total, spec)
    if unit is not None:
        total *= tl.load(unit)

    narrow: tl.constexpr = spec.block_width // spec.slices
    slices = column_slices(total, spec.slices)
    for part in tl.static_range(spec.slices):
        column = corner + part * narrow
        height = tl.where(column < spec.width, spec.height, 0)  # a slice can lie wholly outside
        written = tl.where(first > 0, height, 0)  # the first chunk finds `out` uninitialised
        earlier = load_tile(out, top, column, written, spec.width, spec.width, spec.block_height, narrow)
        store_tile(out, top, column, height, spec.width, spec.width, earlier + slices[part])


@Kernel
def _add_column_sums_kernel(
    matrix: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    unit: tl.tensor,
    factors: tl.tensor,
    first: tl.int32,
    spec: tl.constexpr,
) -> None:
    rows = tl.load(live)
    column = tl.program_id(0) * spec.block_columns
    total = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for row in range(0, rows, spec.block_rows):
        tile = load_tile(
            matrix, row, column, rows, spec.width, spec.width, spec.block_rows, spec.block_columns
        )
        if factors is None:
            total += tile.to(tl.float32)
        else:
            index = row + tl.arange(0, spec.block_rows)[:, None]
            total += tile.to(tl.float32) * tl.load(factors + index, index < rows, other=0.0)
    sums = tl.sum(total, 0)[None, :]
    if unit is not None:
        sums *= tl.load(unit)
    if first > 0:
        sums += load_vector(out, column, spec.width, spec.block_columns)
    store_column_sums(out, column, spec.width, sums)


def add_product_over_chunk(plan: Planner, chunk: Chunk, left: Slot, right: Slot, out: Slot) -> None:
    """`out += left.T @ right`, in fp32. The first chunk overwrites `out`."""
    height, width = out.shape
    depth, tilings = CHUNK_TILE.value, []
    if left.dtype == plan.float32:
        precision = dot_precision(plan, left.dtype)
        spec = _AccumulateSpec(height, width, 64, 64, 32, precision=precision, warps=4, stages=2)
    elif plan.chip.is_hopper and (height | width) % 8 == 0:
        # Two programs fit on a multiprocessor, so one multiplies while the other adds to `out`.
        spec = _AccumulateSpec(height, width, 128, 128, depth, slices=4, tma=True, warps=4, stages=3)
        tilings = [Tiling((left.shape[0], side), (depth, 128)) for side in (height, width)]
    else:
        spec = _AccumulateSpec(height, width, 128, 128, 32, slices=4, warps=4, stages=3)
    programs = cdiv(height, spec.block_height) * cdiv(width, spec.block_width)
    tensors = (left, right, out, chunk.live, chunk.unit)
    _add_product_kernel.launch(plan, programs, tensors, (chunk.first,), spec, tilings)


def add_column_sums_of_chunk(plan: Planner, chunk: Chunk, matrix: Slot, out: Slot) -> None:
    """`out += matrix.sum(0)`, in fp32. The first chunk overwrites `out`."""
    spec = _MoveSpec(math.prod(out.shape), 128, 64, warps=4)
    programs = cdiv(spec.width, spec.block_columns)
    _add_column_sums_kernel.launch(
        plan, programs, (matrix, out, chunk.live, chunk.unit, chunk.factors), (chunk.first,), spec
    )
