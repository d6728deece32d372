"""Bias, dropout, residual and norm in one pass over the rows; each step is optional."""

from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.arguments import Norm, dropout_scalars
from fusedlayers.backends.triton.dropout import RESIDUAL_SITE, dropout_keys, dropout_scales
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import live_rows, load_tile, load_vector, store_column_sums, store_tile
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _NormSpec(Spec):
    width: int
    block_rows: int
    block_columns: int
    normalize: bool
    rms: bool


@Kernel
def _norm_forward_kernel(
    branch: tl.tensor,
    branch_bias: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    summed: tl.tensor,
    stats: tl.tensor,
    row_count: tl.tensor,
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
    rows = live_rows(rows, row_count)
    if row >= rows:
        return

    x = load_tile(branch, row, 0, rows, width, width, height, block).to(tl.float32)
    if residual is not None:
        skip = load_tile(residual, row, 0, rows, width, width, height, block)
    if branch_bias is not None:
        x += load_vector(branch_bias, 0, width, block)
    if seed is not None:
        x *= dropout_scales(
            dropout_keys(seed, RESIDUAL_SITE + site, 0), row, 0, x, threshold, keep_scale, False
        )
    if residual is not None:
        x += skip.to(tl.float32)
    if summed is not None:
        store_tile(summed, row, 0, rows, width, width, x)

    if spec.normalize:
        mean = tl.zeros((height,), tl.float32)
        if not spec.rms:
            mean = tl.sum(x, 1) / width
            x = tl.where(tl.arange(0, block)[None, :] < width, x - mean[:, None], 0.0)
        inverse_deviation = tl.rsqrt(tl.sum(x * x, 1) / width + eps)
        if stats is not None:
            index = row.to(tl.int64) + tl.arange(0, height)
            tl.store(stats + 2 * index, mean, index < rows)
            tl.store(stats + 2 * index + 1, inverse_deviation, index < rows)
        x *= inverse_deviation[:, None]
        if weight is not None:
            x *= load_vector(weight, 0, width, block)
        if bias is not None:
            x += load_vector(bias, 0, width, block)
    store_tile(out, row, 0, rows, width, width, x)


@Kernel
def _norm_backward_kernel(
    grad_out: tl.tensor,
    summed: tl.tensor,
    stats: tl.tensor,
    weight: tl.tensor,
    grad_skip: tl.tensor,
    seed: tl.tensor,
    grad_summed: tl.tensor,
    grad_branch: tl.tensor,
    partials: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.width
    height: tl.constexpr = spec.block_rows
    block: tl.constexpr = spec.block_columns
    weight_sum = tl.zeros((height, block), tl.float32)
    bias_sum = tl.zeros((height, block), tl.float32)
    branch_sum = tl.zeros((height, block), tl.float32)
    if weight is not None:
        scale = load_vector(weight, 0, width, block)
    if seed is not None:
        keys = dropout_keys(seed, RESIDUAL_SITE + site, 0)

    for step in tl.range(tl.program_id(0), tl.cdiv(rows, height), tl.num_programs(0), num_stages=spec.stages):
        row = step * height
        grad = load_tile(grad_out, row, 0, rows, width, width, height, block).to(tl.float32)
        if spec.normalize:
            index = (tl.zeros((), tl.int64) + row) + tl.arange(0, height)[:, None]
            mean = tl.load(stats + 2 * index, index < rows, other=0.0)
            inverse_deviation = tl.load(stats + 2 * index + 1, index < rows, other=0.0)
            x = load_tile(summed, row, 0, rows, width, width, height, block).to(tl.float32)
            normalized = (x - mean) * inverse_deviation
            weight_sum += grad * normalized
            bias_sum += grad
            if weight is not None:
                grad *= scale
            along_normalized = tl.sum(grad * normalized, 1)[:, None] / width
            if not spec.rms:
                grad -= tl.sum(grad, 1)[:, None] / width
            grad = (grad - normalized * along_normalized) * inverse_deviation
        if grad_skip is not None:
            grad += load_tile(grad_skip, row, 0, rows, width, width, height, block).to(tl.float32)
        if grad_summed is not None:
            store_tile(grad_summed, row, 0, rows, width, width, grad)
        if seed is not None:
            grad *= dropout_scales(keys, row, 0, grad, threshold, keep_scale, False)
        if grad_branch is not None:
            store_tile(grad_branch, row, 0, rows, width, width, grad)
        branch_sum += grad

    if partials is not None:
        mine = partials + tl.program_id(0).to(tl.int64) * (3 * width)
        store_column_sums(mine, 0, width, weight_sum)
        store_column_sums(mine + width, 0, width, bias_sum)
        store_column_sums(mine + 2 * width, 0, width, branch_sum)


_BACKWARD_PROGRAMS_PER_MULTIPROCESSOR = 3


def _forward_spec(width: int, normalize: bool, rms: bool) -> _NormSpec:
    block = next_power_of_2(width)
    warps = 4 if block < 4096 else min(16, block // 512)
    return _NormSpec(width, max(1, 4096 // block), block, normalize, rms, warps=warps)


def _backward_spec(width: int, normalize: bool, rms: bool) -> _NormSpec:
    block = next_power_of_2(width)
    warps = min(16, max(4, block // 512))
    return _NormSpec(
        width, max(1, 2048 // block), block, normalize, rms, warps=warps, stages=3 if block <= 2048 else 1
    )


def norm_forward(
    plan: Planner,
    rows: int,
    branch: Slot,
    out: Slot,
    norm: Norm | None,
    branch_bias: Slot | None = None,
    residual: Slot | None = None,
    rate: float = 0.0,
    seed: Slot | None = None,
    summed: Slot | None = None,
    stats: Slot | None = None,
    row_count: Slot | None = None,
    site: int = 0,
) -> None:
    """`summed = residual + dropout(branch + branch_bias)` and `out = norm(summed)`.

    `stats` [rows, 2] receives each row's mean and inverse deviation.
    """
    weight, bias, eps, rms = norm or (None, None, 0.0, False)
    spec = _forward_spec(branch.shape[-1], norm is not None, rms)
    tensors = (
        branch,
        branch_bias,
        residual,
        weight,
        bias,
        seed if rate else None,
        out,
        summed,
        stats,
        row_count,
    )
    _norm_forward_kernel.launch(
        plan, cdiv(rows, spec.block_rows), tensors, (rows, eps, *dropout_scalars(rate), site), spec
    )


def norm_backward(
    plan: Planner,
    rows: int,
    grad_out: Slot,
    norm: Norm | None,
    want_partials: bool,
    summed: Slot | None = None,
    stats: Slot | None = None,
    grad_skip: Slot | None = None,
    rate: float = 0.0,
    seed: Slot | None = None,
    grad_summed: Slot | None = None,
    grad_branch: Slot | None = None,
    site: int = 0,
) -> Slot | None:
    """Fill `grad_summed` (plus `grad_skip`, which bypassed the norm) and `grad_branch`.

    Returns partial sums for the gradients of the norm's weight, its bias and the branch's bias.
    """
    weight, _, _, rms = norm or (None, None, 0.0, False)
    spec = _backward_spec(grad_out.shape[-1], norm is not None, rms)
    programs = min(
        cdiv(rows, spec.block_rows), _BACKWARD_PROGRAMS_PER_MULTIPROCESSOR * plan.chip.multiprocessors
    )
    partials = plan.empty((programs, 3 * spec.width), plan.float32) if want_partials else None
    tensors = (
        grad_out,
        summed,
        stats,
        weight,
        grad_skip,
        seed if rate else None,
        grad_summed,
        grad_branch,
        partials,
    )
    _norm_backward_kernel.launch(plan, programs, tensors, (rows, *dropout_scalars(rate), site), spec)
    return partials
