"""Sums dK and dV over the query heads that share them, after the one-pass backward.

That kernel writes each query head's share apart, rounded as the stock layers round it. A program that went
through a whole group would save this pass, but its blocks are too long to spread evenly over the chip.
"""

import triton
import triton.language as tl

from fusedlayers.backends.triton.attention.partials import VALUE, store_partials
from fusedlayers.backends.triton.attention.parts import zero_parts
from fusedlayers.backends.triton.attention.planes import (
    Head,
    Plane,
    find_heads,
    find_plane,
    load_head,
    store_head,
)
from fusedlayers.backends.triton.launch import Kernel


@triton.jit
def _sum_of_group(shares: tl.tensor, key: tl.tensor, plane: Plane, spec: tl.constexpr) -> tl.tuple:
    total = zero_parts(spec.partial_rows, spec)
    for member in tl.range(spec.group, loop_unroll_factor=min(spec.group, 4)):
        head = Head(shares, 2 * spec.heads * spec.head_size, plane.column + member * spec.head_size)
        share = load_head(head, key, spec.partial_rows, plane, spec)
        parts: tl.tuple = ()
        for part in tl.static_range(len(share)):
            parts += (total[part] + share[part].to(tl.float32),)
        total = parts
    return total


@Kernel
def sum_groups_kernel(
    shares: tl.tensor,  # [rows, dK | dV], each as wide as Q
    grad_q_matrix: tl.tensor,
    grad_k_matrix: tl.tensor,
    grad_v_matrix: tl.tensor,
    partials: tl.tensor,
    cu_seqlens: tl.tensor,
    origins: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    spec: tl.constexpr,
) -> None:
    blocks = tl.cdiv(length, spec.partial_rows)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the latest shares are still in the L2 cache
    index, key = program // blocks * spec.group, program % blocks * spec.partial_rows
    plane = find_plane(
        index, cu_seqlens, origins, None, None, None, None, (batch, length, 0, 0, 0, 0, 0, 0), spec
    )
    if key >= plane.length:
        return
    _, grad_k_head, grad_v_head = find_heads(
        grad_q_matrix, grad_k_matrix, grad_v_matrix, spec.grad_qkv, plane.column, plane.key_column
    )
    grad_k = _sum_of_group(shares, key, plane, spec)
    grad_v = _sum_of_group(shares + spec.heads * spec.head_size, key, plane, spec)
    store_head(grad_k_head, key, grad_k, plane, spec)
    store_head(grad_v_head, key, grad_v, plane, spec)
    if partials is not None:
        store_partials(partials, key, length, VALUE, grad_v, plane, spec)
