"""Attention backward, written straight into the columns of dQ, dK and dV.

One kernel owns blocks of queries and another blocks of keys. Both recompute the softmax, and in return
nothing is summed with atomics, so results repeat bit for bit.
"""

import triton
import triton.language as tl

from fusedlayers.backends.protocols.attention import Attended, Attention, Heads
from fusedlayers.backends.triton.attention.hopper.choice import one_pass_spec
from fusedlayers.backends.triton.attention.partials import (
    KEY,
    QUERY,
    VALUE,
    partials_width,
    store_partials,
    store_zero_partials,
)
from fusedlayers.backends.triton.attention.parts import (
    add_weighted,
    keep_rows,
    pair_products,
    scale_parts,
    zero_parts,
)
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
from fusedlayers.backends.triton.attention.remainders import expected_gradients
from fusedlayers.backends.triton.attention.scores import (
    MINUS_INFINITY,
    drop_weights,
    key_major_gradients,
    key_ranges,
    load_softmax_stats,
    load_statistic,
    place_at,
    probabilities,
    query_range,
    store_statistic,
    unless_lone_key,
)
from fusedlayers.backends.triton.attention.spec import AttentionArguments, matrices
from fusedlayers.backends.triton.launch import Kernel, cdiv
from fusedlayers.runtime.planner import Planner, Slot


@triton.jit
def score_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    grad: tl.tuple,
    softmax_stats: tl.tuple,
    expected: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    masked: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """The gradient of a [queries, keys] tile of scores, divided by dropout's `keep_scale`."""
    products = pair_products(q, k, spec)
    grad_weights = pair_products(grad, v, spec)
    place = place_at(query, key, spec)
    weights = probabilities(products, softmax_stats, place, False, masked, plane, spec)
    if spec.dropout:
        grad_weights = drop_weights(grad_weights, place, False, plane, spec)
    return weights * (grad_weights - expected[:, None])


