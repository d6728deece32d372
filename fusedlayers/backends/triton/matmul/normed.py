"""Plans a product together with the residual and the norm that follow it, where one kernel is faster."""

from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.norm import NormWeights, Residual
from fusedlayers.backends.triton.launch import Kernel, Spec, allows_own_ordering, cdiv
from fusedlayers.backends.triton.matmul.linear import suits_gluon
from fusedlayers.backends.triton.matmul.product import product_tilings
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_TILE = 128
_MOST_TILES_ACROSS = 16
# The saving does not grow with the depth, but the cost of a few idle multiprocessors does.
_DEEPEST = 4096
_CLEARED_WORDS = tl.constexpr(2048)


@dataclass(frozen=True)
class _NormedSpec(Spec):
    columns: int
    depth: int
    transposed: bool
    rms: bool
    unit_offset: bool
    block_rows: int = _TILE
    block_columns: int = _TILE
    block_depth: int = 64
    band_group: int = 1  # a row's tiles go to neighbouring programs


@Kernel
def _clear_moments_kernel(moments: tl.tensor, count: tl.int32, spec: tl.constexpr) -> None:
    index = tl.program_id(0) * _CLEARED_WORDS + tl.arange(0, _CLEARED_WORDS)
    tl.store(moments + index, 0, index < count // 2 * 2)  # an even bound lets the compiler pair the stores


def _moments_and_mark(plan: Planner, rows: Rows, across: int) -> tuple[Slot, int]:
    """Each launch flips the marks that the one before it left, so a plan clears the words only once."""
    key = "moments", rows, across
    if key in plan.carried:
        moments, mark = plan.carried[key]
    else:
        words = cdiv(rows.total, _TILE) * across * _TILE
        moments, mark = plan.empty((words,), plan.dtypes["int64"]), 0
        programs = cdiv(words, _CLEARED_WORDS.value)
        _clear_moments_kernel.launch(plan, programs, (moments,), (words,), Spec(warps=4))
    plan.carried[key] = moments, 1 - mark
    return moments, 1 - mark


def normed_linear(
    plan: Planner,
    rows: Rows,
    x: Slot,
    weight: Slot,
    transposed: bool,
    norm: NormWeights,
    residual: Residual,
    summed: Slot | None,
    stats: Slot | None,
) -> Slot | None:
    columns, depth = weight.shape if transposed else reversed(weight.shape)
    (skip, bias, dropout), across = residual[:3], columns // _TILE
    assert skip is not None
    fits = columns % _TILE == 0 and across <= min(_MOST_TILES_ACROSS, plan.chip.multiprocessors)
    if not (
        fits and depth <= _DEEPEST and allows_own_ordering(plan) and suits_gluon(plan, rows, x, weight, skip)
    ):
        return None
    from fusedlayers.backends.triton.matmul.normed_hopper import hopper_normed_product_kernel

    spec = _NormedSpec(columns, depth, transposed, norm.rms, norm.unit_offset, warps=4, stages=5)
    moments, mark = _moments_and_mark(plan, rows, across)
    out = plan.empty(skip.shape, skip.dtype)
    hopper_normed_product_kernel.launch(
        plan,
        smaller(cdiv(rows.total, _TILE), plan.chip.multiprocessors // across) * across,
        (x, weight, out, skip, summed, bias, norm.weight, norm.bias, stats, moments, dropout.seed, rows.live),
        (rows.total, mark, norm.eps, *dropout.scalars),
        spec,
        product_tilings(rows, spec),
    )
    return out
