"""Takes the embeddings' gradient back through dropout and the norm, and on to the tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.backends.triton.dropout import dropout_keys, dropout_scales
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.norm.maths import input_gradient, load_stats
from fusedlayers.backends.triton.tiles import live_rows, load_tile, load_vector, store_column_sums, store_tile
from fusedlayers.backends.triton.tokens.table_gradients import table_gradients
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_PROGRAMS_PER_MULTIPROCESSOR = 3


@dataclass(frozen=True)
class _EmbedBackwardSpec(Spec):
    width: int
    block_rows: int
    block_columns: int
    rms: bool


@Kernel
def _embed_backward_kernel(
    grad_out: tl.tensor,
    summed: tl.tensor,
    stats: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    live: tl.tensor,
    grad_summed: tl.tensor,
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
    rows = live_rows(rows, live)
    weight_sum = tl.zeros((height, block), tl.float32)
    bias_sum = tl.zeros((height, block), tl.float32)
    if weight is not None:
        scale = load_vector(weight, 0, width, block)
    if seed is not None:
        keys = dropout_keys(seed, site, 0)

    for step in tl.range(tl.program_id(0), tl.cdiv(rows, height), tl.num_programs(0), num_stages=spec.stages):
        row = step * height
        grad = load_tile(grad_out, row, 0, rows, width, width, height, block).to(tl.float32)
        mean, inverse_deviation = load_stats(stats, row, rows, height)
        x = load_tile(summed, row, 0, rows, width, width, height, block).to(tl.float32)
        grad = tl.where(inverse_deviation == 0, 0.0, grad)  # spare rows
        if seed is not None:
            grad *= dropout_scales(keys, row, 0, grad, threshold, keep_scale, False)
        normalized = (x - mean) * inverse_deviation
        weight_sum += grad * normalized
        bias_sum += grad
        if grad_summed is not None:
            if weight is not None:
                grad *= scale
            grad = input_gradient(grad, normalized, inverse_deviation, spec)
            store_tile(grad_summed, row, 0, rows, width, width, grad)

    if partials is not None:
        mine = partials + tl.program_id(0).to(tl.int64) * (3 * width)
        store_column_sums(mine, 0, width, weight_sum)
        store_column_sums(mine + width, 0, width, bias_sum)
        store_column_sums(mine + 2 * width, 0, width, tl.zeros((1, block), tl.float32))  # no branch bias


def embed_backward(
    plan: Planner,
    rows: Rows,
    grad_out: Slot,
    norm: NormWeights,
    dropout: Dropout,
    tables: Sequence[Slot | None],
    want_partials: bool,
    *,
    entries: Slot,
    summed: Slot,
    stats: Slot,
) -> tuple[list[Slot | None], Slot | None]:
    width = grad_out.shape[-1]
    block = next_power_of_2(width)
    warps, stages = min(16, max(4, block // 512)), 3 if block <= 2048 else 1
    spec = _EmbedBackwardSpec(width, max(1, 2048 // block), block, norm.rms, warps=warps, stages=stages)
    most_programs = _PROGRAMS_PER_MULTIPROCESSOR * plan.chip.multiprocessors
    programs = smaller(cdiv(rows.total, spec.block_rows), most_programs)
    partials = plan.empty((programs, 3 * width), plan.float32) if want_partials else None

    # As in the stock ops, each row's gradient has the tables' dtype. Only the sums over rows need fp32.
    dtypes = {table.dtype for table in tables if table}
    grad_summed = None
    if dtypes:
        grad_summed = plan.empty((rows.total, width), dtypes.pop() if len(dtypes) == 1 else plan.float32)
    tensors = (grad_out, summed, stats, norm.weight, dropout.seed, rows.live, grad_summed, partials)
    _embed_backward_kernel.launch(plan, programs, tensors, (rows.total, *dropout.scalars), spec)
    if grad_summed is None:
        return [None] * len(tables), partials
    return table_gradients(plan, rows, grad_summed, entries, tables), partials
