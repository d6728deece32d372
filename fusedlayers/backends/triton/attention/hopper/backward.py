"""Attention backward in one pass: five products for each tile of scores, where two passes take seven.

A program stays on its multiprocessor, and takes one block of keys after another. For each it goes through the
queries, with four warp groups that pass tiles on through rings in shared memory:

- one fetches the keys and the queries (`loading.py`);
- two compute the scores' gradient, dK and dV, each for half of the keys (`key_gradients.py`);
- one adds the block's share to dQ (`query_gradients.py`), when its turn comes (`turns.py`).
"""

import dataclasses

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedlayers.backends.protocols.attention import Attended, Sequences
from fusedlayers.backends.triton.attention.hopper.choice import OnePassSpec
from fusedlayers.backends.triton.attention.hopper.groups import sum_groups_kernel
from fusedlayers.backends.triton.attention.hopper.key_gradients import sum_key_gradients
from fusedlayers.backends.triton.attention.hopper.loading import load_blocks
from fusedlayers.backends.triton.attention.hopper.preparation import prepare_queries_kernel
from fusedlayers.backends.triton.attention.hopper.query_gradients import sum_query_gradients
from fusedlayers.backends.triton.attention.hopper.rings import COPIERS, close_ring, open_ring
from fusedlayers.backends.triton.attention.hopper.tiles import buffers
from fusedlayers.backends.triton.attention.hopper.work import SLAB, Call, Shared
from fusedlayers.backends.triton.attention.spec import AttentionArguments
from fusedlayers.backends.triton.gluon_kernels import GluonKernel
from fusedlayers.backends.triton.launch import cdiv
from fusedlayers.runtime.planner import Slot
from fusedlayers.runtime.sizes import larger, smaller

# The planes of a cohort (`loading.py`) have about this many tokens, whose rows and sums fit the L2 cache.
_COHORT_TOKENS = 49152


@gluon.jit
def _allocate(dtype: gl.constexpr, mask: gl.tensor, spec: gl.constexpr) -> Shared:
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    statistics: gl.tuple = ()
    for _row in gl.static_range(4 if spec.biased else 2):
        statistics += (gl.allocate_shared_memory(gl.float32, [spec.stages, spec.block_queries], unswizzled),)
    mask_tiles: gl.tuple = ()
    if spec.one_pass.fetches_mask:
        element: gl.constexpr = mask.dtype.element_ty
        bits: gl.constexpr = element.primitive_bitwidth
        layout: gl.constexpr = gl.NVMMASharedLayout(SLAB * bits // 8, bits)
        mask_tiles += (
            gl.allocate_shared_memory(element, [2 * spec.stages, spec.block_queries, SLAB], layout),
        )
    return Shared(
        open_ring(2, COPIERS + 1, 3),
        gl.allocate_shared_memory(gl.int32, [4, 1], unswizzled),
        buffers(4, SLAB, spec.head_parts, dtype),
        buffers(4, SLAB, spec.head_parts, dtype),
        open_ring(spec.stages, COPIERS, 2),
        buffers(spec.stages, spec.block_queries, spec.head_parts, dtype),
        buffers(spec.stages, spec.block_queries, spec.head_parts, dtype),
        statistics,
        mask_tiles,
        open_ring(spec.one_pass.score_slots, 2, 1),
        buffers(2 * spec.one_pass.score_slots, SLAB, (spec.block_queries,), dtype)[0],
    )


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
    shared = _allocate(q_matrix.dtype.element_ty, mask, spec)
    strides = mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride
    tensors = cu_seqlens, origins, key_bias, key_extents, mask, seed
    call = Call(tensors, batch, length, strides, threshold, site)
    sources = (q_matrix, k_matrix, v_matrix), grad_context, stats, expectations
    targets = (grad_q_matrix, grad_k_matrix, grad_v_matrix), partials, keep_scale
    gl.warp_specialize(
        [
            (load_blocks, (shared, call, sources, counters, cohort, spec)),
            (sum_key_gradients, (0, shared, call, targets, spec)),
            (sum_key_gradients, (1, shared, call, targets, spec)),
            (sum_query_gradients, (shared, call, targets, (counters + 1, running_sums), spec)),
        ],
        [4, 4, 4],  # warps, and then registers, of all but the first
        [spec.one_pass.key_registers, spec.one_pass.key_registers, spec.one_pass.query_registers],
    )
    close_ring(shared.keys)
    close_ring(shared.queries)
    close_ring(shared.scores)


def launch_one_pass(
    shared: AttentionArguments,
    spec: OnePassSpec,
    sequences: Sequences,
    attended: Attended,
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
    cohort_tokens = _COHORT_TOKENS * 3 // 2 if spec.packed else _COHORT_TOKENS  # padding counts here
    small = dataclasses.replace(spec, warps=4, stages=1, registers=0)
    shared.launch(
        prepare_queries_kernel,
        small,
        spec.heads * query_blocks,
        (
            attended.context,
            attended.remainders,
            grad_context,
            expectations,
            counters,
            *written,
            shared.live_rows,
        ),
        (shared.rows_in_use,),
    )
    targets, shares = written, None
    if spec.group > 1:
        width = spec.heads * spec.head_size
        shares = plan.empty((sequences.rows.total, 2 * width), grad_context.dtype)
        targets = written[0], shares, None, written[3]
        spec = dataclasses.replace(spec, grad_qkv=(spec.grad_qkv[0], (2 * width, 0), (2 * width, width)))
    shared.launch(
        _hopper_attention_backward_kernel,
        spec,
        smaller(batch * spec.heads * cdiv(length, spec.block_keys), plan.chip.multiprocessors),
        (grad_context, attended.stats, expectations, counters, running_sums, *targets),
        (larger(1, cohort_tokens // larger(1, length)),),
    )
    if shares:
        programs = spec.heads // spec.group * query_blocks
        tensors = shares, *written, sequences.cu_seqlens, sequences.origins
        bare = dataclasses.replace(small, key_bias=False, mask=False, dropout=False)
        sum_groups_kernel.launch(plan, programs, tensors, (batch, length), bare)
