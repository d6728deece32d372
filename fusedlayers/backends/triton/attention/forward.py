"""Attention forward with an online softmax: no score matrix is ever stored."""

import triton
import triton.language as tl

from fusedlayers.backends.protocols.attention import Attention, Heads
from fusedlayers.backends.triton.attention.planes import (
    Head,
    Plane,
    clear_spare_rows,
    context_head,
    find_heads,
    find_plane,
    load_head,
    store_head,
    stream_head,
)
from fusedlayers.backends.triton.attention.scores import (
    MINUS_INFINITY,
    drop_weights,
    key_ranges,
    masked_scores,
    store_statistic,
)
from fusedlayers.backends.triton.attention.spec import AttentionArguments
from fusedlayers.backends.triton.launch import Kernel, cdiv
from fusedlayers.backends.triton.tiles import LOG2_E, dot
from fusedlayers.runtime.planner import Planner, Slot


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tensor,
    k_head: Head,
    v_head: Head,
    query: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    masked: tl.constexpr,
    stages: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tuple:
    context, peak, total = state  # [queries, head size], [queries], [queries]
    for key in tl.range(first, end, spec.block_keys, num_stages=stages):
        k = stream_head(k_head, key, spec.block_keys, not masked, plane, spec)  # [keys, head size]
        products = dot(q, k.T, None, spec)  # [queries, keys]
        if masked:
            scores = masked_scores(products, query, key, False, plane, spec)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == MINUS_INFINITY, 0.0, new_peak)
            weights = tl.exp2((scores - shift[:, None]) * LOG2_E)
        else:
            best = tl.min(products, 1) if spec.scale < 0 else tl.max(products, 1)
            new_peak = tl.maximum(peak, best * spec.scale)
            shift = new_peak
            weights = tl.exp2(products * (spec.scale * LOG2_E) - (shift * LOG2_E)[:, None])
        decay = tl.exp2((peak - shift) * LOG2_E)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        if spec.dropout:
            weights = drop_weights(weights, query, key, False, plane, spec)
        v = stream_head(v_head, key, spec.block_keys, not masked, plane, spec)
        context = dot(weights, v, context * decay[:, None], spec)
    return context, peak, total


@Kernel
def _attention_forward_kernel(
    out: tl.tensor,
    stats: tl.tensor,
    live: tl.tensor,
    q_matrix: tl.tensor,
    k_matrix: tl.tensor,
    v_matrix: tl.tensor,
    cu_seqlens: tl.tensor,
    origins: tl.tensor,
    key_bias: tl.tensor,
    key_extents: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    rows_in_use: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    mask_batch_stride: tl.int64,
    mask_head_stride: tl.int64,
    mask_query_stride: tl.int64,
    mask_key_stride: tl.int64,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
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
        site,
    )
    plane = find_plane(
        tl.program_id(0) // blocks, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec
    )
    query = (blocks - 1 - tl.program_id(0) % blocks) * spec.block_queries  # causal: the longest first
    out_head = context_head(out, plane, spec)
    clear_spare_rows(
        out_head, query, spec.block_queries, (cu_seqlens, batch, length, rows_in_use), live, plane, spec
    )
    if query >= plane.length:
        return

    q_head, k_head, v_head = find_heads(
        q_matrix, k_matrix, v_matrix, spec.qkv, plane.column, plane.key_column
    )
    q = load_head(q_head, query, spec.block_queries, plane, spec)  # [queries, head size]
    state = (
        tl.zeros((spec.block_queries, spec.block_head), tl.float32),
        tl.full((spec.block_queries,), MINUS_INFINITY, tl.float32),
        tl.zeros((spec.block_queries,), tl.float32),
    )
    first, middle, end = key_ranges(query, plane, spec)
    if not spec.masks_every_tile:
        state = _attend(state, q, k_head, v_head, query, first, middle, False, spec.stages, plane, spec)
    if spec.key_bias and not spec.masks_every_tile:
        if end - middle > spec.block_keys:  # filling a pipeline costs more than one tile gains from it
            # With a third stage, the bias would leave shared memory for one program fewer.
            state = _attend(
                state, q, k_head, v_head, query, middle, end, True, min(2, spec.stages), plane, spec
            )
            middle = end
    context, peak, total = _attend(
        state,
        q,
        k_head,
        v_head,
        query,
        middle,
        end,
        True,
        spec.stages if spec.masks_every_tile else 1,
        plane,
        spec,
    )

    # A query with no visible key gets zero context.
    peak = tl.where(total == 0, 0.0, peak)
    total = tl.where(total == 0, 1.0, total)
    store_head(out_head, query, context * (keep_scale / total)[:, None], plane, spec)
    if stats is not None:
        first_row = plane.index * (3 if spec.biased else 1)
        store_statistic(stats, first_row, query, peak * LOG2_E + tl.log2(total), plane)
        if spec.biased:
            store_statistic(stats, first_row + 1, query, peak, plane)
            store_statistic(stats, first_row + 2, query, tl.log2(total), plane)


def attention_forward(
    plan: Planner, qkv: Heads, attention: Attention, context: Slot, stats: Slot | None
) -> None:
    shared = AttentionArguments(plan, qkv, attention)
    sequences, spec = attention.sequences, shared.forward
    programs = sequences.batch * spec.heads * cdiv(sequences.length, spec.block_queries)
    shared.launch(
        _attention_forward_kernel, spec, programs, (context, stats, shared.live_rows), (shared.rows_in_use,)
    )
