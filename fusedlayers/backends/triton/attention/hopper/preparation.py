"""The small kernel that runs before the one-pass backward."""

import triton.language as tl

from fusedlayers.backends.triton.attention.hopper.turns import first_tile
from fusedlayers.backends.triton.attention.partials import store_zero_partials
from fusedlayers.backends.triton.attention.parts import zero_parts
from fusedlayers.backends.triton.attention.planes import (
    clear_spare_rows,
    context_head,
    find_heads,
    find_plane,
    load_head,
    store_head,
)
from fusedlayers.backends.triton.attention.remainders import expected_gradients
from fusedlayers.backends.triton.attention.scores import key_ranges, store_statistic
from fusedlayers.backends.triton.launch import Kernel


@Kernel
def prepare_queries_kernel(
    context: tl.tensor,
    remainders: tl.tensor,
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
    expected = expected_gradients(context, remainders, grad, query, plane, spec) / tl.maximum(keep_scale, 1.0)
    store_statistic(expectations, index, query + tl.arange(0, block), expected, plane)
    tl.store(counters + 1 + first_tile(length, plane, spec) + query // block, 0)
    first, _, end = key_ranges(query, plane, spec)
    if first >= end:
        store_head(grad_heads[0], query, zero_parts(block, spec), plane, spec)
