"""Bias, dropout, residual and norm in one pass over the rows; each step is optional."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import NO_DROPOUT, Dropout, Rows
from fusedlayers.backends.protocols.fp8 import Fp8Rows
from fusedlayers.backends.protocols.norm import BranchScales, NormWeights, Residual
from fusedlayers.backends.triton.dropout import dropout_keys, dropout_scales
from fusedlayers.backends.triton.fp8.scales import store_scaled_rows
from fusedlayers.backends.triton.launch import Kernel, cdiv, next_power_of_2
from fusedlayers.backends.triton.norm.maths import (
    NormSpec,
    centre,
    input_gradient,
    load_scale,
    load_stats,
    scale_and_shift,
    store_stats,
)
from fusedlayers.backends.triton.tiles import live_rows, load_tile, load_vector, store_column_sums, store_tile
from fusedlayers.runtime.host import FP8
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_LARGEST_CLAMPED = tl.constexpr(65504.0 - 1000.0)  # as transformers clamps fp16
_NO_NORM = NormWeights(None, None, 0.0, False)


@dataclass(frozen=True)
class _NormSpec(NormSpec):
    clamps: bool = False


@triton.jit
def _load_row_scales(
    row_scales: tl.tensor, row: tl.tensor, rows: tl.tensor, height: tl.constexpr
) -> tl.tensor:
    index = row + tl.arange(0, height)[:, None]
    return tl.load(row_scales + index, index < rows, other=0.0)


@Kernel
def _norm_forward_kernel(
    branch: tl.tensor,
    branch_bias: tl.tensor,
    column_scales: tl.tensor,
    row_scales: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    second_out: tl.tensor,
    second_scales: tl.tensor,
    summed: tl.tensor,
    stats: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.width
    height: tl.constexpr = spec.block_rows
    block: tl.constexpr = spec.block_columns
    row = tl.program_id(0) * height
    rows = live_rows(rows, live)
    if row >= rows:
        return

    x = load_tile(branch, row, 0, rows, width, width, height, block).to(tl.float32)
    if residual is not None:
        skip = load_tile(residual, row, 0, rows, width, width, height, block)
    if branch_bias is not None:
        x += load_vector(branch_bias, 0, width, block)
    if seed is not None:
        x *= dropout_scales(dropout_keys(seed, site, 0), row, 0, x, threshold, keep_scale, False)
    if column_scales is not None:
        x *= load_vector(column_scales, 0, width, block)
    if row_scales is not None:
        x *= _load_row_scales(row_scales, row, rows, height)
    if residual is not None:
        x += skip.to(tl.float32)
    if summed is not None:
        store_tile(summed, row, 0, rows, width, width, x)

    if spec.normalize:
        x, mean, inverse_deviation = centre(x, eps, spec)
        store_stats(stats, row, rows, mean, inverse_deviation)
        x = scale_and_shift(x, inverse_deviation, weight, bias, spec)
    if spec.clamps:
        x = tl.where(x > _LARGEST_CLAMPED, _LARGEST_CLAMPED, x)  # keeps NaN
        x = tl.where(x < -_LARGEST_CLAMPED, -_LARGEST_CLAMPED, x)
    if out is not None:
        store_tile(out, row, 0, rows, width, width, x)
    if second_scales is not None:
        store_scaled_rows(second_out, second_scales, row, rows, width, x)
    elif second_out is not None:
        store_tile(second_out, row, 0, rows, width, width, x.to(out.dtype.element_ty))


@Kernel
def _norm_backward_kernel(
    grad_out: tl.tensor,
    second_grad: tl.tensor,
    summed: tl.tensor,
    stats: tl.tensor,
    weight: tl.tensor,
    grad_skip: tl.tensor,
    column_scales: tl.tensor,
    row_scales: tl.tensor,
    branch: tl.tensor,
    seed: tl.tensor,
    grad_summed: tl.tensor,
    grad_branch: tl.tensor,
    partials: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.width
    height: tl.constexpr = spec.block_rows
    block: tl.constexpr = spec.block_columns
    rows = live_rows(rows, live)
    weight_sum = tl.zeros((height, block), tl.float32)
    bias_sum = tl.zeros((height, block), tl.float32)
    branch_sum = tl.zeros((height, block), tl.float32)
    if weight is not None:
        scale = load_scale(weight, block, spec)
    if column_scales is not None:
        layer_scale = load_vector(column_scales, 0, width, block)
    if seed is not None:
        keys = dropout_keys(seed, site, 0)

    for step in tl.range(tl.program_id(0), tl.cdiv(rows, height), tl.num_programs(0), num_stages=spec.stages):
        row = step * height
        grad = load_tile(grad_out, row, 0, rows, width, width, height, block).to(tl.float32)
        if second_grad is not None:
            grad += load_tile(second_grad, row, 0, rows, width, width, height, block).to(tl.float32)
        if spec.normalize:
            mean, inverse_deviation = load_stats(stats, row, rows, height)
            x = load_tile(summed, row, 0, rows, width, width, height, block).to(tl.float32)
            normalized = (x - mean) * inverse_deviation
            weight_sum += grad * normalized
            bias_sum += grad
            if weight is not None:
                grad *= scale
            grad = input_gradient(grad, normalized, inverse_deviation, spec)
        if grad_skip is not None:
            grad += load_tile(grad_skip, row, 0, rows, width, width, height, block).to(tl.float32)
        if grad_summed is not None:
            store_tile(grad_summed, row, 0, rows, width, width, grad)
        if seed is not None:
            grad *= dropout_scales(keys, row, 0, grad, threshold, keep_scale, False)
        if row_scales is not None:
            grad *= _load_row_scales(row_scales, row, rows, height)
        if branch is not None:
            weight_sum += grad * load_tile(branch, row, 0, rows, width, width, height, block).to(tl.float32)
        if column_scales is not None:
            grad *= layer_scale
        if grad_branch is not None:
            store_tile(grad_branch, row, 0, rows, width, width, grad)
        branch_sum += grad

    if partials is not None:
        mine = partials + tl.program_id(0).to(tl.int64) * (3 * width)
        store_column_sums(mine, 0, width, weight_sum)
        store_column_sums(mine + width, 0, width, bias_sum)
        store_column_sums(mine + 2 * width, 0, width, branch_sum)


_BACKWARD_PROGRAMS_PER_MULTIPROCESSOR = 3


def _norm_fields(norm: NormWeights | None) -> tuple[bool, bool, bool]:
    return norm is not None, (norm or _NO_NORM).rms, (norm or _NO_NORM).unit_offset


def _forward_spec(width: int, norm: NormWeights | None, clamps: bool) -> _NormSpec:
    block = next_power_of_2(width)
    warps = 4 if block < 4096 else min(16, block // 512)
    return _NormSpec(width, max(1, 4096 // block), block, *_norm_fields(norm), clamps, warps=warps)


def _backward_spec(width: int, norm: NormWeights | None) -> _NormSpec:
    block = next_power_of_2(width)
    warps = min(16, max(4, block // 512))
    stages = 3 if block <= 2048 else 1
    return _NormSpec(width, max(1, 2048 // block), block, *_norm_fields(norm), warps=warps, stages=stages)


def _launch_forward(
    plan: Planner,
    rows: Rows,
    x: Slot,
    norm: NormWeights | None,
    residual: Residual | None,
    results: tuple[Slot | None, ...],
) -> None:
    """`results` are the kernel's parameters from `out` to `stats`."""
    weight, bias, eps = (norm or _NO_NORM)[:3]
    skip, branch_bias, dropout, scales, clamps = residual or Residual(None, None, NO_DROPOUT)
    spec = _forward_spec(x.shape[-1], norm, clamps)
    tensors = (x, branch_bias, *scales, skip, weight, bias, dropout.seed, *results, rows.live)
    scalars = (rows.total, eps, *dropout.scalars)
    _norm_forward_kernel.launch(plan, cdiv(rows.total, spec.block_rows), tensors, scalars, spec)


