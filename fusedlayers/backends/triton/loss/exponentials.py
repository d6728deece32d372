"""A chunk's loss and gradient with no pass over its logits: the product writes their exponentials instead.

With label y, a row holds E = exp(z - shift), and its sum is S. The gradient of the logits is E / S, less 1 at
y. So E[y] becomes minus the sum of the others, and 1 / S is left as a factor for the two later products.

The shift is the label's logit, which is known before the product. If another logit lies far above it, the
shift becomes that logit, and the product runs again. E needs the range of bf16 or fp32.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.loss import Chunk, ChunkGradient, Head, Targets
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.backends.triton.loss.cross_entropy import CHUNK_TILE, LOWEST
from fusedlayers.backends.triton.matmul.epilogue import Epilogue, Exponentials
from fusedlayers.backends.triton.matmul.linear import product_tiles
from fusedlayers.backends.triton.matmul.product import product
from fusedlayers.backends.triton.tiles import load_tile, store_tile
from fusedlayers.runtime.planner import Planner, Slot

_WIDEST_GAP = tl.constexpr(44.0)  # between a logit and the shift: e**44 is 2**63, half of fp32's exponents


@dataclass(frozen=True)
class _RowSpec(Spec):
    width: int
    classes: int
    stride: int  # of the exponentials: the classes and their padding
    transposed: bool  # the weight is stored [stride, width]
    tiles: int  # of the product, across a row
    upstream_per_row: bool
    block_rows: int = 16
    block: int = 256


@triton.jit
def _whole_tiles(count: tl.tensor) -> tl.tensor:
    return tl.cdiv(count, CHUNK_TILE) * CHUNK_TILE


@Kernel
def _label_logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    all_labels: tl.tensor,
    order: tl.tensor,
    live: tl.tensor,
    labels: tl.tensor,
    label_logits: tl.tensor,
    shifts: tl.tensor,
    first_rows: tl.tensor,
    second_rows: tl.tensor,
    first: tl.int32,
    spec: tl.constexpr,
) -> None:
    """Also writes how many rows each run of the product takes. A label that is no class becomes -1."""
    count, top = tl.load(live), tl.program_id(0) * spec.block_rows
    if top == 0:
        tl.store(first_rows, _whole_tiles(count))
        tl.store(second_rows, 0)
    if top >= _whole_tiles(count):
        return
    row = top + tl.arange(0, spec.block_rows)
    origin = tl.load(order + first + row, row < count, other=0)
    label = tl.load(all_labels + origin, row < count, other=-1).to(tl.int64)
    known = (label >= 0) & (label < spec.classes)
    products = tl.zeros((spec.block_rows, spec.block), tl.float32)
    for left in range(0, spec.width, spec.block):
        column = left + tl.arange(0, spec.block)[None, :]
        if spec.transposed:
            offsets = label[:, None] * spec.width + column
        else:
            offsets = column.to(tl.int64) * spec.stride + label[:, None]
        weights = tl.load(weight + offsets, known[:, None] & (column < spec.width), other=0.0)
        values = load_tile(x, top, left, count, spec.width, spec.width, spec.block_rows, spec.block)
        products += values.to(tl.float32) * weights.to(tl.float32)
    logit = tl.sum(products, 1)
    if bias is not None:
        logit += tl.load(bias + label, known, other=0.0).to(tl.float32)
    tl.store(labels + row, tl.where(known, label, -1).to(tl.int32))
    tl.store(label_logits + row, logit)
    # An infinite shift gives zeros to the rows that only fill the last tile.
    tl.store(shifts + row, tl.where(row < count, tl.maximum(logit, LOWEST), float("inf")))


@triton.jit
def _load_summaries(
    plane: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    other: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """[tiles, rows]. There is a program for each block of the chunk's rows."""
    tiles = tile + tl.arange(0, spec.block)[:, None]
    offsets = tiles.to(tl.int64) * (tl.num_programs(0) * spec.block_rows) + row[None, :]
    return tl.load(plane + offsets, (tiles < spec.tiles) & (row < count)[None, :], other=other)


@Kernel
def _raise_shifts_kernel(
    peaks: tl.tensor, live: tl.tensor, shifts: tl.tensor, second_rows: tl.tensor, spec: tl.constexpr
) -> None:
    count, top = tl.load(live), tl.program_id(0) * spec.block_rows
    if top >= count:
        return
    row = top + tl.arange(0, spec.block_rows)
    peak = tl.full((spec.block_rows,), LOWEST, tl.float32)
    for tile in range(0, spec.tiles, spec.block):
        peak = tl.maximum(peak, tl.max(_load_summaries(peaks, tile, row, count, LOWEST, spec), 0))
    too_low = peak - tl.load(shifts + row) > _WIDEST_GAP
    if tl.max(too_low.to(tl.int32)) > 0:
        tl.store(shifts + row, peak, too_low)
        tl.store(second_rows, _whole_tiles(count))  # every program that gets here writes the same


