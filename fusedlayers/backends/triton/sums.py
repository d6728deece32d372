"""Finishes gradients from the fp32 partial sums that backward kernels leave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import larger


@dataclass(frozen=True)
class _SumSpec(Spec):
    stride: int  # of the partial sums' rows
    first_end: int  # where each target's columns end
    second_end: int
    third_end: int
    block_rows: int
    block_columns: int


@triton.jit
def _store(target: tl.tensor, column: tl.tensor, start: tl.tensor, end: tl.tensor, total: tl.tensor) -> None:
    if target is not None:
        mine = (column >= start) & (column < end)
        tl.store(target + (column - start), total.to(target.dtype.element_ty), mine)


@Kernel
def _sum_rows_kernel(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    rows: tl.int32,
    vectors: tl.int64,  # multiplies the spec's stride and ends, for a target that grows with the batch
    spec: tl.constexpr,
) -> None:
    stride = vectors * spec.stride
    column = tl.program_id(0).to(tl.int64) * spec.block_columns + tl.arange(0, spec.block_columns)
    totals = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for top in range(0, rows, spec.block_rows):
        row = (top + tl.arange(0, spec.block_rows)[:, None]).to(tl.int64)
        inside = (row < rows) & (column[None, :] < stride)
        totals += tl.load(partials + row * stride + column[None, :], inside, other=0.0)
    total = tl.sum(totals, 0)
    _store(first, column, 0, vectors * spec.first_end, total)
    _store(second, column, vectors * spec.first_end, vectors * spec.second_end, total)
    _store(third, column, vectors * spec.second_end, vectors * spec.third_end, total)


def finish_sums(
    plan: Planner, partials: Slot, vectors: Sequence[Slot | None], widths: Sequence[int]
) -> list[Slot | None]:
    grads = [like and plan.empty((width,), like.dtype) for like, width in zip(vectors, widths, strict=True)]
    rows, stride = partials.shape
    spec = _SumSpec(stride, widths[0], sum(widths[:2]), sum(widths), 256, 16, warps=4)
    programs = cdiv(sum(widths), spec.block_columns) if any(grads) else 0
    _sum_rows_kernel.launch(plan, programs, (partials, *grads, None, None)[:4], (rows, 1), spec)
    return grads


def sum_partials(plan: Planner, partials: Slot, like: Slot) -> Slot:
    vectors, width = math.prod(like.shape[:-1]), like.shape[-1] if like.shape else 1
    columns = 128 if len(like.shape) > 1 and width > 1 else min(32, next_power_of_2(width))
    tall = len(like.shape) == 1 and columns > 8  # a short vector has a part for every few tokens
    block_rows, warps = (256, 8) if tall else (2048 // columns, 4)
    spec = _SumSpec(width, width, width, width, block_rows, columns, warps=warps)
    out, size = plan.empty(like.shape, like.dtype), vectors * width
    scalars = (math.prod(partials.shape) // larger(1, size), vectors)
    _sum_rows_kernel.launch(plan, cdiv(size, columns), (partials, out, None, None), scalars, spec)
    return out
