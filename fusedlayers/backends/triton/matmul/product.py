"""A matrix product with bias, activation and dropout, or their backward, in its epilogue."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import NO_DROPOUT, Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.triton.dropout import dropout_keys
from fusedlayers.backends.triton.fp8.scales import bound_factor, load_scales, rescale
from fusedlayers.backends.triton.launch import Kernel, Tiling, cdiv
from fusedlayers.backends.triton.matmul.activation import ActivationSpec, activation_fields
from fusedlayers.backends.triton.matmul.epilogue import (
    Epilogue,
    exponentiate,
    finish_tile,
    store_band_sums,
    zero_unused_bands,
)
from fusedlayers.backends.triton.tiles import (
    dot,
    dot_precision,
    live_rows,
    load_tile,
    load_vector,
    store_tile,
)
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_NO_ACTIVATION = Activation("", False, NO_DROPOUT)


class ProductTiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    slices: int = 1  # the epilogue works on this many column slices in turn, to spare registers
    resident: int = 0  # programs on each multiprocessor, looping over tiles with TMA; 0 for one tile each
    kernel: Kernel | None = None  # another kernel with the same parameters


@dataclass(frozen=True)
class _ProductSpec(ActivationSpec):
    columns: int
    depth: int
    transposed: bool  # the weight is stored [columns, depth]
    backward: bool
    block_rows: int
    block_columns: int
    block_depth: int
    slices: int
    tma: bool
    precision: str
    bound_parts: int = 0  # these three describe the bound of `Scales`
    first_bounded: int = 0
    scales_result: bool = False
    classes: int = 0  # of `Exponentials`
    band_group: int = 8  # see `tile_corner`


@triton.jit
def load_block(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    tma: tl.constexpr,
) -> tl.tensor:
    if tma:
        tile = matrix.load([row, column])
    else:
        tile = load_tile(matrix, row, column, rows, columns, columns, block_rows, block_columns)
    return tile


@triton.jit
def _store(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, tile: tl.tensor, spec: tl.constexpr
) -> None:
    if spec.tma:
        matrix.store([row, column], tile.to(matrix.dtype))
    else:
        store_tile(matrix, row, column, rows, spec.columns, spec.columns, tile)


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def column_slices(tile: tl.tensor, count: tl.constexpr) -> tl.tuple:
    if count == 1:
        slices = (tile,)
    else:
        left, right = _halves(tile)
        slices = column_slices(left, count // 2) + column_slices(right, count // 2)
    return slices


@triton.jit
def tile_corner(index: tl.tensor, rows: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Neighbouring tiles share a group of row bands, which keeps both operands in L2."""
    group: tl.constexpr = spec.band_group
    across: tl.constexpr = (spec.columns + spec.block_columns - 1) // spec.block_columns
    first_band, within = index // (group * across) * group, index % (group * across)
    bands = tl.minimum(tl.cdiv(rows, spec.block_rows) - first_band, group)
    return (first_band + within % bands) * spec.block_rows, within // bands * spec.block_columns


