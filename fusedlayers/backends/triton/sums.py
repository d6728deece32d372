"""Finishes bias and norm gradients from the fp32 partial sums that backward kernels leave."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.backends.triton.tiles import load_tile, store_column_sums
from fusedlayers.plan import Planner, Slot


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
