"""Cross entropy and its gradient. A program takes a row of logits, or in backward one tile of it.

With label y, class weights w, smoothing s and V classes, a row's target is (1 - s) * w[y] at y, plus
s / V times a weight at every class. Its gradient is the softmax times that target's mass, less the target.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.loss import Chunk, Targets
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import LOG2_E
from fusedlayers.runtime.planner import Planner, Slot

# A product over a chunk's rows reads whole tiles of this many, so a last, partial one is filled with zeros.
CHUNK_TILE = tl.constexpr(64)
LOWEST = tl.constexpr(-3.4028234e38)  # finite, so that a stretch of -inf logits subtracts to no NaN
_ROUNDING = tl.constexpr(2.0**-19)  # more than fp32's error in a probability near one


@dataclass(frozen=True)
class _LossSpec(Spec):
    classes: int
    stride: int
    lanes: int  # a tile is this many groups of eight logits
    pieces: int  # programs for each row
    alignment: int  # in logits, of a row's first group
    smooths: bool
    smooths_per_class: bool
    upstream_per_row: bool


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)  # `tl.exp` spends three more instructions on subnormal results


@triton.jit
def _split_row(start: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Rows such as BERT's 30522 start off the 16-byte grid, where wide loads cannot go.

    So a row is whole groups of eight from an aligned offset, plus the columns left at each edge.
    """
    step: tl.constexpr = spec.alignment
    aligned = (start + (step - 1)) // step * step
    head = tl.minimum(aligned - start, spec.classes).to(tl.int32)
    groups = (spec.classes - head) // 8
    index = tl.arange(0, 2 * step)[None, :]
    edge = tl.where(index < step, index, head + 8 * groups + index - step)
    return aligned, head, groups, edge, tl.where(index < step, index < head, edge < spec.classes)


