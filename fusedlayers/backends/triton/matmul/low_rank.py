"""A low-rank adapter's products. Each makes one pass over the wide matrix, and drops it on the way."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.low_rank import Side
from fusedlayers.backends.triton.dropout import dropout_keys, dropout_scales
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.sums import sum_partials
from fusedlayers.backends.triton.tiles import dot, dot_precision, live_rows, load_tile, store_tile
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_MOST_BANDS = 32  # of rows, each with partial sums of its own for a factor's gradient


@dataclass(frozen=True)
class _LowRankSpec(Spec):
    width: int
    first: int  # the wide matrix's first column, and its row stride
    stride: int
    rank: int
    rank_first: bool
    in_bfloat16: bool  # otherwise the operands are fp32, since an adapter's values may underflow fp16
    precision: str
    block_rank: int
    block_rows: int = 64
    block_columns: int = 64


@triton.jit
def _operand(tile: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tile.to(tl.bfloat16 if spec.in_bfloat16 else tl.float32)


@triton.jit
def _load_factor(factor: tl.tensor, rank: tl.tensor, column: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """[rank, columns]."""
    if spec.rank_first:
        tile = load_tile(
            factor, rank, column, spec.rank, spec.width, spec.width, spec.block_rank, spec.block_columns
        )
    else:
        tile = load_tile(
            factor, column, rank, spec.width, spec.rank, spec.rank, spec.block_columns, spec.block_rank
        ).T
    return _operand(tile, spec)


@triton.jit
def _load_wide(wide: tl.tensor, place: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """[rows, columns] in fp32. `place` is the tile's first row and column, and the row count."""
    row, column, rows = place
    return load_tile(
        wide + spec.first, row, column, rows, spec.width, spec.stride, spec.block_rows, spec.block_columns
    ).to(tl.float32)


