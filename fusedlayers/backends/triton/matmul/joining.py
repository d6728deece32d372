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
    parts: int
    size: int  # elements of one weight
    run: int  # how many of them are adjacent in the joined weight
    bias_size: int
    block: int = 2048


@triton.jit
def _copy_part(
    source: tl.tensor,
    out: tl.tensor,
    part: tl.constexpr,
    size: tl.constexpr,
    run: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    if part < spec.parts:
        index = tl.program_id(0).to(tl.int64) * spec.block + tl.arange(0, spec.block)
        if source is None:
            values = tl.zeros((spec.block,), tl.float32)
        else:
            values = tl.load(source + index, index < size)
        tl.store(out + (index // run * spec.parts + part) * run + index % run, values, index < size)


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
    _copy_part(weight_1, weight, 0, spec.size, spec.run, spec)
    _copy_part(weight_2, weight, 1, spec.size, spec.run, spec)
    _copy_part(weight_3, weight, 2, spec.size, spec.run, spec)
    if bias is not None:
        _copy_part(bias_1, bias, 0, spec.bias_size, spec.bias_size, spec)
        _copy_part(bias_2, bias, 1, spec.bias_size, spec.bias_size, spec)
        _copy_part(bias_3, bias, 2, spec.bias_size, spec.bias_size, spec)


def join_parts(
    plan: Planner, weights: Sequence[Slot], biases: Sequence[Slot | None], axis: int, dtype: DType
) -> tuple[Slot, Slot | None]:
    """The weights joined along `axis`, and the biases end to end, with zeros for any that is missing."""
    shape, parts = list(weights[0].shape), len(weights)
    size = shape[0] * shape[1]
    spec = _JoinSpec(parts, size, shape[1] if axis else size, shape[axis], warps=4)
    shape[axis] *= parts
    weight, bias = plan.empty(shape, dtype), plan.empty((shape[axis],), dtype) if any(biases) else None
    tensors = (weight, bias, *(*weights, None)[:3], *(*biases, None, None, None)[:3])
    _join_kernel.launch(plan, cdiv(size, spec.block), tensors, (), spec)
    return weight, bias
