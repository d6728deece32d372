"""Attention backward in one pass: five products for each tile of scores, where two passes take seven.

A program owns a block of keys, and holds their dK and dV in registers as it goes through the queries. Its
share of each tile of dQ is added in turn (`turns.py`). A block is one or two *slabs* of keys, which use the
same registers for their scores. A small kernel runs first, and prepares each block of queries.

It has no dropout, causal mask, full mask or grouped keys. Two passes serve those (`choice.py`).
"""

import dataclasses

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.triton.attention.hopper.tiles import (
    GluonKernel,
    await_fetches,
    await_products,
    buffer_at,
    buffers,
    copy_to_shared,
    fetch,
    product_layout,
    start_pair_products,
    start_weighted,
    store_rows,
    zero_tile,
)
from fusedlayers.backends.triton.attention.hopper.turns import (
    add_to_sum,
    await_turn,
    draw_work,
    finished_sum,
    first_tile,
    pass_turn,
)
from fusedlayers.backends.triton.attention.partials import (
    KEY,
    QUERY,
    VALUE,
    partial_sums_at,
    store_zero_partials,
)
from fusedlayers.backends.triton.attention.parts import row_products, scale_parts, zero_parts
from fusedlayers.backends.triton.attention.planes import (
    Head,
    Plane,
    clear_spare_rows,
    context_head,
    find_heads,
    find_plane,
    load_head,
    part_size,
    store_head,
)
from fusedlayers.backends.triton.attention.scores import (
    MINUS_INFINITY,
    Place,
    key_major_gradients,
    key_ranges,
    probabilities,
    query_range,
    store_statistic,
    unless_lone_key,
)
from fusedlayers.backends.triton.attention.spec import AttentionArguments, AttentionSpec
from fusedlayers.backends.triton.launch import Kernel, cdiv
from fusedlayers.runtime.planner import Slot
from fusedlayers.runtime.sizes import larger

# The planes of a cohort (`draw_work`) have about this many tokens, whose rows and sums fit the L2 cache.
_COHORT_TOKENS = 49152

# The statistics of a block of queries in shared memory. The last two are there only under a key bias.
_EXPECTED, _LOG_SUM, _PEAK, _LOG_SUM_PAST_PEAK = (gl.constexpr(row) for row in range(4))


