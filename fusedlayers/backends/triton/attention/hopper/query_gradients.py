"""The warp group of the one-pass backward that adds a block of keys' share to dQ.

It alone waits for other programs and for global memory, so the tensor cores stay busy meanwhile.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from fusedlayers.backends.triton.attention.hopper.rings import await_filled, free
from fusedlayers.backends.triton.attention.hopper.tiles import await_products, zero_tile
from fusedlayers.backends.triton.attention.hopper.turns import add_to_sum, finished_sum, first_tile, hand_over
from fusedlayers.backends.triton.attention.hopper.work import (
    Call,
    Shared,
    await_block,
    plane_at,
    store_gradient,
)
from fusedlayers.backends.triton.attention.partials import QUERY
from fusedlayers.backends.triton.attention.parts import scale_parts
from fusedlayers.backends.triton.attention.planes import Plane, find_heads
from fusedlayers.backends.triton.attention.scores import key_ranges, query_range, unless_lone_key


@gluon.jit
def _start_share(shared: Shared, keys_slot: gl.tensor, slot: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    zeros = zero_tile(spec.block_queries, spec)
    parts: gl.tuple = ()
    for part in gl.static_range(len(zeros)):
        total = zeros[part]
        for slab in gl.static_range(2):
            grad_scores = shared.grad_scores.index(2 * slot + slab).permute((1, 0))  # [queries, keys]
            k = shared.k[part].index(2 * keys_slot + slab)
            total = warpgroup_mma(grad_scores, k, total, use_acc=slab > 0, is_async=True)
        parts += (total,)
    return parts


@gluon.jit
def _add_shares(
    shared: Shared,
    targets: gl.tuple,
    sums: gl.tuple,
    keys_slot: gl.tensor,
    position: gl.tensor,
    key: gl.tensor,
    length: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tensor:
    matrices, partials, keep_scale = targets
    counters, running_sums = sums
    step: gl.constexpr = spec.block_queries
    first, end = query_range(key, plane, spec)
    tile, owes_turn = first_tile(length, plane, spec) + first // step, False
    first_of_block, held = tile, 0  # Triton would not carry `held` through the loop if it began as `tile`
    for query in tl.range(first, end, step, disable_licm=True):
        slot, position = await_filled(shared.scores, position)
        tl.debug_barrier()
        share = _start_share(shared, keys_slot, slot, spec)  # [queries, head size]
        first_key, _, end_key = key_ranges(query, plane, spec)
        turn = (end_key - 1) // spec.block_keys - key // spec.block_keys
        if (tile - first_of_block) % spec.one_pass.turn_tiles == 0:
            hand_over(counters + held, owes_turn, counters + tile, turn)
            held = tile
        share = await_products(share)
        free(shared.scores, slot)
        running, owes_turn = running_sums + tile.to(gl.int64) * (step * spec.block_head), key > first_key
        if owes_turn:
            add_to_sum(running, share, turn)
        else:
            head, _k, _v = find_heads(
                matrices[0], matrices[1], matrices[2], spec.grad_qkv, plane.column, plane.key_column
            )
            factor = unless_lone_key(spec.scale * keep_scale, plane.length, spec)
            grad_q = scale_parts(finished_sum(running, share, turn), factor)
            store_gradient(head, query, grad_q, (partials, length), QUERY, plane, spec)
        tile += 1
    tl.debug_barrier()
    hand_over(counters + held, owes_turn, counters, gl.to_tensor(0))
    return position


@gluon.jit
def sum_query_gradients(
    shared: Shared, call: Call, targets: gl.tuple, sums: gl.tuple, spec: gl.constexpr
) -> None:
    position = gl.to_tensor(0)
    block, keys_position = await_block(shared, gl.to_tensor(0))
    while block.index >= 0:
        plane = plane_at(call, block.index, spec)
        position = _add_shares(
            shared, targets, sums, block.slot, position, block.key, call.length, plane, spec
        )
        free(shared.keys, block.slot)
        block, keys_position = await_block(shared, keys_position)