@triton.jit
def _accumulate(
    x: tl.tensor, weight: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for step in range(0, (spec.depth + spec.block_depth - 1) // spec.block_depth):
        k = step * spec.block_depth
        a = load_block(x, row, k, rows, spec.depth, spec.block_rows, spec.block_depth, spec.tma)
        if spec.transposed:
            b = load_block(
                weight, column, k, spec.columns, spec.depth, spec.block_columns, spec.block_depth, spec.tma
            ).T
        else:
            b = load_block(
                weight, k, column, spec.depth, spec.columns, spec.block_depth, spec.block_columns, spec.tma
            )
        total = dot(a, b, total, spec)
    return total


@Kernel
def _product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    side_in: tl.tensor,
    side_out: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    seed: tl.tensor,
    live: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bound: tl.tensor,
    shifts: tl.tensor,
    labels: tl.tensor,
    summaries: tl.tensor,
    total_rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.block_columns // spec.slices
    across: tl.constexpr = (spec.columns + spec.block_columns - 1) // spec.block_columns
    rows = live_rows(total_rows, live)
    down = tl.cdiv(rows, spec.block_rows)
    if live is not None and partials is not None:
        zero_unused_bands(partials, rows, total_rows, tl.arange(0, 512), spec)
    if seed is None:
        dropout = (seed,)
    else:
        dropout = dropout_keys(seed, site, 0) + (threshold, keep_scale)  # noqa: RUF005
    factor = 1.0 if bound is None else bound_factor(bound, tl.arange(0, 512), spec)

    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=spec.tma):
        row, first_column = tile_corner(index, rows, spec)
        total = _accumulate(x, weight, row, first_column, rows, spec)
        if shifts is not None:
            whole = row, first_column, tl.arange(0, spec.block_rows), tl.arange(0, spec.block_columns)
            total = exponentiate(total, (shifts, labels, summaries, bias), whole, total_rows, spec)
        slices = column_slices(total, spec.slices)

        for part in tl.static_range(spec.slices):
            tile = slices[part]
            column = first_column + part * width
            place = row, column, tl.arange(0, spec.block_rows), tl.arange(0, width)
            end = rows
            if spec.columns % spec.block_columns != 0 and not spec.tma:
                end = tl.where(column < spec.columns, rows, 0)  # a slice may lie wholly past the last column
            if column_scales is not None:
                columns = column + place[3]
                scales = load_scales((row_scales, column_scales, bias), row + place[2], columns, rows, spec)
                tile = rescale(tile, scales, factor, columns, spec)
            elif bias is not None and shifts is None:
                tile += load_vector(bias, column, spec.columns, width)
            if side_in is None:
                tile, second = finish_tile(tile, None, place, dropout, spec)
            else:
                side = load_block(side_in, row, column, end, spec.columns, spec.block_rows, width, spec.tma)
                tile, second = finish_tile(tile, side, place, dropout, spec)
            if spec.scales_result and spec.activation != "":
                tile *= factor
            if side_out is not None:
                _store(side_out, row, column, end, second, spec)
            store_band_sums(partials, tile, place, spec)
            _store(out, row, column, end, tile, spec)


def product_tilings(rows: Rows, spec: Any, slices: int = 1) -> tuple[Tiling, ...]:
    """For `x`, the weight, and three matrices of the result's shape."""
    weight = (
        Tiling((spec.columns, spec.depth), (spec.block_columns, spec.block_depth))
        if spec.transposed
        else Tiling((spec.depth, spec.columns), (spec.block_depth, spec.block_columns))
    )
    result = Tiling((rows.total, spec.columns), (spec.block_rows, spec.block_columns // slices))
    return Tiling((rows.total, spec.depth), (spec.block_rows, spec.block_depth)), weight, *[result] * 3


def product(
    plan: Planner,
    tiles: ProductTiles,
    rows: Rows,
    x: Slot,
    weight: Slot,
    transposed: bool,
    epilogue: Epilogue,
) -> tuple[Slot, Slot | None, Slot | None]:
    """`x @ weight` after `epilogue`, then its second result and its partial sums, if it wants them."""
    columns, depth = weight.shape if transposed else reversed(weight.shape)
    name, _, dropout = (epilogue.activation or _NO_ACTIVATION)[:3]
    row_scales, column_scales, bound, dtype = epilogue.scales or (None, None, None, x.dtype)
    shifts, labels, classes, out, summaries = epilogue.exponentials or (None, None, 0, None, None)
    spec = _ProductSpec(
        columns,
        depth,
        transposed,
        backward=epilogue.projected is not None,
        block_rows=tiles.rows,
        block_columns=tiles.columns,
        block_depth=tiles.depth,
        slices=tiles.slices,
        tma=tiles.resident > 0,
        precision=dot_precision(plan, x.dtype),
        bound_parts=bound.parts.shape[0] if bound else 0,
        first_bounded=bound.first_column if bound else 0,
        scales_result=bool(bound and row_scales),
        classes=classes,
        warps=tiles.warps,
        stages=tiles.stages,
        **activation_fields(plan, name, x.dtype),
    )
    shape, bands, addend = (rows.total, columns), cdiv(rows.total, tiles.rows), epilogue.addend
    out = out or (plan.empty(addend.shape, addend.dtype) if addend else plan.empty(shape, dtype))
    side_out = plan.empty(shape, x.dtype) if epilogue.want_side else None
    partials = plan.empty((bands, columns), plan.float32) if epilogue.want_partials else None
    programs = bands * cdiv(columns, tiles.columns)
    tilings: tuple[Tiling, ...] = ()
    if tiles.resident:
        programs = smaller(programs, tiles.resident * plan.chip.multiprocessors)
        tilings = product_tilings(rows, spec, tiles.slices)
    tensors = (x, weight, out, epilogue.side_in, side_out, epilogue.bias, partials, dropout.seed, rows.live)
    kernel = tiles.kernel or _product_kernel
    vectors = row_scales, column_scales, bound and bound.parts, shifts, labels, summaries
    kernel.launch(plan, programs, (*tensors, *vectors), (rows.total, *dropout.scalars), spec, tilings)
    return out, side_out, partials
