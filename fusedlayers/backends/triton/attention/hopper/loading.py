"""The warp group of the one-pass backward that draws tickets, and fetches their keys and queries."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fusedlayers.backends.triton.attention.hopper.rings import await_free, fill, fill_once_fetched
from fusedlayers.backends.triton.attention.hopper.tiles import buffer_at, copy_to_shared, fetch, row_layout
from fusedlayers.backends.triton.attention.hopper.work import (
    EXPECTED,
    SLAB,
    Call,
    Shared,
    one_value,
    plane_at,
)
from fusedlayers.backends.triton.attention.planes import Plane, context_head, find_heads
from fusedlayers.backends.triton.attention.scores import query_range


@gluon.jit
def _block_of(ticket: gl.tensor, planes: gl.tensor, blocks: gl.tensor, cohort: gl.tensor) -> gl.tuple:
    """A plane, and a block of its keys.

    The planes of a cohort alternate. That starts a block well after the one that it waits for, yet soon
    enough to find its queries and sums in the L2 cache.
    """
    first = ticket // (cohort * blocks) * cohort
    members, rest = gl.minimum(cohort, planes - first), ticket - first * blocks
    return first + rest % members, blocks - 1 - rest // members


@gluon.jit
def _announce(shared: Shared, index: gl.tensor, key: gl.tensor, position: gl.tensor) -> gl.tuple:
    slot, position = await_free(shared.keys, position)
    zero = gl.full([1], 0, gl.int32, one_value())
    shared.blocks.index(2 * slot).store(zero + index)
    shared.blocks.index(2 * slot + 1).store(zero + key)
    fill(shared.keys, slot)
    return slot, position


@gluon.jit
def _fetch_mask(
    tiles: gl.shared_memory_descriptor,
    slot: gl.tensor,
    query: gl.tensor,
    key: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> None:
    layout: gl.constexpr = row_layout(SLAB, spec.warps)
    down = gl.arange(0, spec.block_queries, gl.SliceLayout(1, layout))[:, None]
    across = gl.arange(0, SLAB, gl.SliceLayout(0, layout))[None, :]
    for slab in tl.range(2, disable_licm=True):
        first = key + slab * SLAB
        pointers = plane.mask + (query + down) * plane.mask_query_stride + (first + across)
        inside = (down < plane.length - query) & (across < plane.length - first)
        copy_to_shared(tiles.index(2 * slot + slab), pointers, inside)


@gluon.jit
def _fetch_queries(
    shared: Shared, sources: gl.tuple, key: gl.tensor, position: gl.tensor, plane: Plane, spec: gl.constexpr
) -> gl.tensor:
    matrices, grad_context, stats, expectations = sources
    q_head, _, _ = find_heads(matrices[0], matrices[1], matrices[2], spec.qkv, plane.column, plane.key_column)
    index, rows = plane.index.to(gl.int64), shared.statistics
    first, end = query_range(key, plane, spec)
    for query in range(first, end, spec.block_queries):
        slot, position = await_free(shared.queries, position)
        fetch(buffer_at(shared.q, slot), q_head, query, end, plane, spec)
        fetch(buffer_at(shared.grad, slot), context_head(grad_context, plane, spec), query, end, plane, spec)
        queries = query + gl.arange(0, spec.block_queries, one_value())
        source = expectations + index * plane.stats_stride
        copy_to_shared(rows[EXPECTED].index(slot), source + queries, queries < end)
        for row in gl.static_range(1, len(rows)):
            source = stats + (index * (len(rows) - 1) + row - 1) * plane.stats_stride
            copy_to_shared(rows[row].index(slot), source + queries, queries < end)
        if spec.one_pass.fetches_mask:
            _fetch_mask(shared.mask[0], slot, query, key, plane, spec)
        fill_once_fetched(shared.queries, slot)
    return position


@gluon.jit
def load_blocks(
    shared: Shared, call: Call, sources: gl.tuple, counter: gl.tensor, cohort: gl.tensor, spec: gl.constexpr
) -> None:
    matrices = sources[0]
    keys_position, queries_position = 0, 0
    ticket = gl.atomic_add(counter, 1, sem="relaxed")
    planes, blocks = call.batch * spec.heads, gl.cdiv(call.length, spec.block_keys)
    while ticket < planes * blocks:
        index, block = _block_of(ticket, planes, blocks, cohort)
        plane, key = plane_at(call, index, spec), block * spec.block_keys
        if key < plane.length:
            slot, keys_position = _announce(shared, plane.index, key, keys_position)
            _, k_head, v_head = find_heads(
                matrices[0], matrices[1], matrices[2], spec.qkv, plane.column, plane.key_column
            )
            for slab in tl.range(2, disable_licm=True):
                start = key + slab * SLAB
                fetch(buffer_at(shared.k, 2 * slot + slab), k_head, start, plane.length, plane, spec)
                fetch(buffer_at(shared.v, 2 * slot + slab), v_head, start, plane.length, plane, spec)
            fill_once_fetched(shared.keys, slot)
            queries_position = _fetch_queries(shared, sources, key, queries_position, plane, spec)
        ticket = gl.atomic_add(counter, 1, sem="relaxed")
    slot, keys_position = _announce(shared, -1, 0, keys_position)
    fill_once_fetched(shared.keys, slot)
    async_copy.commit_group()
    async_copy.wait_group(0)
