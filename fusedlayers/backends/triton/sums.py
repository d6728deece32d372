"""Finishes gradients from the fp32 partial sums that backward kernels leave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import load_tile, store_column_sums
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _SumSpec(Spec):
    width: int
    parts: int
    block_rows: int = 256
    block_columns: int = 16


@triton.jit
def _store_if(
    mine: tl.tensor, target: tl.tensor, column: tl.tensor, total: tl.tensor, spec: tl.constexpr
) -> None:
    if target is not None:
        if mine:
            store_column_sums(target, column, spec.width, total)


@Kernel
def _sum_rows_kernel(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    rows: tl.int32,
    spec: tl.constexpr,
) -> None:
    part = tl.program_id(0) % spec.parts
    column = tl.program_id(0) // spec.parts * spec.block_columns
    source = partials + part * spec.width
    total = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for row in range(0, rows, spec.block_rows):
        total += load_tile(
            source,
            row,
            column,
            rows,
            spec.width,
            spec.parts * spec.width,
            spec.block_rows,
            spec.block_columns,
        )
    _store_if(part == 0, first, column, total, spec)
    _store_if(part == 1, second, column, total, spec)
    _store_if(part == 2, third, column, total, spec)


def finish_sums(plan: Planner, partials: Slot, parameters: Sequence[Slot | None]) -> list[Slot | None]:
    """Sum `partials` [rows, parts * width] into a gradient for each of up to three parameters."""
    rows, columns = partials.shape
    spec = _SumSpec(columns // len(parameters), len(parameters), warps=4)
    grads = [None if vector is None else plan.empty((spec.width,), vector.dtype) for vector in parameters]
    programs = spec.parts * cdiv(spec.width, spec.block_columns)
    _sum_rows_kernel.launch(plan, programs, (partials, *grads, None, None)[:4], (rows,), spec)
    return grads


@dataclass(frozen=True)
class _PartialsSpec(Spec):
    width: int
    block_columns: int
    block_rows: int


@Kernel
def _sum_partials_kernel(
    partials: tl.tensor, out: tl.tensor, parts: tl.int32, vectors: tl.int64, spec: tl.constexpr
) -> None:
    size = vectors * spec.width
    column = tl.program_id(0).to(tl.int64) * spec.block_columns + tl.arange(0, spec.block_columns)
    total = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for first in range(0, parts, spec.block_rows):
        part = (first + tl.arange(0, spec.block_rows)[:, None]).to(tl.int64)
        inside = (part < parts) & (column[None, :] < size)
        total += tl.load(partials + part * size + column[None, :], inside, other=0.0)
    tl.store(out + column, tl.sum(total, 0).to(out.dtype.element_ty), column < size)


def sum_partials(plan: Planner, partials: Slot, like: Slot) -> Slot:
    """A gradient for `like`, from fp32 `partials` that hold any number of arrays of its size."""
    size, width = math.prod(like.shape), like.shape[-1] if like.shape else 1
    columns = 128 if len(like.shape) > 1 and width > 1 else min(32, next_power_of_2(width))
    tall = len(like.shape) == 1 and columns > 8  # a short vector has a part for every few tokens
    spec = _PartialsSpec(width, columns, 256 if tall else 2048 // columns, warps=8 if tall else 4)
    out = plan.empty(like.shape, like.dtype)
    scalars = (math.prod(partials.shape) // max(1, size), size // width)
    _sum_partials_kernel.launch(plan, cdiv(size, columns), (partials, out), scalars, spec)
    return out
