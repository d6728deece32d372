"""Attention forward in Gluon. Each step starts a tile's scores and the weighing of the tile before it."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma_wait

from fusedlayers.backends.triton.attention.hopper.softmax import Softmax, after_dropout, first_tile, next_tile
from fusedlayers.backends.triton.attention.hopper.tiles import (
    await_fetches,
    await_products,
    buffer_at,
    buffers,
    fetch,
    scale_rows,
    start_pair_products,
    start_weighted,
    store_rows,
    zero_tile,
)
from fusedlayers.backends.triton.attention.planes import (
    Plane,
    context_head,
    find_heads,
    find_plane,
    spare_rows,
)
from fusedlayers.backends.triton.attention.remainders import remainders_of
from fusedlayers.backends.triton.attention.scores import Place, finish_softmax, key_ranges
from fusedlayers.backends.triton.gluon_kernels import GluonKernel, product_layout


@gluon.jit
def _fetch_step(
    rings: gl.tuple,
    heads: gl.tuple,
    slot: gl.tensor,
    key: gl.tensor,
    end: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> None:
    """A step reads its own keys and the values of the step before."""
    fetch(buffer_at(rings[0], slot), heads[0], key, end, plane, spec)
    fetch(buffer_at(rings[1], slot), heads[1], key - spec.block_keys, end, plane, spec)
    async_copy.commit_group()


@gluon.jit
def _place(query: gl.tensor, key: gl.tensor, spec: gl.constexpr) -> Place:
    layout: gl.constexpr = product_layout(spec.block_keys, spec.warps)
    down = gl.arange(0, spec.block_queries, gl.SliceLayout(1, layout))
    return Place(query, key, down, gl.arange(0, spec.block_keys, gl.SliceLayout(0, layout)))


@gluon.jit
def _sum_over_keys(
    state: Softmax,
    slot: gl.tensor,
    sources: gl.tuple,
    query: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    masked: gl.constexpr,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    q, rings, heads, last = sources
    step: gl.constexpr = spec.block_keys
    for key in range(first, end, step):
        rounded = state.weights.to(q[0].dtype)  # carried around the loop in 16 bits, they would cost shuffles
        await_fetches(spec.stages - 2)
        pending = start_pair_products(q, buffer_at(rings[0], slot), spec)  # [queries, keys]
        sums = start_weighted(state.context, rounded, buffer_at(rings[1], slot), spec)
        spent = tl.where(slot == 0, spec.stages - 1, slot - 1)
        _fetch_step(rings, heads, spent, key + (spec.stages - 1) * step, last, plane, spec)
        products, place = warpgroup_mma_wait(0, (pending,)), _place(query, key, spec)
        state = Softmax(await_products(sums), state.weights, state.peak, state.totals)
        state = after_dropout(next_tile(state, products, place, masked, plane, spec), place, plane, spec)
        slot = tl.where(slot == spec.stages - 1, 0, slot + 1)
    return state, slot


@GluonKernel
def hopper_attention_forward_kernel(
    out: gl.tensor,
    stats: gl.tensor,
    remainders: gl.tensor,
    live: gl.tensor,
    q_matrix: gl.tensor,
    k_matrix: gl.tensor,
    v_matrix: gl.tensor,
    cu_seqlens: gl.tensor,
    origins: gl.tensor,
    key_bias: gl.tensor,
    key_extents: gl.tensor,
    mask: gl.tensor,
    seed: gl.tensor,
    rows_in_use: gl.int32,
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
    blocks = gl.cdiv(length, spec.block_queries)
    strides = mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride
    scalars = (batch, length) + strides + (threshold, site)  # noqa: RUF005
    plane = find_plane(
        gl.program_id(0) // blocks, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec
    )
    query = (blocks - 1 - gl.program_id(0) % blocks) * spec.block_queries
    out_head = context_head(out, plane, spec)
    context = zero_tile(spec.block_queries, spec)  # [queries, head size]
    if spec.packed:
        grid = (cu_seqlens, batch, length, rows_in_use)
        first_spare, end_spare, stride = spare_rows(query, spec.block_queries, grid, live, plane, spec)
        first_row = plane.first_row.to(gl.int32)
        for row in range(first_spare - first_row, end_spare - first_row, stride):
            store_rows(out_head, row, end_spare - first_row, context, plane, spec)
    if query >= plane.length:
        return

    q_head, k_head, v_head = find_heads(
        q_matrix, k_matrix, v_matrix, spec.qkv, plane.column, plane.key_column
    )
    first, middle, end = key_ranges(query, plane, spec)
    step: gl.constexpr = spec.block_keys
    last = gl.minimum(plane.length, gl.cdiv(end, step) * step)  # no tile needs the keys from here on
    dtype: gl.constexpr = q_matrix.dtype.element_ty
    q = buffer_at(buffers(1, spec.block_queries, spec.head_parts, dtype), 0)
    rings = (
        buffers(spec.stages, step, spec.head_parts, dtype),
        buffers(spec.stages, step, spec.head_parts, dtype),
    )
    fetch(q, q_head, query, plane.length, plane, spec)
    fetch(buffer_at(rings[0], 0), k_head, first, last, plane, spec)
    async_copy.commit_group()
    for ahead in gl.static_range(1, spec.stages):
        _fetch_step(rings, (k_head, v_head), ahead, first + ahead * step, last, plane, spec)

    await_fetches(spec.stages - 1)
    products = warpgroup_mma_wait(0, (start_pair_products(q, buffer_at(rings[0], 0), spec),))
    place = _place(query, first, spec)
    if spec.masks_every_tile:
        weights, peak, totals = first_tile(products, place, True, plane, spec)
    elif first < middle:
        weights, peak, totals = first_tile(products, place, False, plane, spec)
    else:
        weights, peak, totals = first_tile(products, place, True, plane, spec)
    state = after_dropout(Softmax(context, weights, peak, totals), place, plane, spec)
    slot, sources = gl.to_tensor(1), (q, rings, (k_head, v_head), last)
    if not spec.masks_every_tile:
        state, slot = _sum_over_keys(state, slot, sources, query, first + step, middle, False, plane, spec)
    middle = gl.maximum(first + step, middle)
    state, slot = _sum_over_keys(state, slot, sources, query, middle, end, True, plane, spec)

    await_fetches(0)
    sums = start_weighted(state.context, state.weights.to(dtype), buffer_at(rings[1], slot), spec)
    total = gl.convert_layout(gl.sum(state.totals, 1), state.peak.type.layout, assert_trivial=True)
    total = finish_softmax(stats, query + place.query_offsets, state.peak, total, plane, spec)
    context = scale_rows(await_products(sums), keep_scale / total)
    tl.debug_barrier()  # the rows pass through shared memory that another warp's product may still read
    store_rows(out_head, query, plane.length, context, plane, spec)
    if remainders is not None:
        lost = remainders_of(context, dtype)
        store_rows(context_head(remainders, plane, spec), query, plane.length, lost, plane, spec)
