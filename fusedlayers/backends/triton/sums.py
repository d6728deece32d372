"""Finishes gradients from the fp32 partial sums that backward kernels leave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.norm import Sums
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import larger


@dataclass(frozen=True)
class _Layout:
    stride: int  # of the partial sums' rows
    first_end: int  # where each target's columns end
    second_end: int
    third_end: int
    block_rows: int
    block_columns: int


@dataclass(frozen=True)
class _SumSpec(Spec):
    layout: _Layout
    other_layout: _Layout | None = None
    first_other: int = 0  # the first program that works on the other matrix


@triton.jit
def _store(target: tl.tensor, column: tl.tensor, start: tl.tensor, end: tl.tensor, total: tl.tensor) -> None:
    if target is not None:
        mine = (column >= start) & (column < end)
        tl.store(target + (column - start), total.to(target.dtype.element_ty), mine)


@triton.jit
def _sum_rows(
    program: tl.tensor,
    partials: tl.tensor,
    targets: tl.tuple,
    rows: tl.tensor,
    vectors: tl.tensor,
    layout: tl.constexpr,
) -> None:
    stride = vectors * layout.stride
    column = program.to(tl.int64) * layout.block_columns + tl.arange(0, layout.block_columns)
    totals = tl.zeros((layout.block_rows, layout.block_columns), tl.float32)
    for top in range(0, rows, layout.block_rows):
        row = (top + tl.arange(0, layout.block_rows)[:, None]).to(tl.int64)
        inside = (row < rows) & (column[None, :] < stride)
        totals += tl.load(partials + row * stride + column[None, :], inside, other=0.0)
    total = tl.sum(totals, 0)
    _store(targets[0], column, 0, vectors * layout.first_end, total)
    _store(targets[1], column, vectors * layout.first_end, vectors * layout.second_end, total)
    _store(targets[2], column, vectors * layout.second_end, vectors * layout.third_end, total)


@Kernel
def _sum_rows_kernel(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    other_partials: tl.tensor,
    fourth: tl.tensor,
    fifth: tl.tensor,
    sixth: tl.tensor,
    rows: tl.int32,
    other_rows: tl.int32,
    vectors: tl.int64,  # multiplies the layout's stride and ends, for a target that grows with the batch
    spec: tl.constexpr,
) -> None:
    if other_partials is not None:
        program = tl.program_id(0) - spec.first_other
        if program >= 0:
            _sum_rows(program, other_partials, (fourth, fifth, sixth), other_rows, vectors, spec.other_layout)
            return
    _sum_rows(tl.program_id(0), partials, (first, second, third), rows, vectors, spec.layout)


_NO_OTHER = (None,) * 4


class _Matrix:
    """The results and the kernel's arguments for one matrix of partial sums."""

    def __init__(self, plan: Planner, sums: Sums) -> None:
        partials, vectors, widths = sums
        pairs = zip(vectors, widths, strict=True)
        self.grads = [like and plan.empty((width,), like.dtype) for like, width in pairs]
        self.tensors = (partials, *self.grads, None, None)[:4]
        self.rows, stride = partials.shape
        self.layout = _Layout(stride, widths[0], sum(widths[:2]), sum(widths), 256, 16)
        self.programs = cdiv(sum(widths), self.layout.block_columns) if any(self.grads) else 0


def finish_sums(
    plan: Planner, partials: Slot, vectors: Sequence[Slot | None], widths: Sequence[int]
) -> list[Slot | None]:
    one = _Matrix(plan, Sums(partials, vectors, widths))
    spec = _SumSpec(one.layout, warps=4)
    _sum_rows_kernel.launch(plan, one.programs, one.tensors + _NO_OTHER, (one.rows, 0, 1), spec)
    return one.grads


def finish_two_sums(plan: Planner, first: Sums, second: Sums) -> list[Slot | None]:
    one, other = _Matrix(plan, first), _Matrix(plan, second)
    spec, tensors = _SumSpec(one.layout, other.layout, one.programs, warps=4), one.tensors + other.tensors
    _sum_rows_kernel.launch(plan, one.programs + other.programs, tensors, (one.rows, other.rows, 1), spec)
    return one.grads + other.grads


def sum_partials(plan: Planner, partials: Slot, like: Slot) -> Slot:
    vectors, width = math.prod(like.shape[:-1]), like.shape[-1] if like.shape else 1
    columns = 128 if len(like.shape) > 1 and width > 1 else min(32, next_power_of_2(width))
    tall = len(like.shape) == 1 and columns > 8  # a short vector has a part for every few tokens
    block_rows, warps = (256, 8) if tall else (2048 // columns, 4)
    spec = _SumSpec(_Layout(width, width, width, width, block_rows, columns), warps=warps)
    out, size = plan.empty(like.shape, like.dtype), vectors * width
    scalars = (math.prod(partials.shape) // larger(1, size), 0, vectors)
    _sum_rows_kernel.launch(plan, cdiv(size, columns), (partials, out, None, None, *_NO_OTHER), scalars, spec)
    return out
