"""Bias, dropout, residual and LayerNorm in one pass each way. A block holds one row at a time."""

# ruff: noqa: B023  (each lambda is called at once, as the kernel is traced)

import tilelang.language as T

from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.backends.protocols.norm import BranchScales, NormWeights, Residual
from fusedlayers.backends.tilelang import normalizing
from fusedlayers.backends.tilelang.block import Array, Block, divided, held
from fusedlayers.backends.tilelang.dropout import DropoutMask
from fusedlayers.backends.tilelang.launch import Float, Int, Kernel, Long
from fusedlayers.backends.tilelang.tiles import Shape, Tile, vector_length, whole_row
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_ONLY = "TileLang's norm is a LayerNorm of all rows after a residual, with one output"

# Measured on an H200.
_ELEMENTS = 16  # in a thread, unless the row is too wide
_BACKWARD_THREADS = 384  # on a multiprocessor; each program leaves partial sums


def _vector(row: Tile, memory: Array | None) -> Array | None:
    return memory and row.load(memory, stride=0)


@Kernel
def _residual_norm_forward(
    block: Block,
    shape: Shape,
    branch: Array,
    branch_bias: Array | None,
    residual: Array,
    weight: Array | None,
    bias: Array | None,
    seed: Array | None,
    out: Array,
    summed: Array | None,
    stats: Array | None,
    vectors: Int,
    eps: Float,
    threshold: Long,
    keep_scale: Float,
    site: Int,
) -> None:
    row = Tile(block, shape, block.programs, vectors, block.program)
    incoming, skip = row.load(branch), row.load(residual)
    offsets = _vector(row, branch_bias)
    values = block.registers(row.size)
    for i in row.each():
        values[i] = incoming[i] + offsets[i] if offsets is not None else incoming[i]
    if seed is not None:
        DropoutMask(row, seed, threshold, keep_scale, site).apply(row, values)
    for i in row.each():
        values[i] += skip[i]
    if summed is not None:
        row.store(summed, values.__getitem__)

    normalized = normalizing.normalize(row, values, eps, stats, block.program)
    factors, addends = _vector(row, weight), _vector(row, bias)
    for i in row.each():
        values[i] = normalized(i) * factors[i] if factors is not None else normalized(i)
        if addends is not None:
            values[i] += addends[i]
    row.store(out, values.__getitem__)


@Kernel
def _residual_norm_backward(
    block: Block,
    shape: Shape,
    grad_out: Array,
    summed: Array,
    stats: Array,
    weight: Array | None,
    seed: Array | None,
    grad_summed: Array | None,
    grad_branch: Array | None,
    partials: Array | None,
    rows: Int,
    vectors: Int,
    threshold: Long,
    keep_scale: Float,
    site: Int,
) -> None:
    first = Tile(block, shape, rows, vectors, block.program)
    reader = normalizing.BackwardRows(first, summed, grad_out, stats)
    factors = _vector(first, weight)
    dropout = None if seed is None else DropoutMask(first, seed, threshold, keep_scale, site)
    totals = block.zeros(3, first.size)  # for the norm's weight, its bias and the branch's bias

    for step in T.serial(divided(rows - block.program + block.programs - 1, block.programs)[0]):
        row = first.at(held(block.program + step * block.programs))
        normalized, grad = reader.advance(row, block.programs, prefetch=True)
        for i in row.each():
            totals[0, i] += grad[i] * normalized[i]
            totals[1, i] += grad[i]
            if factors is not None:
                grad[i] *= factors[i]
        reader.through_norm(row, grad, normalized)
        if grad_summed is not None:
            row.store(grad_summed, grad.__getitem__)
        if dropout is not None:
            dropout.apply(row, grad)
        if grad_branch is not None:
            row.store(grad_branch, grad.__getitem__)
        for i in row.each():
            totals[2, i] += grad[i]

    if partials is not None:
        for index in block.unrolled(3):
            first.at(3 * block.program + index).store(partials, lambda k: totals[index, k])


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
    if norm is None or norm.rms or residual is None or rows.live or second_out:
        raise NotImplementedError(_ONLY)
    width, inputs = x.shape[-1], [x, residual.bias, residual.skip, norm.weight, norm.bias]
    shape = whole_row(width, vector_length(plan, x, inputs, width), _ELEMENTS)
    tensors = [*inputs, residual.dropout.seed, out, summed, stats]
    scalars = (width // shape.vector, norm.eps, *residual.dropout.scalars)
    _residual_norm_forward.launch(plan, rows.total, shape, tensors, scalars)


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
    if norm is None or norm.rms or rows.live or second_grad or grad_skip or scales or branch:
        raise NotImplementedError(_ONLY)
    width = grad_out.shape[-1]
    shape = whole_row(width, vector_length(plan, grad_out, [summed, norm.weight], width), _ELEMENTS)
    programs = smaller(rows.total, plan.chip.multiprocessors * max(1, _BACKWARD_THREADS // shape.threads))
    partials = plan.empty((programs, 3 * width), plan.float32) if want_partials else None
    tensors = [grad_out, summed, stats, norm.weight, dropout.seed, grad_summed, grad_branch, partials]
    scalars = (rows.total, width // shape.vector, *dropout.scalars)
    _residual_norm_backward.launch(plan, programs, shape, tensors, scalars)
    return partials
