"""Joins and casts separate Q, K and V (or up and gate) weights and their biases in one launch."""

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
    spec: tl.constexpr,
) -> None:
    _copy_part(weight_1, weight, 0, spec.first, spec.breadth, spec)
    _copy_part(weight_2, weight, spec.first, spec.second, spec.breadth, spec)
    _copy_part(weight_3, weight, spec.first + spec.second, spec.third, spec.breadth, spec)
    if bias is not None:
        _copy_part(bias_1, bias, 0, spec.first, 1, spec)
        _copy_part(bias_2, bias, spec.first, spec.second, 1, spec)
        _copy_part(bias_3, bias, spec.first + spec.second, spec.third, 1, spec)


def join_parts(
    plan: Planner, weights: Sequence[Slot], biases: Sequence[Slot | None], axis: int, dtype: DType
) -> tuple[Slot, Slot | None]:
    lengths, breadth = [weight.shape[axis] for weight in weights], weights[0].shape[1 - axis]
    first, second, third = (*lengths, 0, 0)[:3]
    spec, length = _JoinSpec(first, second, third, breadth, axis, warps=4), sum(lengths)
    weight = plan.empty((breadth, length) if axis else (length, breadth), dtype)
    bias = plan.empty((length,), dtype) if any(biases) else None
    tensors = (weight, bias, *(*weights, None, None)[:3], *(*biases, None, None, None)[:3])
    _join_kernel.launch(plan, cdiv(max(lengths) * breadth, spec.block), tensors, (), spec)
    return weight, bias