@triton.jit
def _load_narrow(narrow: tl.tensor, place: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    row, rank, rows = place
    return load_tile(narrow, row, rank, rows, spec.rank, spec.rank, spec.block_rows, spec.block_rank)


@Kernel
def _to_low_rank_kernel(
    factor: tl.tensor,
    wide: tl.tensor,
    narrow: tl.tensor,
    seed: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    plane: tl.int32,
    scale: tl.float32,
    spec: tl.constexpr,
) -> None:
    ranks = tl.cdiv(spec.rank, spec.block_rank)
    row, rank = tl.program_id(0) // ranks * spec.block_rows, tl.program_id(0) % ranks * spec.block_rank
    rows = live_rows(rows, live)
    if row >= rows:
        return
    if seed is not None:
        keys = dropout_keys(seed, site, plane)
    total = tl.zeros((spec.block_rows, spec.block_rank), tl.float32)
    for column in range(0, spec.width, spec.block_columns):
        x = _load_wide(wide, (row, column, rows), spec)
        if seed is not None:
            x *= dropout_scales(keys, row, column, x, threshold, 1.0, False)  # exact, unlike `keep_scale`
        total = dot(x, _load_factor(factor, rank, column, spec).T, total, spec)
    store_tile(narrow, row, rank, rows, spec.rank, spec.rank, total * (scale * keep_scale))


@Kernel
def _add_from_low_rank_kernel(
    factor: tl.tensor,
    wide: tl.tensor,
    narrow: tl.tensor,
    seed: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    plane: tl.int32,
    spec: tl.constexpr,
) -> None:
    across = tl.cdiv(spec.width, spec.block_columns)
    row = tl.program_id(0) // across * spec.block_rows
    column = tl.program_id(0) % across * spec.block_columns
    rows = live_rows(rows, live)
    if row >= rows:
        return
    total = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for rank in range(0, spec.rank, spec.block_rank):
        left = _load_narrow(narrow, (row, rank, rows), spec)
        total = dot(left, _load_factor(factor, rank, column, spec), total, spec)
    if seed is not None:
        keys = dropout_keys(seed, site, plane)
        total *= dropout_scales(keys, row, column, total, threshold, keep_scale, False)
    total += _load_wide(wide, (row, column, rows), spec)
    store_tile(wide + spec.first, row, column, rows, spec.width, spec.stride, total)


@Kernel
def _factor_gradient_kernel(
    partials: tl.tensor,
    wide: tl.tensor,
    narrow: tl.tensor,
    seed: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    plane: tl.int32,
    spec: tl.constexpr,
) -> None:
    across, ranks = tl.cdiv(spec.width, spec.block_columns), tl.cdiv(spec.rank, spec.block_rank)
    column = tl.program_id(0) % across * spec.block_columns
    rank = tl.program_id(0) // across % ranks * spec.block_rank
    band, bands = tl.program_id(0) // (across * ranks), tl.num_programs(0) // (across * ranks)
    rows = live_rows(rows, live)
    if seed is not None:
        keys = dropout_keys(seed, site, plane)
    total = tl.zeros((spec.block_columns, spec.block_rank), tl.float32)
    for step in range(band, tl.cdiv(rows, spec.block_rows), bands):
        row = step * spec.block_rows
        x = _load_wide(wide, (row, column, rows), spec)
        if seed is not None:
            x *= dropout_scales(keys, row, column, x, threshold, 1.0, False)
        total = dot(x.T, _operand(_load_narrow(narrow, (row, rank, rows), spec), spec), total, spec)
    mine = partials + band.to(tl.int64) * (spec.rank * spec.width)
    if spec.rank_first:
        store_tile(mine, rank, column, spec.rank, spec.width, spec.width, total.T * keep_scale)
    else:
        store_tile(mine, column, rank, spec.width, spec.rank, spec.rank, total * keep_scale)


def _spec(plan: Planner, side: Side) -> _LowRankSpec:
    (rank, width), matrix = side.factor.shape[:: 1 if side.rank_first else -1], side.wide.matrix
    dtype = plan.host.dtype_names[matrix.dtype]
    # TF32 has fp16's precision and fp32's range.
    is_tf32 = dtype == "float16" and plan.chip.vendor == "cuda"
    return _LowRankSpec(
        width,
        side.wide.first,
        matrix.shape[-1],
        rank,
        side.rank_first,
        dtype == "bfloat16",
        "tf32" if is_tf32 else dot_precision(plan, matrix.dtype),
        min(32, max(16, next_power_of_2(rank))),
        warps=4,
        stages=2,
    )


def _arguments(rows: Rows, side: Side, first: Slot, narrow: Slot) -> tuple[tuple, tuple]:
    tensors = first, side.wide.matrix, narrow, side.dropout.seed, rows.live
    return tensors, (rows.total, *side.dropout.scalars, side.plane)


def to_low_rank(plan: Planner, rows: Rows, side: Side, scale: float) -> Slot:
    spec = _spec(plan, side)
    narrow = plan.empty((rows.total, spec.rank), plan.float32)
    programs = cdiv(rows.total, spec.block_rows) * cdiv(spec.rank, spec.block_rank)
    tensors, scalars = _arguments(rows, side, side.factor, narrow)
    _to_low_rank_kernel.launch(plan, programs, tensors, (*scalars, scale), spec)
    return narrow


def add_from_low_rank(plan: Planner, rows: Rows, side: Side, narrow: Slot) -> None:
    spec = _spec(plan, side)
    programs = cdiv(rows.total, spec.block_rows) * cdiv(spec.width, spec.block_columns)
    _add_from_low_rank_kernel.launch(plan, programs, *_arguments(rows, side, side.factor, narrow), spec)


def factor_gradient(plan: Planner, rows: Rows, side: Side, narrow: Slot) -> Slot:
    spec = _spec(plan, side)
    bands = smaller(cdiv(rows.total, spec.block_rows), _MOST_BANDS)
    partials = plan.empty((bands, *side.factor.shape), plan.float32)
    programs = bands * cdiv(spec.width, spec.block_columns) * cdiv(spec.rank, spec.block_rank)
    _factor_gradient_kernel.launch(plan, programs, *_arguments(rows, side, partials, narrow), spec)
    return sum_partials(plan, partials, side.factor)
