"""Attention forward with an online softmax: no score matrix is ever stored."""

import triton
import triton.language as tl

from fusedlayers.backends.arguments import Attention
from fusedlayers.backends.triton.attention.scores import (
    KEY,
    MINUS_INFINITY,
    QUERY,
    VALUE,
    Plane,
    clear_spare_rows,
    drop_weights,
    find_plane,
    key_ranges,
    load_head,
    masked_scores,
    store_head,
    store_statistic,
    stream_head,
)
from fusedlayers.backends.triton.attention.spec import AttentionArguments
from fusedlayers.backends.triton.launch import Kernel, cdiv
from fusedlayers.backends.triton.tiles import LOG2_E, dot
from fusedlayers.runtime.planner import Planner, Slot


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tensor,
    qkv: tl.tensor,
    query: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    masked: tl.constexpr,
    stages: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tuple:
    context, peak, total = state
    for key in tl.range(first, end, spec.block_keys, num_stages=stages):
        k = stream_head(qkv, KEY, 3, key, spec.block_keys, not masked, plane, spec)
        products = dot(q, k.T, None, spec)
        if masked:
            scores = masked_scores(products, query, key, False, plane, spec)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == MINUS_INFINITY, 0.0, new_peak)
            weights = tl.exp2((scores - shift[:, None]) * LOG2_E)
        else:
            new_peak = tl.maximum(peak, tl.max(products, 1) * spec.scale)
            shift = new_peak
            weights = tl.exp2(products * (spec.scale * LOG2_E) - (shift * LOG2_E)[:, None])
        decay = tl.exp2((peak - shift) * LOG2_E)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        if spec.dropout:
            weights = drop_weights(weights, query, key, False, plane, spec)
        v = stream_head(qkv, VALUE, 3, key, spec.block_keys, not masked, plane, spec)
        context = dot(weights, v, context * decay[:, None], spec)
    return context, peak, total


@Kernel
def _attention_forward_kernel(
    out: tl.tensor,
    stats: tl.tensor,
    qkv: tl.tensor,
    starts: tl.tensor,
    origins: tl.tensor,
    key_bias: tl.tensor,
    key_extents: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    rows_read: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    mask_batch_stride: tl.int64,
    mask_head_stride: tl.int64,
    mask_query_stride: tl.int64,
    mask_key_stride: tl.int64,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    spec: tl.constexpr,
) -> None:
    blocks = tl.cdiv(length, spec.block_queries)
    scalars = (
        batch,
        length,
        mask_batch_stride,
        mask_head_stride,
        mask_query_stride,
        mask_key_stride,
        threshold,
    )
    plane = find_plane(
        tl.program_id(0) // blocks, starts, origins, key_bias, key_extents, mask, seed, scalars, spec
    )
    query = (blocks - 1 - tl.program_id(0) % blocks) * spec.block_queries  # causal: the longest first
    clear_spare_rows(out, 0, 1, query, spec.block_queries, (starts, batch, length, rows_read), plane, spec)
    if query >= plane.length:
        return

    q = load_head(qkv, QUERY, 3, query, spec.block_queries, plane, spec)
    state = (
        tl.zeros((spec.block_queries, spec.block_head), tl.float32),
        tl.full((spec.block_queries,), MINUS_INFINITY, tl.float32),
        tl.zeros((spec.block_queries,), tl.float32),
    )
    first, middle, end = key_ranges(query, plane, spec)
    if not spec.mask:
        state = _attend(state, q, qkv, query, first, middle, False, spec.stages, plane, spec)
    if spec.key_bias and not spec.mask:
        if end - middle > spec.block_keys:  # filling a pipeline costs more than one tile gains from it
            # With a third stage, the bias would leave shared memory for one program fewer.
            state = _attend(state, q, qkv, query, middle, end, True, min(2, spec.stages), plane, spec)
            middle = end
    context, peak, total = _attend(
        state, q, qkv, query, middle, end, True, spec.stages if spec.mask else 1, plane, spec
    )

    # A query with no visible key gets zero context.
    peak = tl.where(total == 0, 0.0, peak)
    total = tl.where(total == 0, 1.0, total)
    store_head(out, 0, 1, query, context * (keep_scale / total)[:, None], plane, spec)
    if stats is not None:
        first_row = plane.index * (3 if spec.biased else 1)
        store_statistic(stats, first_row, query, peak * LOG2_E + tl.log2(total), plane)
        if spec.biased:
            store_statistic(stats, first_row + 1, query, peak, plane)
            store_statistic(stats, first_row + 2, query, tl.log2(total), plane)


def attention_forward(
    plan: Planner, qkv: Slot, attention: Attention, context: Slot, stats: Slot | None
) -> None:
    """Fill `context` [tokens, width], and `stats` if given: a row a plane, or three under a mask."""
    shared = AttentionArguments(plan, qkv, attention)
    spec = shared.forward
    programs = shared.planes * cdiv(attention.sequences.length, spec.block_queries)
    shared.launch(
        _attention_forward_kernel, spec, programs, (context, stats), (attention.sequences.rows_read,)
    )