def norm_forward(
    plan: Planner,
    rows: Rows,
    x: Slot,
    out: Slot,
    norm: NormWeights | None,
    residual: Residual | None = None,
    *,
    summed: Slot | None = None,
    stats: Slot | None = None,
    second_out: Slot | None = None,
) -> None:
    _launch_forward(plan, rows, x, norm, residual, (out, second_out, None, summed, stats))


def norm_to_fp8(
    plan: Planner,
    rows: Rows,
    x: Slot,
    norm: NormWeights | None,
    residual: Residual | None = None,
    out: Slot | None = None,
) -> Fp8Rows:
    values = plan.empty((rows.total, x.shape[-1]), plan.dtypes[FP8])
    scales = plan.empty((rows.total,), plan.float32)
    _launch_forward(plan, rows, x, norm, residual, (out, values, scales, None, None))
    return Fp8Rows(values, scales, norm=norm)


def norm_backward(
    plan: Planner,
    rows: Rows,
    grad_out: Slot,
    norm: NormWeights | None,
    dropout: Dropout,
    want_partials: bool,
    *,
    summed: Slot | None = None,
    stats: Slot | None = None,
    second_grad: Slot | None = None,
    grad_skip: Slot | None = None,
    grad_summed: Slot | None = None,
    grad_branch: Slot | None = None,
    scales: BranchScales | None = None,
    branch: Slot | None = None,
) -> Slot | None:
    spec = _backward_spec(grad_out.shape[-1], norm)
    most_programs = _BACKWARD_PROGRAMS_PER_MULTIPROCESSOR * plan.chip.multiprocessors
    programs = smaller(cdiv(rows.total, spec.block_rows), most_programs)
    partials = plan.empty((programs, 3 * spec.width), plan.float32) if want_partials else None
    inputs = (grad_out, second_grad, summed, stats, (norm or _NO_NORM).weight, grad_skip)
    tensors = (
        *inputs,
        *(scales or BranchScales()),
        branch,
        dropout.seed,
        grad_summed,
        grad_branch,
        partials,
        rows.live,
    )
    _norm_backward_kernel.launch(plan, programs, tensors, (rows.total, *dropout.scalars), spec)
    return partials
