"""The two warp groups of the one-pass backward that each hold a slab's dK and dV in registers."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from fusedlayers.backends.triton.attention.hopper.rings import await_filled, await_free, fill, free
from fusedlayers.backends.triton.attention.hopper.tiles import (
    await_products,
    buffer_at,
    in_registers,
    start_pair_products,
    start_weighted,
    zero_tile,
)
from fusedlayers.backends.triton.attention.hopper.work import (
    EXPECTED,
    LOG_SUM,
    LOG_SUM_PAST_PEAK,
    PEAK,
    SLAB,
    Block,
    Call,
    Shared,
    await_block,
    plane_at,
    store_gradient,
)
from fusedlayers.backends.triton.attention.partials import KEY, VALUE
from fusedlayers.backends.triton.attention.parts import scale_parts
from fusedlayers.backends.triton.attention.planes import Plane, find_heads
from fusedlayers.backends.triton.attention.scores import (
    MINUS_INFINITY,
    Place,
    drop_weights,
    key_major_gradients,
    mask_entries,
    probabilities,
    query_range,
    unless_lone_key,
)
from fusedlayers.backends.triton.gluon_kernels import product_layout


@gluon.jit
def _weights(
    products: gl.tensor,
    statistics: gl.tuple,
    place: Place,
    entries: gl.tensor,
    masked: gl.constexpr,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tensor:
    """Queries past the end have zeros for statistics and gradients, so any finite weight serves them."""
    layout: gl.constexpr = place.query_offsets.type.layout
    if masked and spec.biased:
        real = place.query + place.query_offsets < plane.length
        peak = statistics[PEAK].load(layout)
        log_sum = gl.where(real, statistics[LOG_SUM_PAST_PEAK].load(layout), -MINUS_INFINITY)
    else:
        log_sum = statistics[LOG_SUM].load(layout)
        peak = gl.zeros_like(log_sum)
    return probabilities(products, (peak, log_sum), place, True, masked, plane, spec, entries)


@gluon.jit
def _start_tile(
    grads: gl.tuple,
    resident: gl.tuple,
    shared: Shared,
    slot: gl.tensor,
    query: gl.tensor,
    key: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    """dK and dV, whose products are still running, and the gradient of the tile's scores."""
    grad_k, grad_v = grads  # [keys, head size]
    q, grad = buffer_at(shared.q, slot), buffer_at(shared.grad, slot)
    statistics = buffer_at(shared.statistics, slot)
    products = start_pair_products(resident[0], q, spec)
    grad_weights = start_pair_products(resident[1], grad, spec)
    layout: gl.constexpr = product_layout(spec.block_queries, spec.warps)
    across = gl.arange(0, spec.block_queries, gl.SliceLayout(0, layout))
    place = Place(query, key, across, gl.arange(0, SLAB, gl.SliceLayout(1, layout)))
    if spec.one_pass.fetches_mask:
        entries = shared.mask[0].index(2 * slot + key // SLAB % 2).permute((1, 0)).load(layout)
    elif spec.mask:  # before the wait, which then hides some of the loads' latency
        entries = mask_entries(place, True, plane, spec)
    else:
        entries = None
    products = warpgroup_mma_wait(len(q), (products,))  # [keys, queries]
    plain = (key >= plane.first_key) & (key + SLAB <= plane.end_unbiased)
    if spec.causal:
        plain &= key < query
    if spec.masks_every_tile:
        weights = _weights(products, statistics, place, entries, True, plane, spec)
    elif plain:
        weights = _weights(products, statistics, place, entries, False, plane, spec)
    else:
        weights = _weights(products, statistics, place, entries, True, plane, spec)
    if spec.dropout:  # starting dV first would keep a third tile in registers
        grad_weights = warpgroup_mma_wait(0, (grad_weights,))
        dropped = drop_weights(weights, place, True, plane, spec)
    else:
        dropped, grad_v = weights, start_weighted(grad_v, weights.to(q[0].dtype), grad, spec)
        grad_weights = warpgroup_mma_wait(len(q), (grad_weights,))
    expected = statistics[EXPECTED].load(across.type.layout)
    grad_scores = key_major_gradients(weights, dropped, grad_weights, expected, spec).to(q[0].dtype)
    if spec.dropout:
        grad_v = start_weighted(grad_v, dropped.to(q[0].dtype), grad, spec)
    return start_weighted(grad_k, grad_scores, q, spec), grad_v, grad_scores


@gluon.jit
def _store_scores(
    shared: Shared, slab: gl.constexpr, grad_scores: gl.tensor, position: gl.tensor
) -> gl.tuple:
    slot, position = await_free(shared.scores, position)
    shared.grad_scores.index(2 * slot + slab).store(grad_scores)
    return slot, position


@gluon.jit
def _sum_over_queries(
    grads: gl.tuple,
    resident: gl.tuple,
    positions: gl.tuple,
    shared: Shared,
    slab: gl.constexpr,
    block_key: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    reading, writing = positions
    key = block_key + slab * SLAB
    first, end = query_range(block_key, plane, spec)
    for query in tl.range(first, end, spec.block_queries, disable_licm=True):  # hoisted values would spill
        slot, reading = await_filled(shared.queries, reading)
        grad_k, grad_v, grad_scores = _start_tile(grads, resident, shared, slot, query, key, plane, spec)
        written, writing = _store_scores(shared, slab, grad_scores, writing)
        grads = await_products(grad_k), await_products(grad_v)
        fence_async_shared()  # before that wait, it crashes ptxas
        fill(shared.scores, written)
        mbarrier.arrive(shared.queries.freed.index(slot))
    return grads, (reading, writing)


@gluon.jit
def _skip_queries(
    positions: gl.tuple,
    shared: Shared,
    slab: gl.constexpr,
    block_key: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    """For a slab that lies past the last visible key."""
    reading, writing = positions
    layout: gl.constexpr = product_layout(spec.block_queries, spec.warps)
    first, end = query_range(block_key, plane, spec)
    for _step in range(gl.cdiv(end - first, spec.block_queries)):
        slot, reading = await_filled(shared.queries, reading)
        zeros = gl.full([SLAB, spec.block_queries], 0.0, shared.grad_scores.dtype, layout)
        written, writing = _store_scores(shared, slab, zeros, writing)
        fence_async_shared()
        fill(shared.scores, written)
        mbarrier.arrive(shared.queries.freed.index(slot))
    return reading, writing


@gluon.jit
def _take_slab(
    block: Block,
    positions: gl.tuple,
    slab: gl.constexpr,
    shared: Shared,
    call: Call,
    targets: gl.tuple,
    spec: gl.constexpr,
) -> gl.tuple:
    matrices, partials, keep_scale = targets
    plane, block_key, slot = plane_at(call, block.index, spec), block.key, block.slot
    key = block_key + slab * SLAB
    grads = zero_tile(SLAB, spec), zero_tile(SLAB, spec)
    if key < plane.end_key:
        k, v = buffer_at(shared.k, 2 * slot + slab), buffer_at(shared.v, 2 * slot + slab)
        if spec.one_pass.holds_keys:
            k = in_registers(k, spec)
        grads, positions = _sum_over_queries(grads, (k, v), positions, shared, slab, block_key, plane, spec)
    else:
        positions = _skip_queries(positions, shared, slab, block_key, plane, spec)
    free(shared.keys, slot)

    if key < plane.length:  # each query head has columns of its own; see `groups.py`
        _, grad_k_head, grad_v_head = find_heads(
            matrices[0], matrices[1], matrices[2], spec.grad_qkv, plane.column, plane.column
        )
        sums = (partials if spec.group == 1 else None, call.length)
        factor = unless_lone_key(spec.scale * keep_scale, plane.length, spec)
        store_gradient(grad_k_head, key, scale_parts(grads[0], factor), sums, KEY, plane, spec)
        store_gradient(grad_v_head, key, scale_parts(grads[1], keep_scale), sums, VALUE, plane, spec)
    return positions


@gluon.jit
def sum_key_gradients(
    slab: gl.constexpr, shared: Shared, call: Call, targets: gl.tuple, spec: gl.constexpr
) -> None:
    positions = gl.to_tensor(0), gl.to_tensor(0)
    block, keys_position = await_block(shared, gl.to_tensor(0))
    while block.index >= 0:
        positions = _take_slab(block, positions, slab, shared, call, targets, spec)
        block, keys_position = await_block(shared, keys_position)
