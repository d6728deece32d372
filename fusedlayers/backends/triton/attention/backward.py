"""Attention backward, written straight into a packed dQKV.

One kernel owns blocks of queries and another blocks of keys. Both recompute the softmax, and in return
nothing is summed with atomics, so results repeat bit for bit.
"""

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
    load_softmax_stats,
    load_statistic,
    probabilities,
    store_bias_partial,
    store_head,
    store_statistic,
    stream_head,
)
from fusedlayers.backends.triton.attention.spec import AttentionArguments
from fusedlayers.backends.triton.launch import Kernel, cdiv
from fusedlayers.backends.triton.tiles import dot
from fusedlayers.runtime.planner import Planner, Slot


@triton.jit
def score_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    softmax_stats: tl.tuple,
    expected: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    masked: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """The gradient of a [queries, keys] tile of scores, divided by dropout's `keep_scale`."""
    products = dot(q, k.T, None, spec)
    grad_weights = dot(grad, v.T, None, spec)
    weights = probabilities(products, softmax_stats, query, key, False, masked, plane, spec)
    if spec.dropout:
        grad_weights = drop_weights(grad_weights, query, key, False, plane, spec)
    return weights * (grad_weights - expected[:, None])


@triton.jit
def _sum_over_keys(
    grad_q: tl.tensor,
    resident: tl.tuple,
    qkv: tl.tensor,
    query: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    masked: tl.constexpr,
    stages: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    q, grad, softmax_stats, expected = resident
    for key in tl.range(first, end, spec.block_keys, num_stages=stages):
        k = stream_head(qkv, KEY, 3, key, spec.block_keys, not masked, plane, spec)
        v = stream_head(qkv, VALUE, 3, key, spec.block_keys, not masked, plane, spec)
        grad_scores = score_gradients(q, k, v, grad, softmax_stats, expected, query, key, masked, plane, spec)
        grad_q = dot(grad_scores, k, grad_q, spec)
    return grad_q


@triton.jit
def _store_zero_partials(
    partials: tl.tensor,
    sequence: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    part: tl.constexpr,
    block: tl.constexpr,
    skip: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    """There is a row of partials for every `spec.partial_rows` tokens. Zero a block's, but for `skip`."""
    rows = tl.cdiv(length, spec.partial_rows)
    for offset in tl.static_range(skip, block // spec.partial_rows):
        row = start // spec.partial_rows + offset
        if row < rows:
            zeros = tl.zeros((1, spec.block_head), tl.float32)
            store_bias_partial(partials, sequence * rows + row, part, zeros, plane, spec)


@triton.jit
def _store_partials(
    partials: tl.tensor,
    sequence: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    part: tl.constexpr,
    tile: tl.tensor,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    row = sequence * tl.cdiv(length, spec.partial_rows) + start // spec.partial_rows
    store_bias_partial(partials, row, part, tile, plane, spec)
    _store_zero_partials(partials, sequence, start, length, part, tile.shape[0], 1, plane, spec)


@Kernel
def _attention_backward_queries_kernel(
    context: tl.tensor,
    grad_context: tl.tensor,
    stats: tl.tensor,
    expectations: tl.tensor,
    grad_qkv: tl.tensor,
    partials: tl.tensor,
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
    index = tl.program_id(0) // blocks
    scalars = (
        batch,
        length,
        mask_batch_stride,
        mask_head_stride,
        mask_query_stride,
        mask_key_stride,
        threshold,
    )
    plane = find_plane(index, starts, origins, key_bias, key_extents, mask, seed, scalars, spec)
    query = (blocks - 1 - tl.program_id(0) % blocks) * spec.block_queries
    grad_q = tl.zeros((spec.block_queries, spec.block_head), tl.float32)
    layout = (starts, batch, length, rows_read)
    clear_spare_rows(grad_qkv, QUERY, 3, query, spec.block_queries, layout, plane, spec)
    if query >= plane.length:
        if partials is not None:
            _store_zero_partials(
                partials, index // spec.heads, query, length, QUERY, spec.block_queries, 0, plane, spec
            )
        return

    q = load_head(qkv, QUERY, 3, query, spec.block_queries, plane, spec)
    grad = load_head(grad_context, 0, 1, query, spec.block_queries, plane, spec)
    out = load_head(context, 0, 1, query, spec.block_queries, plane, spec)
    # The softmax-weighted mean of each query's weight gradients, which the keys' kernel needs too.
    expected = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1) / tl.maximum(keep_scale, 1.0)
    store_statistic(expectations, index, query, expected, plane)

    resident = (q, grad, load_softmax_stats(stats, query, False, False, plane, spec), expected)
    first, middle, end = key_ranges(query, plane, spec)
    if not spec.mask:
        grad_q = _sum_over_keys(grad_q, resident, qkv, query, first, middle, False, spec.stages, plane, spec)
    if spec.biased:
        resident = (q, grad, load_softmax_stats(stats, query, False, True, plane, spec), expected)
    if spec.key_bias and not spec.mask:
        if end - middle > spec.block_keys:  # as in forward
            grad_q = _sum_over_keys(grad_q, resident, qkv, query, middle, end, True, spec.stages, plane, spec)
            middle = end
    stages: tl.constexpr = spec.stages if spec.mask else 1
    grad_q = _sum_over_keys(grad_q, resident, qkv, query, middle, end, True, stages, plane, spec)
    # A lone key has a weight of 1 whatever its score, so all that was summed is rounding error.
    grad_q *= tl.where(plane.length > 1, spec.scale * keep_scale, 0.0)
    store_head(grad_qkv, QUERY, 3, query, grad_q, plane, spec)
    if partials is not None:
        _store_partials(partials, index // spec.heads, query, length, QUERY, grad_q, plane, spec)


@triton.jit
def _sum_over_queries(
    grads: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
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
    grad_k, grad_v = grads
    qkv, grad_context, stats, expectations = sources
    for query in tl.range(first, end, spec.block_queries, num_stages=1 if edge else spec.stages):
        q = stream_head(qkv, QUERY, 3, query, spec.block_queries, not edge, plane, spec)
        grad = stream_head(grad_context, 0, 1, query, spec.block_queries, not edge, plane, spec)
        softmax_stats = load_softmax_stats(stats, query, not edge, masked, plane, spec)
        expected = load_statistic(expectations, plane.index, query, 0.0, not edge, plane, spec)
        products = dot(k, q.T, None, spec)
        grad_weights = dot(v, grad.T, None, spec)
        weights = probabilities(products, softmax_stats, query, key, True, masked, plane, spec)
        if spec.dropout:
            dropped = drop_weights(weights, query, key, True, plane, spec)
            grad_scores = dropped * grad_weights - weights * expected[None, :]
        else:
            dropped = weights
            grad_scores = weights * (grad_weights - expected[None, :])
        grad_v = dot(dropped, grad, grad_v, spec)
        grad_k = dot(grad_scores, q, grad_k, spec)
    return grad_k, grad_v


@Kernel
def _attention_backward_keys_kernel(
    grad_context: tl.tensor,
    stats: tl.tensor,
    expectations: tl.tensor,
    grad_qkv: tl.tensor,
    partials: tl.tensor,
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
    blocks = tl.cdiv(length, spec.block_keys)
    index = tl.program_id(0) // blocks
    scalars = (
        batch,
        length,
        mask_batch_stride,
        mask_head_stride,
        mask_query_stride,
        mask_key_stride,
        threshold,
    )
    plane = find_plane(index, starts, origins, key_bias, key_extents, mask, seed, scalars, spec)
    key = tl.program_id(0) % blocks * spec.block_keys
    layout = (starts, batch, length, rows_read)
    clear_spare_rows(grad_qkv, KEY, 3, key, spec.block_keys, layout, plane, spec)
    clear_spare_rows(grad_qkv, VALUE, 3, key, spec.block_keys, layout, plane, spec)
    if partials is not None:
        # A key bias moves all of a query's scores alike, so its gradient is exactly zero.
        _store_zero_partials(partials, index // spec.heads, key, length, KEY, spec.block_keys, 0, plane, spec)
    if key >= plane.length:
        if partials is not None:
            _store_zero_partials(
                partials, index // spec.heads, key, length, VALUE, spec.block_keys, 0, plane, spec
            )
        return

    k = load_head(qkv, KEY, 3, key, spec.block_keys, plane, spec)
    v = load_head(qkv, VALUE, 3, key, spec.block_keys, plane, spec)
    zeros = tl.zeros((spec.block_keys, spec.block_head), tl.float32)
    grads = (zeros, zeros)
    sources = (qkv, grad_context, stats, expectations)
    step: tl.constexpr = spec.block_queries
    end = tl.where((key < plane.end_key) & (key + spec.block_keys > plane.first_key), plane.length, 0)
    first = tl.cdiv(key + spec.block_keys, step) * step if spec.causal else 0
    middle = tl.maximum(first, end // step * step)
    if spec.key_bias and not spec.mask:
        # A key's gradients depend on no other key's, so hidden ones can be summed as if visible, and zeroed.
        bias = tl.load(plane.key_bias + key + tl.arange(0, spec.block_keys))
        hidden = bias == MINUS_INFINITY
        middle = tl.where(tl.max(tl.where(hidden | (bias == 0), 0, 1), 0) == 0, middle, first)
    # Unless there is only one pipelined loop, and it comes first, ptxas runs the products one at a time.
    grads = _sum_over_queries(grads, k, v, sources, key, first, middle, False, spec.mask, plane, spec)
    if spec.causal:
        diagonal = key // step * step
        grads = _sum_over_queries(
            grads, k, v, sources, key, diagonal, tl.minimum(first, end), True, True, plane, spec
        )
    masked: tl.constexpr = spec.biased or spec.causal
    grad_k, grad_v = _sum_over_queries(grads, k, v, sources, key, middle, end, True, masked, plane, spec)

    if spec.key_bias and not spec.mask:
        grad_k, grad_v = tl.where(hidden[:, None], 0.0, grad_k), tl.where(hidden[:, None], 0.0, grad_v)
    grad_k *= tl.where(plane.length > 1, spec.scale * keep_scale, 0.0)  # as for the queries
    store_head(grad_qkv, KEY, 3, key, grad_k, plane, spec)
    grad_v *= keep_scale
    store_head(grad_qkv, VALUE, 3, key, grad_v, plane, spec)
    if partials is not None:
        real = (key + tl.arange(0, spec.block_keys) < plane.length)[:, None]
        _store_partials(
            partials, index // spec.heads, key, length, VALUE, tl.where(real, grad_v, 0.0), plane, spec
        )


def attention_backward(
    plan: Planner,
    qkv: Slot,
    attention: Attention,
    context: Slot,
    stats: Slot,
    grad_context: Slot,
    grad_qkv: Slot,
    want_partials: bool,
) -> tuple[Slot, Slot | None]:
    """Fill `grad_qkv`. Returns the expectations that `mask_gradient` takes, and column partial sums."""
    shared = AttentionArguments(plan, qkv, attention)
    batch, length = attention.sequences[:2]
    scalars = (attention.sequences.rows_read,)
    by_queries, by_keys = shared.by_queries, shared.by_keys
    expectations = plan.empty((shared.planes, stats.shape[1]), plan.float32)
    partials = None
    if want_partials:
        partials = plan.empty((batch * cdiv(length, by_keys.partial_rows), qkv.shape[-1]), plan.float32)
    common = (grad_context, stats, expectations, grad_qkv, partials)
    programs = shared.planes * cdiv(length, by_queries.block_queries)
    shared.launch(_attention_backward_queries_kernel, by_queries, programs, (context, *common), scalars)
    programs = shared.planes * cdiv(length, by_keys.block_keys)
    shared.launch(_attention_backward_keys_kernel, by_keys, programs, common, scalars)
    return expectations, partials