@triton.jit
def _sum_over_keys(
    grad_q: tl.tuple,
    resident: tl.tuple,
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
    q, grad, softmax_stats, expected = resident  # `q`, `grad` and `grad_q` are [queries, head size]
    for key in tl.range(first, end, spec.block_keys, num_stages=stages):
        k = stream_head(k_head, key, spec.block_keys, not masked, plane, spec)
        v = stream_head(v_head, key, spec.block_keys, not masked, plane, spec)
        grad_scores = score_gradients(q, k, v, grad, softmax_stats, expected, query, key, masked, plane, spec)
        grad_q = add_weighted(grad_q, grad_scores, k, spec)
    return grad_q


@Kernel
def _attention_backward_queries_kernel(
    context: tl.tensor,
    remainders: tl.tensor,
    grad_context: tl.tensor,
    stats: tl.tensor,
    expectations: tl.tensor,
    grad_q_matrix: tl.tensor,
    grad_k_matrix: tl.tensor,
    grad_v_matrix: tl.tensor,
    partials: tl.tensor,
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
    index = tl.program_id(0) // blocks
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
    plane = find_plane(index, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec)
    query = (blocks - 1 - tl.program_id(0) % blocks) * spec.block_queries
    grad_q = zero_parts(spec.block_queries, spec)
    grid = (cu_seqlens, batch, length, rows_in_use)
    grad_q_head, _, _ = find_heads(
        grad_q_matrix, grad_k_matrix, grad_v_matrix, spec.grad_qkv, plane.column, plane.key_column
    )
    clear_spare_rows(grad_q_head, query, spec.block_queries, grid, live, plane, spec)
    if query >= plane.length:
        if partials is not None:
            store_zero_partials(partials, query, length, QUERY, spec.block_queries, 0, plane, spec)
        return

    q_head, k_head, v_head = find_heads(
        q_matrix, k_matrix, v_matrix, spec.qkv, plane.column, plane.key_column
    )
    q = load_head(q_head, query, spec.block_queries, plane, spec)
    grad = load_head(context_head(grad_context, plane, spec), query, spec.block_queries, plane, spec)
    # The keys' kernel needs these too.
    expected = expected_gradients(context, remainders, grad, query, plane, spec) / tl.maximum(keep_scale, 1.0)
    store_statistic(expectations, index, query + tl.arange(0, spec.block_queries), expected, plane)

    resident = (q, grad, load_softmax_stats(stats, query, False, False, plane, spec), expected)
    first, middle, end = key_ranges(query, plane, spec)
    if not spec.masks_every_tile:
        grad_q = _sum_over_keys(
            grad_q, resident, k_head, v_head, query, first, middle, False, spec.stages, plane, spec
        )
    if spec.biased:
        resident = (q, grad, load_softmax_stats(stats, query, False, True, plane, spec), expected)
    if spec.key_bias and not spec.masks_every_tile:
        if end - middle > spec.block_keys:  # as in forward
            grad_q = _sum_over_keys(
                grad_q, resident, k_head, v_head, query, middle, end, True, spec.stages, plane, spec
            )
            middle = end
    stages: tl.constexpr = spec.stages if spec.masks_every_tile else 1
    grad_q = _sum_over_keys(grad_q, resident, k_head, v_head, query, middle, end, True, stages, plane, spec)
    grad_q = scale_parts(grad_q, unless_lone_key(spec.scale * keep_scale, plane.length, spec))
    store_head(grad_q_head, query, grad_q, plane, spec)
    if partials is not None:
        store_partials(partials, query, length, QUERY, grad_q, plane, spec)


@triton.jit
def _sum_over_queries(
    grads: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    sources: tl.tuple,
    key: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    edge: tl.constexpr,
    masked: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tuple:
    """`edge` tiles may cross the diagonal or the sequence's end."""
    grad_k, grad_v = grads  # [keys, head size], as are `k` and `v`
    q_head, grad_head, stats, expectations = sources
    for query in tl.range(first, end, spec.block_queries, num_stages=1 if edge else spec.stages):
        q = stream_head(q_head, query, spec.block_queries, not edge, plane, spec)
        grad = stream_head(grad_head, query, spec.block_queries, not edge, plane, spec)
        softmax_stats = load_softmax_stats(stats, query, not edge, masked, plane, spec)
        expected = load_statistic(expectations, plane.index, query, 0.0, not edge, plane, spec)
        products = pair_products(k, q, spec)  # [keys, queries]
        grad_weights = pair_products(v, grad, spec)
        place = place_at(query, key, spec)
        weights = probabilities(products, softmax_stats, place, True, masked, plane, spec)
        dropped = drop_weights(weights, place, True, plane, spec) if spec.dropout else weights
        grad_scores = key_major_gradients(weights, dropped, grad_weights, expected, spec)
        grad_v = add_weighted(grad_v, dropped, grad, spec)
        grad_k = add_weighted(grad_k, grad_scores, q, spec)
    return grad_k, grad_v


@triton.jit
def _sum_over_plane(
    grads: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    sources: tl.tuple,
    key: tl.tensor,
    ranges: tl.tuple,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tuple:
    """Add one query head's share. Queries in [first, middle) fill whole tiles below the diagonal."""
    first, middle, end = ranges
    # Unless there is only one pipelined loop, and it comes first, ptxas runs the products one at a time.
    grads = _sum_over_queries(
        grads, k, v, sources, key, first, middle, False, spec.masks_every_tile, plane, spec
    )
    if spec.causal:
        diagonal = key // spec.block_queries * spec.block_queries
        grads = _sum_over_queries(
            grads, k, v, sources, key, diagonal, tl.minimum(first, end), True, True, plane, spec
        )
    masked: tl.constexpr = spec.biased or spec.causal or spec.masks_every_tile
    return _sum_over_queries(grads, k, v, sources, key, middle, end, True, masked, plane, spec)


@Kernel
def _attention_backward_keys_kernel(
    grad_context: tl.tensor,
    stats: tl.tensor,
    expectations: tl.tensor,
    grad_q_matrix: tl.tensor,
    grad_k_matrix: tl.tensor,
    grad_v_matrix: tl.tensor,
    partials: tl.tensor,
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
    blocks = tl.cdiv(length, spec.block_keys)
    index = tl.program_id(0) // blocks * spec.group  # the first of the planes that share these keys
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
    plane = find_plane(index, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec)
    key = tl.program_id(0) % blocks * spec.block_keys
    grid = (cu_seqlens, batch, length, rows_in_use)
    _, grad_k_head, grad_v_head = find_heads(
        grad_q_matrix, grad_k_matrix, grad_v_matrix, spec.grad_qkv, plane.column, plane.key_column
    )
    clear_spare_rows(grad_k_head, key, spec.block_keys, grid, live, plane, spec)
    clear_spare_rows(grad_v_head, key, spec.block_keys, grid, live, plane, spec)
    if partials is not None:
        # A key bias moves all of a query's scores alike, so its gradient is exactly zero.
        store_zero_partials(partials, key, length, KEY, spec.block_keys, 0, plane, spec)
    if key >= plane.length:
        if partials is not None:
            store_zero_partials(partials, key, length, VALUE, spec.block_keys, 0, plane, spec)
        return

    q_head, k_head, v_head = find_heads(
        q_matrix, k_matrix, v_matrix, spec.qkv, plane.column, plane.key_column
    )
    k = load_head(k_head, key, spec.block_keys, plane, spec)
    v = load_head(v_head, key, spec.block_keys, plane, spec)
    zeros = zero_parts(spec.block_keys, spec)
    grads = (zeros, zeros)
    step: tl.constexpr = spec.block_queries
    first, end = query_range(key, plane, spec)
    if spec.causal:
        first = tl.cdiv(key + spec.block_keys, step) * step
    middle = tl.maximum(first, end // step * step)
    if spec.key_bias and not spec.masks_every_tile:
        # A key's gradients depend on no other key's, so hidden ones can be summed as if visible, and zeroed.
        bias = tl.load(plane.key_bias + key + tl.arange(0, spec.block_keys))
        hidden = bias == MINUS_INFINITY
        middle = tl.where(tl.max(tl.where(hidden | (bias == 0), 0, 1), 0) == 0, middle, first)
    ranges = (first, middle, end)
    if spec.group == 1:
        sources = (q_head, context_head(grad_context, plane, spec), stats, expectations)
        grads = _sum_over_plane(grads, k, v, sources, key, ranges, plane, spec)
    else:
        # Addresses that are hoisted out of this loop spill registers in the inner ones.
        for member in tl.range(0, spec.group, num_stages=1, disable_licm=True):
            mine = find_plane(
                index + member, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec
            )
            my_q = Head(q_head.matrix, q_head.stride, q_head.column + member * spec.head_size)
            sources = (my_q, context_head(grad_context, mine, spec), stats, expectations)
            grads = _sum_over_plane(grads, k, v, sources, key, ranges, mine, spec)
    grad_k, grad_v = grads

    if spec.key_bias and not spec.masks_every_tile:
        grad_k, grad_v = keep_rows(grad_k, ~hidden), keep_rows(grad_v, ~hidden)
    grad_k = scale_parts(grad_k, unless_lone_key(spec.scale * keep_scale, plane.length, spec))
    store_head(grad_k_head, key, grad_k, plane, spec)
    grad_v = scale_parts(grad_v, keep_scale)
    store_head(grad_v_head, key, grad_v, plane, spec)
    if partials is not None:
        real = key + tl.arange(0, spec.block_keys) < plane.length
        store_partials(partials, key, length, VALUE, keep_rows(grad_v, real), plane, spec)


def attention_backward(
    plan: Planner,
    qkv: Heads,
    attention: Attention,
    attended: Attended,
    grad_context: Slot,
    grad_qkv: Heads,
    want_partials: bool,
) -> tuple[Slot, Slot | None]:
    shared = AttentionArguments(plan, qkv, attention, grad_qkv)
    batch, length, layout = attention.sequences.batch, attention.sequences.length, attention.layout
    (context, stats, remainders), scalars = attended, (shared.rows_in_use,)
    by_queries, by_keys = shared.by_queries, shared.by_keys
    expectations = plan.empty((batch * layout.query_heads, stats.shape[1]), plan.float32)
    one_pass = one_pass_spec(shared, qkv, grad_qkv, grad_context)
    partials = None
    if want_partials:
        rows = batch * cdiv(length, (one_pass or by_keys).partial_rows)
        partials = plan.empty((rows, partials_width(layout)), plan.float32)
    if one_pass:
        from fusedlayers.backends.triton.attention.hopper.backward import launch_one_pass

        written = (*matrices(grad_qkv), partials)
        launch_one_pass(shared, one_pass, attention.sequences, attended, grad_context, expectations, written)
        return expectations, partials
    common = (grad_context, stats, expectations, *matrices(grad_qkv), partials, shared.live_rows)
    programs = batch * layout.query_heads * cdiv(length, by_queries.block_queries)
    tensors = (context, remainders, *common)
    shared.launch(_attention_backward_queries_kernel, by_queries, programs, tensors, scalars)
    programs = batch * layout.key_heads * cdiv(length, by_keys.block_keys)
    shared.launch(_attention_backward_keys_kernel, by_keys, programs, common, scalars)
    return expectations, partials