@Kernel
def _finish_rows_kernel(
    summaries: tl.tensor,
    labels: tl.tensor,
    label_logits: tl.tensor,
    shifts: tl.tensor,
    class_weight: tl.tensor,
    upstream: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    live: tl.tensor,
    losses: tl.tensor,
    exponentials: tl.tensor,
    factors: tl.tensor,
    scaled_x: tl.tensor,
    first: tl.int32,
    spec: tl.constexpr,
) -> None:
    count, top = tl.load(live), tl.program_id(0) * spec.block_rows
    if top >= _whole_tiles(count):
        return
    row = top + tl.arange(0, spec.block_rows)
    sums = summaries + spec.tiles * (tl.num_programs(0) * spec.block_rows).to(tl.int64)
    others = tl.zeros((spec.block_rows,), tl.float32)
    for tile in range(0, spec.tiles, spec.block):
        others += tl.sum(_load_summaries(sums, tile, row, count, 0.0, spec), 0)
    gap = tl.where(row < count, tl.load(shifts + row) - tl.load(label_logits + row), 0.0)
    total = others + tl.exp(-gap)
    label, origin = tl.load(labels + row), tl.load(order + first + row, row < count, other=0)
    label_weight = tl.where(label >= 0, 1.0, float("nan"))  # spreads to the row's loss and whole gradient
    if class_weight is not None:
        label_weight *= tl.load(class_weight + label, label >= 0, other=0.0).to(tl.float32)
    if losses is not None:
        loss = label_weight * (gap + tl.log(total))
        tl.store(losses + origin, loss.to(losses.dtype.element_ty), row < count)

    factor = label_weight / total
    if upstream is not None:
        factor *= tl.load(upstream + origin * spec.upstream_per_row, row < count, other=0.0).to(tl.float32)
    factor = tl.where(row < count, factor, 0.0)
    tl.store(factors + row, factor)
    at_label = exponentials + row.to(tl.int64) * spec.stride + label
    tl.store(at_label, (-others).to(exponentials.dtype.element_ty), label >= 0)
    if scaled_x is not None:
        for left in range(0, spec.width, spec.block):
            values = load_tile(x, top, left, count, spec.width, spec.width, spec.block_rows, spec.block)
            scaled = values.to(tl.float32) * factor[:, None]
            store_tile(scaled_x, top, left, top + spec.block_rows, spec.width, spec.width, scaled)


def score_exponentials(
    plan: Planner,
    chunk: Chunk,
    x: Slot,
    head: Head,
    targets: Targets,
    losses: Slot | None,
    upstream: Slot | None,
    wants_x: bool,
) -> ChunkGradient:
    (size, width), (weight, transposed, bias, classes) = x.shape, head
    stride = weight.shape[0 if transposed else 1]
    rows = Rows(size, packed=True, tiled_for=size)
    tiles = product_tiles(plan, rows, x, weight, Epilogue(bias))
    assert tiles  # `tiled_for` rules out BLAS
    per_row = upstream is not None and upstream.shape != ()
    spec = _RowSpec(width, classes, stride, transposed, cdiv(stride, tiles.columns), per_row, warps=4)
    programs = size // spec.block_rows
    label_logits, shifts, factors = (plan.empty((size,), plan.float32) for _ in range(3))
    labels, first_rows, second_rows = (plan.empty((count,), plan.int32) for count in (size, 1, 1))
    out, summaries = plan.empty((size, stride), x.dtype), plan.empty((2, spec.tiles, size), plan.float32)
    scaled_x = plan.empty(x.shape, x.dtype) if wants_x else None
    epilogue = Epilogue(bias, exponentials=Exponentials(shifts, labels, classes, out, summaries))

    given = (x, weight, bias, targets.labels, chunk.order, chunk.live)
    results = (labels, label_logits, shifts, first_rows, second_rows)
    _label_logits_kernel.launch(plan, programs, (*given, *results), (chunk.first,), spec)
    product(plan, tiles, rows._replace(live=first_rows), x, weight, transposed, epilogue)
    _raise_shifts_kernel.launch(plan, programs, (summaries, chunk.live, shifts, second_rows), (), spec)
    product(plan, tiles, rows._replace(live=second_rows), x, weight, transposed, epilogue)
    read = (
        summaries,
        labels,
        label_logits,
        shifts,
        targets.class_weight,
        upstream,
        x,
        chunk.order,
        chunk.live,
    )
    _finish_rows_kernel.launch(plan, programs, (*read, losses, out, factors, scaled_x), (chunk.first,), spec)
    return ChunkGradient(chunk._replace(factors=factors), out, scaled_x or x)
