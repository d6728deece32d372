"""A matrix product with bias, activation and dropout, or their backward, in its epilogue."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends.arguments import Activation, Rows, dropout_scalars
from fusedlayers.backends.triton.dropout import ACTIVATION_SITE, dropout_keys, dropout_scales
from fusedlayers.backends.triton.launch import Kernel, Tiling, cdiv
from fusedlayers.backends.triton.matmul.activation import ActivationSpec, activate, activation_fields
from fusedlayers.backends.triton.tiles import (
    dot,
    dot_precision,
    live_rows,
    load_tile,
    load_vector,
    store_column_sums,
    store_tile,
)
from fusedlayers.runtime.planner import Planner, Slot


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
    """Neighbouring tiles share a group of eight row bands, which keeps both operands in L2."""
    across: tl.constexpr = (spec.columns + spec.block_columns - 1) // spec.block_columns
    first_band, within = index // (8 * across) * 8, index % (8 * across)
    bands = tl.minimum(tl.cdiv(rows, spec.block_rows) - first_band, 8)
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
    projected: tl.tensor,  # the activation's input: written forward, read backward
    hidden: tl.tensor,  # the activation's output, recomputed backward
    addend: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    seed: tl.tensor,
    row_count: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.block_columns // spec.slices
    across: tl.constexpr = (spec.columns + spec.block_columns - 1) // spec.block_columns
    rows = live_rows(rows, row_count)
    down = tl.cdiv(rows, spec.block_rows)
    if seed is not None:
        keys = dropout_keys(seed, ACTIVATION_SITE, 0)

    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=spec.tma):
        row, first_column = tile_corner(index, rows, spec)
        slices = column_slices(_accumulate(x, weight, row, first_column, rows, spec), spec.slices)

        for part in tl.static_range(spec.slices):
            tile = slices[part]
            column = first_column + part * width
            if seed is not None:
                factor = dropout_scales(keys, row, column, tile, threshold, keep_scale, spec.ptx)
            if spec.backward:
                saved = load_block(
                    projected, row, column, rows, spec.columns, spec.block_rows, width, spec.tma
                )
                value, slope = activate(saved.to(tl.float32), spec)
                tile *= slope
                if seed is not None:
                    value *= factor
                    tile *= factor
                if hidden is not None:
                    _store(hidden, row, column, rows, value, spec)
                if partials is not None:
                    band = (row // spec.block_rows).to(tl.int64)
                    store_column_sums(partials + band * spec.columns, column, spec.columns, tile)
            else:
                if bias is not None:
                    tile += load_vector(bias, column, spec.columns, width)
                if addend is not None:
                    tile += load_block(
                        addend, row, column, rows, spec.columns, spec.block_rows, width, spec.tma
                    ).to(tl.float32)
                if projected is not None:
                    _store(projected, row, column, rows, tile, spec)
                if spec.activation != "":
                    tile, _slope = activate(tile, spec)
                if seed is not None:
                    tile *= factor
            _store(out, row, column, rows, tile, spec)


NO_ACTIVATION = Activation("", False, 0.0, None)


def product(
    plan: Planner,
    tiles: ProductTiles,
    rows: Rows,
    x: Slot,
    weight: Slot,
    transposed: bool,
    bias: Slot | None = None,
    activation: Activation = NO_ACTIVATION,
    projected: Slot | None = None,
    backward: bool = False,
    hidden: Slot | None = None,
    partials: Slot | None = None,
    addend: Slot | None = None,
) -> Slot:
    """`dropout(activation(x @ weight + bias + addend))`, keeping the activation's input in `projected`.

    With `backward`, `x @ weight` is the gradient of that result, and the gradient of `projected` is
    returned. `partials` [row bands, columns] then receives its column sums.
    """
    columns, depth = weight.shape if transposed else reversed(weight.shape)
    count = rows.actual
    name, _, rate, seed = activation
    spec = _ProductSpec(
        columns,
        depth,
        transposed,
        backward,
        block_rows=tiles.rows,
        block_columns=tiles.columns,
        block_depth=tiles.depth,
        slices=tiles.slices,
        tma=tiles.resident > 0,
        precision=dot_precision(plan, x.dtype),
        warps=tiles.warps,
        stages=tiles.stages,
        **activation_fields(plan, name, x.dtype),
    )
    out = plan.empty(addend.shape, addend.dtype) if addend else plan.empty((count, columns), x.dtype)
    programs = cdiv(count, tiles.rows) * cdiv(columns, tiles.columns)
    tilings: tuple[Tiling, ...] = ()
    if tiles.resident:
        programs = min(programs, tiles.resident * plan.chip.multiprocessors)
        weight_tiling = (
            Tiling((columns, depth), (tiles.columns, tiles.depth))
            if transposed
            else Tiling((depth, columns), (tiles.depth, tiles.columns))
        )
        result = Tiling((count, columns), (tiles.rows, tiles.columns // tiles.slices))
        tilings = (Tiling((count, depth), (tiles.rows, tiles.depth)), weight_tiling, *[result] * 4)
    tensors = (x, weight, out, projected, hidden, addend, bias, partials, seed if rate else None, rows.live)
    (tiles.kernel or _product_kernel).launch(
        plan, programs, tensors, (count, *dropout_scalars(rate)), spec, tilings
    )
    return out