@Kernel
def _prepare_queries_kernel(
    context: tl.tensor,
    grad_context: tl.tensor,
    expectations: tl.tensor,
    counters: tl.tensor,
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
    """Computes the expectations, resets the counters, and zeroes all that no block of keys will write."""
    block: tl.constexpr = spec.block_queries
    blocks = tl.cdiv(length, block)
    index, query = tl.program_id(0) // blocks, tl.program_id(0) % blocks * block
    scalars = (batch, length, 0, 0, 0, 0, threshold, site)
    plane = find_plane(index, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec)
    grad_heads = find_heads(
        grad_q_matrix, grad_k_matrix, grad_v_matrix, spec.grad_qkv, plane.column, plane.key_column
    )
    if tl.program_id(0) == 0:
        tl.store(counters, 0)
    for gradient in tl.static_range(3):
        grid = (cu_seqlens, batch, length, rows_in_use)
        clear_spare_rows(grad_heads[gradient], query, block, grid, live, plane, spec)
        if partials is not None:
            store_zero_partials(partials, query, length, gradient, block, 0, plane, spec)
    if query >= plane.length:
        return

    grad = load_head(context_head(grad_context, plane, spec), query, block, plane, spec)
    out = load_head(context_head(context, plane, spec), query, block, plane, spec)
    store_statistic(expectations, index, query + tl.arange(0, block), row_products(out, grad), plane)
    tl.store(counters + 1 + first_tile(length, plane, spec) + query // block, 0)
    first, _, end = key_ranges(query, plane, spec)
    if first >= end:
        store_head(grad_heads[0], query, zero_parts(block, spec), plane, spec)


@gluon.jit
def _fetch_queries(
    rings: gl.tuple,
    sources: gl.tuple,
    slot: gl.tensor,
    query: gl.tensor,
    end: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> None:
    q_head, grad_head, stats, expectations = sources
    fetch(buffer_at(rings[0], slot), q_head, query, end, plane, spec)
    fetch(buffer_at(rings[1], slot), grad_head, query, end, plane, spec)
    queries = query + gl.arange(0, spec.block_queries, gl.BlockedLayout([1], [32], [spec.warps], [0]))
    index, rows = plane.index.to(gl.int64), rings[2]
    copy_to_shared(
        rows[_EXPECTED].index(slot), expectations + index * plane.stats_stride + queries, queries < end
    )
    for row in gl.static_range(1, len(rows)):
        source = stats + (index * (len(rows) - 1) + row - 1) * plane.stats_stride
        copy_to_shared(rows[row].index(slot), source + queries, queries < end)
    async_copy.commit_group()


@gluon.jit
def _weights(
    products: gl.tensor,
    statistics: gl.tuple,
    place: Place,
    masked: gl.constexpr,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tensor:
    """Queries past the end have zeros for statistics and gradients, so any finite weight serves them."""
    layout: gl.constexpr = place.query_offsets.type.layout
    if masked and spec.biased:
        real = place.query + place.query_offsets < plane.length
        peak = statistics[_PEAK].load(layout)
        log_sum = gl.where(real, statistics[_LOG_SUM_PAST_PEAK].load(layout), -MINUS_INFINITY)
    else:
        log_sum = statistics[_LOG_SUM].load(layout)
        peak = gl.zeros_like(log_sum)
    return probabilities(products, (peak, log_sum), place, True, masked, plane, spec)


@gluon.jit
def _add_slab(
    grads: gl.tuple,
    slab: gl.tuple,
    streamed: gl.tuple,
    started: gl.tuple,
    query: gl.tensor,
    key: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    """Starts to add to a slab's dK and dV, and leaves its scores' gradient in shared memory."""
    grad_k, grad_v = grads  # [keys, head size]
    q, grad, statistics = streamed
    products = warpgroup_mma_wait(len(q), (started[0],))  # [keys, queries]
    layout: gl.constexpr = products.type.layout
    keys: gl.constexpr = products.shape[0]
    across = gl.arange(0, spec.block_queries, gl.SliceLayout(0, layout))
    place = Place(query, key, across, gl.arange(0, keys, gl.SliceLayout(1, layout)))
    plain = (key >= plane.first_key) & (key + keys <= plane.end_unbiased)
    if spec.masks_every_tile:
        weights = _weights(products, statistics, place, True, plane, spec)
    elif plain:
        weights = _weights(products, statistics, place, False, plane, spec)
    else:
        weights = _weights(products, statistics, place, True, plane, spec)
    grad_v = start_weighted(grad_v, weights.to(q[0].dtype), grad, spec)
    grad_weights = warpgroup_mma_wait(len(q), (started[1],))
    expected = statistics[_EXPECTED].load(across.type.layout)
    grad_scores = key_major_gradients(weights, weights, grad_weights, expected, spec).to(q[0].dtype)
    grad_k = start_weighted(grad_k, grad_scores, q, spec)
    slab[2].store(grad_scores)
    return grad_k, grad_v


@gluon.jit
def _start_slab(slab: gl.tuple, streamed: gl.tuple, spec: gl.constexpr) -> gl.tuple:
    return start_pair_products(slab[0], streamed[0], spec), start_pair_products(slab[1], streamed[1], spec)


@gluon.jit
def _await_slab(grads: gl.tuple) -> gl.tuple:
    return await_products(0, grads[0]), await_products(0, grads[1])


@gluon.jit
def _add_second_slab(
    grads: gl.tuple,
    slab: gl.tuple,
    streamed: gl.tuple,
    query: gl.tensor,
    key: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    """Skips a slab past the last visible key.

    The first slab must never be skipped: Triton 3.6's ptxas reuses its products' descriptors here, even on a
    path that did not compute them.
    """
    shape: gl.constexpr = slab[2].shape
    if key < plane.end_key:
        started = _start_slab(slab, streamed, spec)
        grads = _await_slab(_add_slab(grads, slab, streamed, started, query, key, plane, spec))
    else:
        slab[2].store(gl.full(shape, 0.0, slab[2].dtype, product_layout(shape[0], shape[1], spec.warps)))
    return grads


@gluon.jit
def _start_grad_q(slabs: gl.tuple, spec: gl.constexpr) -> gl.tuple:
    zeros = zero_tile(spec.block_queries, spec)
    parts: gl.tuple = ()
    for part in gl.static_range(len(zeros)):
        total = zeros[part]
        for slab in gl.static_range(len(slabs)):
            grad_scores = slabs[slab][2].permute((1, 0))  # [queries, keys]
            total = warpgroup_mma(grad_scores, slabs[slab][0][part], total, use_acc=slab > 0, is_async=True)
        parts += (total,)
    return parts


@gluon.jit
def _store_gradient(
    head: Head,
    start: gl.tensor,
    tile: gl.tuple,
    sums: gl.tuple,
    gradient: gl.constexpr,
    plane: Plane,
    spec: gl.constexpr,
) -> None:
    """`tile` is zero past the sequence's end. `sums` holds the partial sums and the padded length."""
    store_rows(head, start, plane.length, tile, plane, spec)
    if sums[0] is not None and gradient != KEY:
        base = partial_sums_at(sums[0], start, sums[1], gradient, plane, spec)
        for part in gl.static_range(len(tile)):
            total = gl.sum(tile[part], 0)
            columns = gl.arange(0, total.shape[0], total.type.layout)
            inside = columns < part_size(part, spec.head_size, spec.head_parts)
            gl.store(base + part * spec.head_parts[0] + columns, total, inside)


@gluon.jit
def _sum_over_queries(
    grads: gl.tuple,
    slabs: gl.tuple,
    rings: gl.tuple,
    sources: gl.tuple,
    targets: gl.tuple,
    key: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    """Returns each slab's dK and dV, and adds the block's share to dQ."""
    grad_q_head, counters, running_sums, sums, factor = targets
    step: gl.constexpr = spec.block_queries
    first, end = query_range(key, plane, spec)
    _fetch_queries(rings, sources, 0, first, end, plane, spec)
    tile = first_tile(sums[1], plane, spec) + first // step
    slot, owes_turn = 0, False
    for query in tl.range(first, end, step, disable_licm=True):
        await_fetches(0)
        streamed = buffer_at(rings[0], slot), buffer_at(rings[1], slot), buffer_at(rings[2], slot)
        started = _start_slab(slabs[0], streamed, spec)
        _fetch_queries(rings, sources, 1 - slot, query + step, end, plane, spec)
        first_slab = _add_slab(grads[0], slabs[0], streamed, started, query, key, plane, spec)
        if owes_turn:  # only now, so that the tensor cores are busy while the additions reach memory
            pass_turn(counters + tile - 1)
        pending: gl.tuple = (first_slab,)
        if len(slabs) == 2:
            second_key = key + spec.block_keys // 2
            pending = (_await_slab(first_slab),)
            pending += (_add_second_slab(grads[1], slabs[1], streamed, query, second_key, plane, spec),)
        fence_async_shared()
        tl.debug_barrier()
        grad_q = _start_grad_q(slabs, spec)  # [queries, head size]

        first_key, _, end_key = key_ranges(query, plane, spec)
        turn = (end_key - 1) // spec.block_keys - key // spec.block_keys
        if turn > 0:
            await_turn(counters + tile, turn)
        grad_q = await_products(0, grad_q)
        finished: gl.tuple = ()
        for slab in gl.static_range(len(slabs)):
            finished += (_await_slab(pending[slab]),)
        grads = finished
        running = running_sums + tile.to(gl.int64) * (step * spec.block_head)
        owes_turn = key > first_key
        if owes_turn:
            add_to_sum(running, grad_q, turn)
        else:
            grad_q = scale_parts(finished_sum(running, grad_q, turn), factor)
            _store_gradient(grad_q_head, query, grad_q, sums, QUERY, plane, spec)
        slot, tile = 1 - slot, tile + 1
    await_fetches(0)
    if owes_turn:
        pass_turn(counters + tile - 1)
    return grads


@GluonKernel
def _hopper_attention_backward_kernel(
    grad_context: gl.tensor,
    stats: gl.tensor,
    expectations: gl.tensor,
    counters: gl.tensor,
    running_sums: gl.tensor,
    grad_q_matrix: gl.tensor,
    grad_k_matrix: gl.tensor,
    grad_v_matrix: gl.tensor,
    partials: gl.tensor,
    q_matrix: gl.tensor,
    k_matrix: gl.tensor,
    v_matrix: gl.tensor,
    cu_seqlens: gl.tensor,
    origins: gl.tensor,
    key_bias: gl.tensor,
    key_extents: gl.tensor,
    mask: gl.tensor,
    seed: gl.tensor,
    cohort: gl.int32,
    batch: gl.int32,
    length: gl.int32,
    mask_batch_stride: gl.int64,
    mask_head_stride: gl.int64,
    mask_query_stride: gl.int64,
    mask_key_stride: gl.int64,
    threshold: gl.uint32,
    keep_scale: gl.float32,
    site: gl.int32,
    spec: gl.constexpr,
) -> None:
    index, block = draw_work(counters, batch * spec.heads, gl.cdiv(length, spec.block_keys), cohort)
    key = block * spec.block_keys
    scalars = (batch, length, 0, 0, 0, 0, threshold, site)
    plane = find_plane(index, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec)
    if key >= plane.length:
        return

    q_head, k_head, v_head = find_heads(
        q_matrix, k_matrix, v_matrix, spec.qkv, plane.column, plane.key_column
    )
    slab_keys: gl.constexpr = 16 * spec.warps
    slabs: gl.tuple = ()  # each holds K, V and the gradient of a tile of scores, in shared memory
    grads: gl.tuple = ()
    for slab in gl.static_range(spec.block_keys // slab_keys):
        k = buffer_at(buffers(1, slab_keys, spec.head_parts, k_head), 0)
        v = buffer_at(buffers(1, slab_keys, spec.head_parts, v_head), 0)
        fetch(k, k_head, key + slab * slab_keys, plane.length, plane, spec)
        fetch(v, v_head, key + slab * slab_keys, plane.length, plane, spec)
        grad_scores = buffers(1, slab_keys, (spec.block_queries,), k_head)[0].index(0)
        slabs += ((k, v, grad_scores),)
        grads += ((zero_tile(slab_keys, spec), zero_tile(slab_keys, spec)),)
    statistics: gl.tuple = ()
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    for _row in gl.static_range(4 if spec.biased else 2):
        statistics += (gl.allocate_shared_memory(gl.float32, [2, spec.block_queries], unswizzled),)
    rings = (  # two blocks each of Q, the context's gradient and the statistics
        buffers(2, spec.block_queries, spec.head_parts, k_head),
        buffers(2, spec.block_queries, spec.head_parts, k_head),
        statistics,
    )

    grad_q_head, grad_k_head, grad_v_head = find_heads(
        grad_q_matrix, grad_k_matrix, grad_v_matrix, spec.grad_qkv, plane.column, plane.key_column
    )
    sums, factor = (partials, length), unless_lone_key(gl.to_tensor(spec.scale), plane.length, spec)
    sources = (q_head, context_head(grad_context, plane, spec), stats, expectations)
    targets = (grad_q_head, counters + 1, running_sums, sums, factor)
    grads = _sum_over_queries(grads, slabs, rings, sources, targets, key, plane, spec)
    for slab in gl.static_range(len(slabs)):
        start = key + slab * slab_keys
        if start < plane.length:
            _store_gradient(grad_k_head, start, scale_parts(grads[slab][0], factor), sums, KEY, plane, spec)
            _store_gradient(grad_v_head, start, grads[slab][1], sums, VALUE, plane, spec)


def launch_one_pass(
    shared: AttentionArguments,
    spec: AttentionSpec,
    sequences: Sequences,
    context: Slot,
    stats: Slot,
    grad_context: Slot,
    expectations: Slot,
    written: tuple[Slot | None, ...],
) -> None:
    """`written` holds the matrices of the three gradients, and the partial sums."""
    plan, batch, length = shared.plan, sequences.batch, sequences.length
    query_blocks = batch * cdiv(length, spec.block_queries)
    tiles = spec.heads * (sequences.rows.total // spec.block_queries + batch if spec.packed else query_blocks)
    counters = plan.empty((1 + tiles,), plan.int32)  # the tickets, then each tile's turns
    running_sums = plan.empty((tiles, spec.block_queries * spec.block_head), plan.float32)
    shared.launch(
        _prepare_queries_kernel,
        dataclasses.replace(spec, warps=4, stages=1, registers=0),
        spec.heads * query_blocks,
        (context, grad_context, expectations, counters, *written, shared.live_rows),
        (shared.rows_in_use,),
    )
    shared.launch(
        _hopper_attention_backward_kernel,
        spec,
        batch * spec.heads * cdiv(length, spec.block_keys),
        (grad_context, stats, expectations, counters, running_sums, *written),
        (larger(1, _COHORT_TOKENS // larger(1, length)),),
    )
