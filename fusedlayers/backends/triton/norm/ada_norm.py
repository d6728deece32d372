"""AdaLN: `gate * (scale * layer_norm(x) + shift)`, in one pass over the rows each way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from fusedlayers.backends.protocols.ada_norm import AdaNorm
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import load_tile, load_vector, store_column_sums, store_tile
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _AdaNormSpec(Spec):
    width: int
    block_rows: int
    block_columns: int
    unit: int  # strides are passed in this many elements, which tells the compiler their alignment
    scale_per_token: bool
    shift_per_token: bool
    gate_per_token: bool


@triton.jit
def _load_rows(
    base: tl.tensor, row: tl.tensor, tokens: tl.tensor, stride: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    tile = load_tile(base, row, 0, tokens, spec.width, stride, spec.block_rows, spec.block_columns)
    return tile.to(tl.float32)


@triton.jit
def _hold(base: tl.tensor, offset: tl.tensor, per_token: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """A sample's modulation: the address of its rows, or else the one row that its tokens share."""
    held = base + offset * spec.unit
    if not per_token:
        held = load_vector(held, 0, spec.width, spec.block_columns)
    return held


@triton.jit
def _modulation(
    held: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,
    per_token: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    if per_token:
        held = _load_rows(held, row, tokens, stride * spec.unit, spec)
    return held


@Kernel
def _ada_norm_forward_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    tokens: tl.int32,
    parts: tl.int32,
    scale_sample: tl.int64,
    scale_token: tl.int64,
    shift_sample: tl.int64,
    shift_token: tl.int64,
    gate_sample: tl.int64,
    gate_token: tl.int64,
    scale_offset: tl.float32,
    eps: tl.float32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.width
    sample = (tl.program_id(0) // parts).to(tl.int64)
    row = tl.program_id(0) % parts * spec.block_rows
    first = sample * tokens

    # Every load is issued before the reductions, which would otherwise leave memory idle.
    values = _load_rows(x + first * width, row, tokens, width, spec)
    scales = _hold(scale, sample * scale_sample, spec.scale_per_token, spec)
    factor = _modulation(scales, scale_token, row, tokens, spec.scale_per_token, spec)
    shifts = _hold(shift, sample * shift_sample, spec.shift_per_token, spec)
    addend = _modulation(shifts, shift_token, row, tokens, spec.shift_per_token, spec)
    if gate is not None:
        gates = _hold(gate, sample * gate_sample, spec.gate_per_token, spec)
        gating = _modulation(gates, gate_token, row, tokens, spec.gate_per_token, spec)

    mean = tl.sum(values, 1) / width
    values = tl.where(tl.arange(0, spec.block_columns)[None, :] < width, values - mean[:, None], 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(values * values, 1) / width + eps)
    if stats is not None:
        token = row + tl.arange(0, spec.block_rows)
        tl.store(stats + 2 * (first + token), mean, token < tokens)
        tl.store(stats + 2 * (first + token) + 1, inverse_deviation, token < tokens)
    values = values * inverse_deviation[:, None] * (factor + scale_offset) + addend
    if gate is not None:
        values *= gating
    store_tile(out + first * width, row, 0, tokens, width, width, values)


@triton.jit
def _store_or_add(
    target: tl.tensor,
    total: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,
    per_token: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    if target is not None:
        if per_token:
            store_tile(target + first * spec.width, row, 0, tokens, spec.width, spec.width, tile)
        else:
            total += tile
    return total


@triton.jit
def _store_total(
    target: tl.tensor, index: tl.tensor, total: tl.tensor, per_token: tl.constexpr, spec: tl.constexpr
) -> None:
    if target is not None:
        if not per_token:
            store_column_sums(target + index * spec.width, 0, spec.width, total)


@Kernel
def _ada_norm_backward_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    gate: tl.tensor,
    grad_out: tl.tensor,
    stats: tl.tensor,
    grad_x: tl.tensor,
    grad_scale: tl.tensor,
    grad_shift: tl.tensor,
    grad_gate: tl.tensor,
    tokens: tl.int32,
    parts: tl.int32,
    scale_sample: tl.int64,
    scale_token: tl.int64,
    shift_sample: tl.int64,
    shift_token: tl.int64,
    gate_sample: tl.int64,
    gate_token: tl.int64,
    scale_offset: tl.float32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.width
    sample, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    first = sample * tokens
    scale_total = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    shift_total, gate_total = scale_total, scale_total

    # What a sample's tokens share is loaded once.
    scales = _hold(scale, sample * scale_sample, spec.scale_per_token, spec)
    shifts = _hold(shift, sample * shift_sample, spec.shift_per_token, spec)
    if gate is not None:
        gates = _hold(gate, sample * gate_sample, spec.gate_per_token, spec)

    for step in tl.range(part, tl.cdiv(tokens, spec.block_rows), parts, num_stages=spec.stages):
        row = step * spec.block_rows
        token = row + tl.arange(0, spec.block_rows)[:, None]
        mean = tl.load(stats + 2 * (first + token), token < tokens, other=0.0)
        inverse_deviation = tl.load(stats + 2 * (first + token) + 1, token < tokens, other=0.0)
        normalized = (_load_rows(x + first * width, row, tokens, width, spec) - mean) * inverse_deviation
        grad = _load_rows(grad_out + first * width, row, tokens, width, spec)
        factor = scale_offset + _modulation(scales, scale_token, row, tokens, spec.scale_per_token, spec)
        if gate is not None:
            gating = _modulation(gates, gate_token, row, tokens, spec.gate_per_token, spec)
            if grad_gate is not None:
                addend = _modulation(shifts, shift_token, row, tokens, spec.shift_per_token, spec)
                ungated = normalized * factor + addend
                gate_total = _store_or_add(
                    grad_gate, gate_total, grad * ungated, first, row, tokens, spec.gate_per_token, spec
                )
            grad *= gating
        shift_total = _store_or_add(
            grad_shift, shift_total, grad, first, row, tokens, spec.shift_per_token, spec
        )
        scale_total = _store_or_add(
            grad_scale, scale_total, grad * normalized, first, row, tokens, spec.scale_per_token, spec
        )
        if grad_x is not None:
            grad *= factor
            along_normalized = tl.sum(grad * normalized, 1)[:, None] / width
            grad -= tl.sum(grad, 1)[:, None] / width + normalized * along_normalized
            store_tile(grad_x + first * width, row, 0, tokens, width, width, grad * inverse_deviation)

    index = part * (tl.num_programs(0) // parts) + sample
    _store_total(grad_scale, index, scale_total, spec.scale_per_token, spec)
    _store_total(grad_shift, index, shift_total, spec.shift_per_token, spec)
    _store_total(grad_gate, index, gate_total, spec.gate_per_token, spec)


def _describe(norm: AdaNorm, width: int, tile: int, stages: int) -> tuple[_AdaNormSpec, list[Any], list[Any]]:
    """The spec for tiles of about `tile` elements, the modulations' tensors, and their scalars."""
    modulations = (norm.scale, norm.shift, norm.gate)
    strides = [stride for part in modulations for stride in (part[2:] if part else (0, 0))]
    unit = 1 if any(stride % 8 for stride in strides) else 8
    block = next_power_of_2(width)
    rows = max(1, tile // block)
    per_token = (bool(part and part.per_token) for part in modulations)
    warps = min(16, max(2, rows * block // 512))
    spec = _AdaNormSpec(width, rows, block, unit, *per_token, warps=warps, stages=stages)
    tensors = [part and part.values for part in modulations]
    return spec, tensors, [*(stride // unit for stride in strides), norm.scale_offset]


def ada_norm_forward(plan: Planner, norm: AdaNorm, x: Slot, out: Slot, stats: Slot | None) -> None:
    """`stats` [rows, 2] receives each row's mean and inverse deviation."""
    spec, tensors, scalars = _describe(norm, x.shape[-1], 1024, 1)
    parts = cdiv(norm.tokens, spec.block_rows)
    _ada_norm_forward_kernel.launch(
        plan, norm.samples * parts, (x, *tensors, out, stats), (norm.tokens, parts, *scalars, norm.eps), spec
    )


def ada_norm_backward(
    plan: Planner, norm: AdaNorm, x: Slot, stats: Slot, grad_out: Slot, wanted: Sequence[bool]
) -> list[Slot | None]:
    """The `wanted` gradients of `x`, scale, shift and gate.

    For a modulation that tokens share, the result is partial sums [parts, samples, width].
    """
    width, modulations = x.shape[-1], (norm.scale, norm.shift, norm.gate)
    shared = any(part and not part.per_token for part in modulations)
    streamed = 2 + sum(bool(part and part.per_token) for part in modulations)
    pipelined = shared and streamed * width <= 8192  # two rounds of loads then fit in 64 KiB
    spec, tensors, scalars = _describe(norm, width, 2048, 3 if pipelined else 1)
    parts = cdiv(norm.tokens, spec.block_rows)
    if shared:  # two programs for each multiprocessor keep the partial sums few
        parts = min(parts, max(1, 2 * plan.chip.multiprocessors // max(1, norm.samples)))

    grads = [plan.empty(x.shape, x.dtype) if wanted[0] else None]
    for part, flag in zip(modulations, wanted[1:], strict=True):
        if not (part and flag):
            grads.append(None)
        elif part.per_token:
            grads.append(plan.empty(part.values.shape, part.values.dtype))
        else:
            grads.append(plan.empty((parts, norm.samples, width), plan.float32))
    _ada_norm_backward_kernel.launch(
        plan,
        norm.samples * parts,
        (x, *tensors, grad_out, stats, *grads),
        (norm.tokens, parts, *scalars),
        spec,
    )
    return grads
