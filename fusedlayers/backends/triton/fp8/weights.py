"""Rounds all of a block's weights to E4M3 in one launch, with a scale for each output channel.

It also bounds the first product. A norm's result is `z * gain + shift` with `|z| <= sqrt(width)`, so by
Cauchy-Schwarz the channel with weights `w` gives at most `sqrt(width) * |w * gain| + |w| . |shift| + |bias|`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.fp8 import WIDTH_STEP, Bound, Fp8Weight, StoredWeights
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.backends.triton.fp8.scales import scale_for
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import load_tile, load_vector, store_tile
from fusedlayers.runtime.host import FP8
from fusedlayers.runtime.planner import Planner, Slot

_TILE, _WARPS = 8192, 4  # the values that a program holds at once, and its warps


@dataclass(frozen=True)
class _Part:
    """One stored weight. Each of its programs takes `block_channels` of its channels."""

    first_program: int
    end_program: int
    first_channel: int  # among those of the joined weight
    channels: int
    depth: int
    block_channels: int
    block_depth: int
    out_first: bool


@dataclass(frozen=True)
class _WeightsSpec(Spec):
    part_1: _Part  # the first weight has up to three
    part_2: _Part | None
    part_3: _Part | None
    part_4: _Part  # the last weight
    first_bounded: int
    unit_offset: bool


@triton.jit
def _load_channels(weight: tl.tensor, channel: tl.tensor, k: tl.tensor, part: tl.constexpr) -> tl.tensor:
    """[block_channels, block_depth], in fp32."""
    height: tl.constexpr = part.block_channels
    step: tl.constexpr = part.block_depth
    if part.out_first:
        tile = load_tile(weight, channel, k, part.channels, part.depth, part.depth, height, step)
    else:
        tile = load_tile(weight, k, channel, part.depth, part.channels, part.channels, step, height).T
    return tile.to(tl.float32)


@triton.jit
def _round_channels(
    weight: tl.tensor,
    bias: tl.tensor,
    joined: tl.tuple,
    bounding: tl.tuple,
    part: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    values, scales, joined_bias = joined
    bound, gain, shift = bounding
    depth: tl.constexpr = part.depth
    height: tl.constexpr = part.block_channels
    step: tl.constexpr = part.block_depth
    channel = (tl.program_id(0) - part.first_program) * height
    own = channel + tl.arange(0, height)
    place = part.first_channel + own
    addend = tl.zeros((height,), tl.float32)
    if bias is not None:
        addend = tl.load(bias + own).to(tl.float32)

    peak = tl.zeros((height,), tl.float32)
    squares = tl.zeros((height,), tl.float32)
    shifted = tl.abs(addend)
    for k in range(0, depth, step):
        tile = _load_channels(weight, channel, k, part)
        peak = tl.maximum(peak, tl.max(tl.abs(tile), 1))
        if bound is not None:
            if shift is not None:
                shifted += tl.sum(tl.abs(tile * load_vector(shift, k, depth, step)), 1)
            if gain is not None:
                tile *= load_vector(gain, k, depth, step) + (1.0 if spec.unit_offset else 0.0)
            squares += tl.sum(tile * tile, 1)

    scale = scale_for(peak)
    for k in range(0, depth, step):
        tile = _load_channels(weight, channel, k, part) * (1.0 / scale)[:, None]
        store_tile(values + part.first_channel * depth, channel, k, part.channels, depth, depth, tile)
    tl.store(scales + place, scale)
    if joined_bias is not None:
        tl.store(joined_bias + place, addend)
    if bound is not None:
        limits = tl.where(place >= spec.first_bounded, tl.sqrt(squares * depth) + shifted, 0.0)
        tl.store(bound + tl.program_id(0), tl.max(limits, 0))


@triton.jit
def _round_part(
    weight: tl.tensor,
    bias: tl.tensor,
    joined: tl.tuple,
    bounding: tl.tuple,
    part: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    if weight is not None:
        if (tl.program_id(0) >= part.first_program) & (tl.program_id(0) < part.end_program):
            _round_channels(weight, bias, joined, bounding, part, spec)


@Kernel
def _weights_to_fp8_kernel(
    first_values: tl.tensor,
    first_scales: tl.tensor,
    first_bias: tl.tensor,
    last_values: tl.tensor,
    last_scales: tl.tensor,
    last_bias: tl.tensor,
    bound: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    weight_1: tl.tensor,
    weight_2: tl.tensor,
    weight_3: tl.tensor,
    weight_4: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    bias_3: tl.tensor,
    bias_4: tl.tensor,
    spec: tl.constexpr,
) -> None:
    first, last = (first_values, first_scales, first_bias), (last_values, last_scales, last_bias)
    _round_part(weight_1, bias_1, first, (bound, gain, shift), spec.part_1, spec)
    _round_part(weight_2, bias_2, first, (bound, gain, shift), spec.part_2, spec)
    _round_part(weight_3, bias_3, first, (bound, gain, shift), spec.part_3, spec)
    _round_part(weight_4, bias_4, last, (None, None, None), spec.part_4, spec)


def _parts(stored: StoredWeights, program: int) -> list[_Part]:
    parts, channel = [], 0
    for weight in stored.weights:
        channels, depth = weight.shape if stored.out_first else reversed(weight.shape)
        step = min(next_power_of_2(depth), _TILE if stored.out_first else _TILE // WIDTH_STEP)
        height = min(_TILE // step, WIDTH_STEP)  # so it divides `channels`
        end = program + cdiv(channels, height)
        parts.append(_Part(program, end, channel, channels, depth, height, step, stored.out_first))
        program, channel = end, channel + channels
    return parts


def _allocate(plan: Planner, stored: StoredWeights, last_part: _Part) -> Fp8Weight:
    channels = last_part.first_channel + last_part.channels
    return Fp8Weight(
        plan.empty((channels, last_part.depth), plan.dtypes[FP8]),
        plan.empty((channels,), plan.float32),
        plan.empty((channels,), plan.float32) if any(stored.biases) else None,
    )


def weights_to_fp8(
    plan: Planner, first: StoredWeights, last: StoredWeights, norm: NormWeights | None, first_bounded: int
) -> tuple[Fp8Weight, Fp8Weight]:
    first_parts = _parts(first, 0)
    (last_part,) = _parts(last, first_parts[-1].end_program)
    first_weight, last_weight = _allocate(plan, first, first_parts[-1]), _allocate(plan, last, last_part)
    bounding: tuple[Slot | None, ...] = (None, None, None)
    if norm:
        bound = Bound(plan.empty((last_part.first_program,), plan.float32), first_bounded)
        first_weight, bounding = first_weight._replace(bound=bound), (bound.parts, norm.weight, norm.bias)
    absent = [None] * (3 - len(first_parts))
    second, third = (*first_parts, *absent)[1:]
    unit_offset = bool(norm and norm.unit_offset)
    spec = _WeightsSpec(first_parts[0], second, third, last_part, first_bounded, unit_offset, warps=_WARPS)
    stored = (*first.weights, *absent, *last.weights, *first.biases, *absent, *last.biases)
    tensors = (*first_weight[:3], *last_weight[:3], *bounding, *stored)
    _weights_to_fp8_kernel.launch(plan, last_part.end_program, tensors, (), spec)
    return first_weight, last_weight
