"""Joins and casts separate Q, K and V (or up and gate) weights and their biases in one launch.

The same launch can cast the block's last weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _JoinSpec(Spec):
    first: int  # each part's length along the axis, or zero
    second: int
    third: int
    breadth: int  # along the other axis
    axis: int
    last_size: int
    block: int = 2048


@triton.jit
def _copy_part(
    source: tl.tensor,
    out: tl.tensor,
    start: tl.constexpr,
    length: tl.constexpr,
    breadth: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    if length > 0:
        index = tl.program_id(0).to(tl.int64) * spec.block + tl.arange(0, spec.block)
        inside = index < length * breadth
        if source is None:
            values = tl.zeros((spec.block,), tl.float32)
        else:
            values = tl.load(source + index, inside)
        if spec.axis == 0:
            target = start * breadth + index
        else:
            target = index // length * (spec.first + spec.second + spec.third) + start + index % length
        tl.store(out + target, values, inside)


@Kernel
def _join_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    weight_1: tl.tensor,
    weight_2: tl.tensor,
    weight_3: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    bias_3: tl.tensor,
    last: tl.tensor,
    last_cast: tl.tensor,
    spec: tl.constexpr,
) -> None:
    _copy_part(weight_1, weight, 0, spec.first, spec.breadth, spec)
    _copy_part(weight_2, weight, spec.first, spec.second, spec.breadth, spec)
    _copy_part(weight_3, weight, spec.first + spec.second, spec.third, spec.breadth, spec)
    if bias is not None:
        _copy_part(bias_1, bias, 0, spec.first, 1, spec)
        _copy_part(bias_2, bias, spec.first, spec.second, 1, spec)
        _copy_part(bias_3, bias, spec.first + spec.second, spec.third, 1, spec)
    if last is not None:
        index = tl.program_id(0).to(tl.int64) * spec.block + tl.arange(0, spec.block)
        tl.store(last_cast + index, tl.load(last + index, index < spec.last_size), index < spec.last_size)


def join_parts(
    plan: Planner,
    weights: Sequence[Slot],
    biases: Sequence[Slot | None],
    axis: int,
    dtype: DType,
    last: Slot | None = None,
) -> tuple[Slot, Slot | None, Slot | None]:
    lengths, breadth = [weight.shape[axis] for weight in weights], weights[0].shape[1 - axis]
    first, second, third = (*lengths, 0, 0)[:3]
    last_size, length = math.prod(last.shape) if last else 0, sum(lengths)
    spec = _JoinSpec(first, second, third, breadth, axis, last_size, warps=4)
    weight = plan.empty((breadth, length) if axis else (length, breadth), dtype)
    bias = plan.empty((length,), dtype) if any(biases) else None
    last_cast = last and plan.empty(last.shape, dtype)
    tensors = (weight, bias, *(*weights, None, None)[:3], *(*biases, None, None, None)[:3], last, last_cast)
    _join_kernel.launch(plan, cdiv(max(max(lengths) * breadth, last_size), spec.block), tensors, (), spec)
    return weight, bias, last_cast
