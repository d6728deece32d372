"""Passes over all labels by one program: the sum or mean of the losses, and the rows that count."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.loss import Mean, Targets
from fusedlayers.backends.triton.launch import Kernel, Spec
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _LabelSpec(Spec):
    block: int = 4096
    counts_ignored: bool = False
    empty_is_zero: bool = False


@triton.jit
def _load_labels(
    labels: tl.tensor, row: tl.tensor, rows: tl.tensor, lowest_ignored: tl.tensor, highest_ignored: tl.tensor
) -> tl.tuple:
    label = tl.load(labels + row, row < rows, other=0).to(tl.int64)
    return label, (row < rows) & ((label < lowest_ignored) | (label > highest_ignored))


@Kernel
def _reduce_losses_kernel(
    losses: tl.tensor,
    labels: tl.tensor,
    weight: tl.tensor,
    n_valid: tl.tensor,
    out: tl.tensor,
    divisor: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    lowest_ignored: tl.int64,
    highest_ignored: tl.int64,
    spec: tl.constexpr,
) -> None:
    totals = tl.zeros((spec.block,), tl.float32)
    weights = totals
    for first in range(0, rows, spec.block):
        row = first + tl.arange(0, spec.block)
        totals += tl.load(losses + row, row < rows, other=0.0)
        if divisor is not None and n_valid is None:
            label, counts = _load_labels(labels, row, rows, lowest_ignored, highest_ignored)
            if weight is not None:
                known = counts & (label >= 0) & (label < classes)
                weights += tl.load(weight + label, known, other=0.0).to(tl.float32)
            elif spec.counts_ignored:
                weights += (row < rows).to(tl.float32)
            else:
                weights += counts.to(tl.float32)

    total = tl.sum(totals)
    if divisor is not None:
        if n_valid is None:
            count = tl.sum(weights)
        else:
            count = tl.load(n_valid).to(tl.float32)
        if spec.empty_is_zero:
            count = tl.where((count == 0) & (rows > 0), 1.0, count)
        tl.store(divisor, count)
        total /= count
    tl.store(out, total.to(out.dtype.element_ty))


@Kernel
def _counted_rows_kernel(
    labels: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    rows: tl.int32,
    lowest_ignored: tl.int64,
    highest_ignored: tl.int64,
    spec: tl.constexpr,
) -> None:
    found = tl.zeros((), tl.int32)
    for first in range(0, rows, spec.block):
        row = first + tl.arange(0, spec.block)
        _label, counts = _load_labels(labels, row, rows, lowest_ignored, highest_ignored)
        tl.store(order + found + tl.cumsum(counts.to(tl.int32), 0) - 1, row, counts)
        found += tl.sum(counts.to(tl.int32))
    tl.store(count, found)


def reduce_losses(
    plan: Planner, losses: Slot, classes: int, targets: Targets, mean: Mean | None, out: Slot
) -> Slot | None:
    """Write the sum of the fp32 `losses` to `out`, or their `mean`, whose divisor is then returned."""
    n_valid, counts_ignored, empty_is_zero = mean or (None, False, False)
    spec = _LabelSpec(counts_ignored=counts_ignored, empty_is_zero=empty_is_zero, block=8192, warps=16)
    divisor = mean and plan.empty((), plan.float32)
    tensors = (losses, targets.labels, targets.class_weight, n_valid, out, divisor)
    _reduce_losses_kernel.launch(plan, 1, tensors, (math.prod(losses.shape), classes, *targets.ignored), spec)
    return divisor


def counted_rows(plan: Planner, targets: Targets) -> tuple[Slot, Slot]:
    """The indices of the rows whose labels are not ignored, in order, and how many they are."""
    rows = math.prod(targets.labels.shape)
    order, count = plan.empty((rows,), plan.int32), plan.empty((1,), plan.int32)
    tensors = (targets.labels, order, count)
    _counted_rows_kernel.launch(plan, 1, tensors, (rows, *targets.ignored), _LabelSpec(warps=8))
    return order, count
