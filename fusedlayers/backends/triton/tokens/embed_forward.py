"""Up to three table lookups, their sum, a norm and dropout, in one pass over the rows."""

from collections.abc import Sequence

import triton
import triton.language as tl

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import Dropout
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.backends.protocols.tokens import Lookup
from fusedlayers.backends.triton.dropout import dropout_keys, dropout_scales
from fusedlayers.backends.triton.launch import Kernel, cdiv, next_power_of_2
from fusedlayers.backends.triton.norm.maths import NormSpec, centre, scale_and_shift, store_stats
from fusedlayers.backends.triton.tiles import live_rows, store_tile
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_MOST_LOOKUPS = 3


@triton.jit
def _read_ids(
    ids: tl.tensor,
    origin: tl.tensor,
    length: tl.tensor,
    sequence_stride: tl.tensor,
    position_stride: tl.tensor,
) -> tl.tensor:
    found = origin % length
    if ids is not None:
        offsets = (origin // length).to(tl.int64) * sequence_stride + found.to(tl.int64) * position_stride
        found = tl.load(ids + offsets, origin >= 0, other=0)
    return found.to(tl.int64)


@triton.jit
def _add_lookup(
    x: tl.tensor, table: tl.tensor, size: tl.tensor, ids: tl.tensor, real: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    if table is not None:
        known = real & (ids >= 0) & (ids < size)
        columns = tl.arange(0, spec.block_columns)[None, :]
        pointers = table + ids[:, None] * spec.width + columns
        x += tl.load(pointers, known[:, None] & (columns < spec.width), other=0.0).to(tl.float32)
        x += tl.where(real & ~known, float("nan"), 0.0)[:, None]
    return x


@triton.jit
def _store_entries(
    targets: tl.tensor, inside: tl.tensor, size: tl.tensor, frozen: tl.tensor, ids: tl.tensor, real: tl.tensor
) -> None:
    due = real & (ids >= 0) & (ids < size) & (ids != frozen)
    tl.store(targets, tl.where(due, ids, -1).to(tl.int32), inside)


@Kernel
def _embed_forward_kernel(
    table_0: tl.tensor,
    ids_0: tl.tensor,
    table_1: tl.tensor,
    ids_1: tl.tensor,
    table_2: tl.tensor,
    ids_2: tl.tensor,
    origins: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    second_out: tl.tensor,
    entries: tl.tensor,
    summed: tl.tensor,
    stats: tl.tensor,
    size_0: tl.int32,
    frozen_0: tl.int32,
    sequence_stride_0: tl.int64,
    position_stride_0: tl.int64,
    size_1: tl.int32,
    frozen_1: tl.int32,
    sequence_stride_1: tl.int64,
    position_stride_1: tl.int64,
    size_2: tl.int32,
    frozen_2: tl.int32,
    sequence_stride_2: tl.int64,
    position_stride_2: tl.int64,
    total_rows: tl.int32,
    length: tl.int32,
    eps: tl.float32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    width: tl.constexpr = spec.width
    row = tl.program_id(0) * spec.block_rows
    rows = live_rows(total_rows, live)
    if row >= rows:
        return

    index = row + tl.arange(0, spec.block_rows)
    inside = index < rows
    if origins is not None:
        origin = tl.load(origins + index, inside, other=-1)
    else:
        origin = tl.where(inside, index, -1)
    real = origin >= 0
    first = _read_ids(ids_0, origin, length, sequence_stride_0, position_stride_0)
    second = _read_ids(ids_1, origin, length, sequence_stride_1, position_stride_1)
    third = _read_ids(ids_2, origin, length, sequence_stride_2, position_stride_2)

    x = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    x = _add_lookup(x, table_0, size_0, first, real, spec)
    x = _add_lookup(x, table_1, size_1, second, real, spec)
    x = _add_lookup(x, table_2, size_2, third, real, spec)
    if summed is not None:
        store_tile(summed, row, 0, rows, width, width, x)
    if entries is not None:
        _store_entries(entries + index, inside, size_0, frozen_0, first, real)
        if table_1 is not None:
            _store_entries(entries + total_rows + index, inside, size_1, frozen_1, second, real)
        if table_2 is not None:
            _store_entries(entries + total_rows + total_rows + index, inside, size_2, frozen_2, third, real)

    x, mean, inverse_deviation = centre(x, eps, spec)
    # Zero keeps a spare row finite whatever `eps` is, and is how backward recognises it.
    inverse_deviation = tl.where(real, inverse_deviation, 0.0)
    store_stats(stats, row, rows, mean, inverse_deviation)
    x = scale_and_shift(x, inverse_deviation, weight, bias, spec)
    if seed is not None:
        x *= dropout_scales(dropout_keys(seed, site, 0), row, 0, x, threshold, keep_scale, False)
    store_tile(out, row, 0, rows, width, width, x)
    if second_out is not None:
        store_tile(second_out, row, 0, rows, width, width, x)


def _id_strides(ids: Slot | None) -> tuple[int, int]:
    if ids is None:
        return 0, 0
    sequence_stride, position_stride = ids.strides or (ids.shape[1], 1)
    return sequence_stride * smaller(ids.shape[0] - 1, 1), position_stride  # one row serves all sequences


def embed_forward(
    plan: Planner,
    sequences: Sequences,
    lookups: Sequence[Lookup],
    norm: NormWeights,
    dropout: Dropout,
    out: Slot,
    *,
    entries: Slot | None = None,
    summed: Slot | None = None,
    stats: Slot | None = None,
    second_out: Slot | None = None,
) -> None:
    if sequences.sequence_first and sequences.origins is None:
        raise ValueError("a dense batch is embedded batch-first")
    width, rows = out.shape[-1], sequences.rows
    block = next_power_of_2(width)
    spec = NormSpec(width, max(1, 2048 // block), block, True, norm.rms, warps=min(16, max(4, block // 512)))
    tensors: list[Slot | None] = []
    scalars: list[float] = []
    for table, ids, frozen_entry in lookups:
        tensors += [table, ids]
        scalars += [table.shape[0], frozen_entry, *_id_strides(ids)]
    absent = _MOST_LOOKUPS - len(lookups)
    tensors += [None, None] * absent
    scalars += [0, -1, 0, 0] * absent
    tensors += [sequences.origins, rows.live, norm.weight, norm.bias, dropout.seed]
    tensors += [out, second_out, entries, summed, stats]
    scalars += [rows.total, sequences.length, norm.eps, *dropout.scalars]
    _embed_forward_kernel.launch(plan, cdiv(rows.total, spec.block_rows), tensors, scalars, spec)
