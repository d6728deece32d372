"""A weight's gradient over few rows, where calling BLAS would cost more host time than the product."""

from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.backends.triton.tiles import load_tile, store_tile
from fusedlayers.host import DType
from fusedlayers.plan import Planner, Slot


@dataclass(frozen=True)
class _GradientSpec(Spec):
    height: int
    width: int
    block: int = 64


@Kernel
def _product_over_rows_kernel(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, rows: tl.int32, spec: tl.constexpr
) -> None:
    across = tl.cdiv(spec.width, spec.block)
    top = tl.program_id(0) // across * spec.block
    column = tl.program_id(0) % across * spec.block
    total = tl.zeros((spec.block, spec.block), tl.float32)
    for row in range(0, rows, spec.block):
        a = load_tile(left, row, top, rows, spec.height, spec.height, spec.block, spec.block)
        b = load_tile(right, row, column, rows, spec.width, spec.width, spec.block, spec.block)
        total = tl.dot(a.T, b, total)
    store_tile(out, top, column, spec.height, spec.width, spec.width, total)


def product_over_rows(plan: Planner, rows: int, left: Slot, right: Slot, dtype: DType) -> Slot:
    """`left.T @ right` for 16-bit operands."""
    spec = _GradientSpec(left.shape[-1], right.shape[-1], warps=4, stages=3)
    out = plan.empty((spec.height, spec.width), dtype)
    programs = cdiv(spec.height, spec.block) * cdiv(spec.width, spec.block)
    _product_over_rows_kernel.launch(plan, programs, (left, right, out), (rows,), spec)
    return out
