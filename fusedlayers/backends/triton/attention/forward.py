"""Attention forward with an online softmax: no score matrix is ever stored."""

import triton
import triton.language as tl

from fusedlayers.backends.protocols.attention import Attended, Attention, Heads
from fusedlayers.backends.triton.attention.hopper.choice import forward_spec
from fusedlayers.backends.triton.attention.parts import add_weighted, pair_products, scale_parts, zero_parts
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
from fusedlayers.backends.triton.attention.remainders import remainders_of
from fusedlayers.backends.triton.attention.scores import (
    MINUS_INFINITY,
    drop_weights,
    finish_softmax,
    key_ranges,
    masked_scores,
    place_at,
    raise_peaks,
    shifted_weights,
)
from fusedlayers.backends.triton.attention.spec import AttentionArguments
from fusedlayers.backends.triton.launch import Kernel, cdiv
from fusedlayers.runtime.planner import Planner, Slot


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tuple,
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
        scores, place = pair_products(q, k, spec), place_at(query, key, spec)  # [queries, keys]
        if masked:
            scores = masked_scores(scores, place, False, plane, spec)
        peak, shift, decay = raise_peaks(scores, peak, masked, spec)
        weights = shifted_weights(scores, shift, masked, spec)
        total = total * decay + tl.sum(weights, 1)
        if spec.dropout:
            weights = drop_weights(weights, place, False, plane, spec)
        v = stream_head(v_head, key, spec.block_keys, not masked, plane, spec)
        context = add_weighted(scale_parts(context, decay[:, None]), weights, v, spec)
    return context, peak, total


@Kernel
def _attention_forward_kernel(
    out: tl.tensor,
    stats: tl.tensor,
    remainders: tl.tensor,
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
        zero_parts(spec.block_queries, spec),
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

    total = finish_softmax(stats, query + tl.arange(0, spec.block_queries), peak, total, plane, spec)
    context = scale_parts(context, (keep_scale / total)[:, None])
    store_head(out_head, query, context, plane, spec)
    if remainders is not None:
        lost = remainders_of(context, out.dtype.element_ty)
        store_head(context_head(remainders, plane, spec), query, lost, plane, spec)


def _for_backward(plan: Planner, attention: Attention, context: Slot) -> Attended:
    sequences, is_masked = attention.sequences, attention.mask or attention.key_bias
    rows = sequences.batch * attention.layout.query_heads * (3 if is_masked else 1)
    stats = plan.empty((rows, cdiv(sequences.length, 16) * 16), plan.float32)  # padded for wide loads
    is_rounded = context.dtype != plan.float32
    return Attended(context, stats, plan.empty(context.shape, plan.dtypes["int8"]) if is_rounded else None)


def attention_forward(
    plan: Planner, qkv: Heads, attention: Attention, context: Slot, keep: bool
) -> Attended | None:
    shared = AttentionArguments(plan, qkv, attention)
    kernel, spec = _attention_forward_kernel, shared.forward
    if in_gluon := forward_spec(shared, qkv, context):
        from fusedlayers.backends.triton.attention.hopper.forward import hopper_attention_forward_kernel

        kernel, spec = hopper_attention_forward_kernel, in_gluon
    programs = attention.sequences.batch * spec.heads * cdiv(attention.sequences.length, spec.block_queries)
    attended = _for_backward(plan, attention, context) if keep else None
    written = attended or (context, None, None)
    shared.launch(kernel, spec, programs, (*written, shared.live_rows), (shared.rows_in_use,))
    return attended