@triton.jit
def _body_tile(first: tl.tensor, groups: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    group = first + tl.arange(0, spec.lanes)[:, None]
    return group * 8 + tl.arange(0, 8)[None, :], group < groups


@triton.jit
def _class_weights(weight: tl.tensor, column: tl.tensor, inside: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.smooths_per_class:
        values = tl.load(weight + column, inside, other=0.0).to(tl.float32)
    else:
        values = tl.where(inside, tl.full(column.shape, 1.0, tl.float32), 0.0)
    return values


@triton.jit
def _measure(
    logits: tl.tensor, weight: tl.tensor, start: tl.tensor, origin: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """The row's maximum and its sum of exponentials; for smoothing, the sums of w, |w|, w * (x - origin)."""
    aligned, head, groups, edge, on_edge = _split_row(start, spec)
    edges = tl.load(logits + start + edge, on_edge, other=float("-inf")).to(tl.float32)
    # Each lane keeps a maximum of its own, so the loop has no exchange between threads.
    peaks = tl.full((spec.lanes,), LOWEST, tl.float32)
    totals = tl.zeros((spec.lanes,), tl.float32)
    masses, magnitudes, moments = totals, totals, totals
    for first in range(0, groups, spec.lanes):
        offset, inside = _body_tile(first, groups, spec)
        x = tl.load(logits + aligned + offset, inside, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peaks, tl.max(x, 1))
        totals = totals * _exp(peaks - higher) + tl.sum(_exp(x - higher[:, None]), 1)
        peaks = higher
        if spec.smooths:
            weights = _class_weights(weight, head + offset, inside, spec)
            masses += tl.sum(weights, 1)
            magnitudes += tl.sum(tl.abs(weights), 1)
            moments += tl.sum(tl.where(inside, weights * (x - origin), 0.0), 1)

    peak = tl.maximum(tl.max(peaks), tl.max(edges))
    total = tl.sum(totals * tl.exp(peaks - peak)) + tl.sum(tl.exp(edges - peak))
    mass, magnitude, moment = 0.0, 0.0, 0.0
    if spec.smooths:
        edge_weights = _class_weights(weight, edge, on_edge, spec)
        mass = tl.sum(masses) + tl.sum(edge_weights)
        magnitude = tl.sum(magnitudes) + tl.sum(tl.abs(edge_weights))
        moment = tl.sum(moments) + tl.sum(tl.where(on_edge, edge_weights * (edges - origin), 0.0))
    return peak, total, mass, magnitude, moment


@triton.jit
def _write_gradient(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    row: tl.tuple,
    spec: tl.constexpr,
) -> None:
    label, peak, softmax_scale, at_label, spread, factor = row
    x = tl.load(source, inside, other=0.0).to(tl.float32)
    wanted = tl.where(column == label, at_label, 0.0)
    if spec.smooths:
        wanted += spread * _class_weights(weight, column, inside, spec)
    grad = (_exp(x - peak) * softmax_scale - wanted) * factor
    tl.store(target, grad.to(target.dtype.element_ty), inside)


@triton.jit
def _write_zeros(grad: tl.tensor, start: tl.tensor, piece: tl.tensor, spec: tl.constexpr) -> None:
    aligned, _head, groups, edge, on_edge = _split_row(start, spec)
    if piece == 0:
        tl.store(grad + start + edge, 0.0, on_edge)
    for first in range(piece * spec.lanes, groups, spec.pieces * spec.lanes):
        offset, inside = _body_tile(first, groups, spec)
        tl.store(grad + aligned + offset, 0.0, inside)


@Kernel
def _cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    weight: tl.tensor,
    order: tl.tensor,
    live: tl.tensor,
    known_stats: tl.tensor,
    upstream: tl.tensor,
    divisor: tl.tensor,
    losses: tl.tensor,
    stats: tl.tensor,
    bounds: tl.tensor,
    grad: tl.tensor,
    lowest_ignored: tl.int64,
    highest_ignored: tl.int64,
    smoothing: tl.float32,
    first_of_chunk: tl.int32,
    spec: tl.constexpr,
) -> None:
    row, piece = (tl.program_id(0) // spec.pieces).to(tl.int64), tl.program_id(0) % spec.pieces
    if grad is None:  # from the last row, so that backward finds its first ones in L2
        row = tl.num_programs(0) - 1 - row
    start, row_of_logits = row * spec.stride, row
    if order is not None:
        count = tl.load(live)
        if row >= (count + CHUNK_TILE - 1) // CHUNK_TILE * CHUNK_TILE:
            return
        skipped = row >= count
        row = tl.load(order + first_of_chunk + row, row < count, other=0).to(tl.int64)
    wide_label = tl.load(labels + row).to(tl.int64)
    if order is None:
        skipped = (wide_label >= lowest_ignored) & (wide_label <= highest_ignored)
    if skipped:
        if losses is not None and order is None:
            tl.store(losses + row, 0.0)
        if grad is not None:
            _write_zeros(grad, start, piece, spec)
        return

    known = (wide_label >= 0) & (wide_label < spec.classes)
    label = tl.where(known, wide_label, 0).to(tl.int32)
    label_weight = tl.where(known, 1.0, float("nan"))  # spreads to the row's loss and whole gradient
    if weight is not None:
        label_weight *= tl.load(weight + label).to(tl.float32)
    at_label, spread = (1 - smoothing) * label_weight, tl.full((), 1.0 / spec.classes, tl.float32) * smoothing
    if not spec.smooths_per_class:
        spread *= label_weight

    if known_stats is None:
        label_logit = tl.load(logits + start + label).to(tl.float32)
        origin = tl.where(
            label_logit > LOWEST, label_logit, 0.0
        )  # keeps a large common offset out of the sum
        peak, total, mass, magnitude, moment = _measure(logits, weight, start, origin, spec)
        loss, target_mass = at_label * (peak - label_logit + tl.log(total)), at_label
        if spec.smooths:
            loss += spread * (mass * (peak - origin + tl.log(total)) - moment)
            target_mass += spread * mass
        softmax_scale = target_mass / total
        if losses is not None:
            tl.store(losses + row, loss.to(losses.dtype.element_ty))
        if stats is not None:
            tl.store(stats + 2 * row, peak)
            tl.store(stats + 2 * row + 1, softmax_scale)
        if bounds is not None:
            elsewhere = 1 - tl.exp(label_logit - peak) / total  # the probability of all other classes
            bound = tl.abs(target_mass) * (elsewhere + _ROUNDING) + tl.abs(spread) * magnitude
            tl.store(bounds + row_of_logits, bound)
    else:
        peak, softmax_scale = tl.load(known_stats + 2 * row), tl.load(known_stats + 2 * row + 1)

    if grad is not None:
        factor = tl.full((), 1.0, tl.float32)
        if upstream is not None:
            factor = tl.load(upstream + row * spec.upstream_per_row).to(tl.float32)
        if divisor is not None:
            factor /= tl.load(divisor).to(tl.float32)
        facts = (label, peak, softmax_scale, at_label, spread, factor)
        aligned, head, groups, edge, on_edge = _split_row(start, spec)
        if piece == 0:
            _write_gradient(logits + start + edge, grad + start + edge, weight, edge, on_edge, facts, spec)
        for first in range(piece * spec.lanes, groups, spec.pieces * spec.lanes):
            offset, inside = _body_tile(first, groups, spec)
            source, target = logits + aligned + offset, grad + aligned + offset
            _write_gradient(source, target, weight, head + offset, inside, facts, spec)


def score_rows(
    plan: Planner,
    logits: Slot,
    classes: int,
    targets: Targets,
    *,
    chunk: Chunk | None = None,
    losses: Slot | None = None,
    stats: Slot | None = None,
    bounds: Slot | None = None,
    known_stats: Slot | None = None,
    grad: Slot | None = None,
    upstream: Slot | None = None,
    divisor: Slot | None = None,
) -> None:
    """With the `known_stats` of an earlier call, each row is read only once."""
    # The layout sets the order of a row's sum. A chunk has one layout with or without `grad`, so that the
    # linear loss has the same bits whether gradients are on or off.
    if known_stats:
        most_lanes, lanes_per_warp, alignment = 512, 128, 64  # two programs then share no cache line
    elif grad is None and chunk is None:
        most_lanes, lanes_per_warp, alignment = 256, 64, 64
    else:  # large programs keep few rows in flight, so a row comes from L2 the second time
        most_lanes, lanes_per_warp, alignment = 1024, 64, 8
    lanes = min(most_lanes, max(32, next_power_of_2(cdiv(classes, 8))))
    pieces = cdiv(classes, 8 * lanes) if known_stats else 1
    spec = _LossSpec(
        classes,
        logits.shape[-1],
        lanes,
        pieces,
        alignment,
        smooths=targets.smoothing > 0,
        smooths_per_class=targets.smooths_per_class and targets.class_weight is not None,
        upstream_per_row=upstream is not None and upstream.shape != (),
        warps=max(1, lanes // lanes_per_warp),
    )
    order, first, live = chunk[:3] if chunk else (None, 0, None)
    given = (logits, targets.labels, targets.class_weight, order, live, known_stats, upstream, divisor)
    scalars = (*targets.ignored, targets.smoothing, first)
    _cross_entropy_kernel.launch(
        plan, math.prod(logits.shape[:-1]) * pieces, (*given, losses, stats, bounds, grad), scalars, spec
    )
