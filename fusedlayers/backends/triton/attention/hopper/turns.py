"""Sums a tile of dQ over blocks of keys in a fixed order, so that results repeat bit for bit.

The blocks that add to a tile take *turns*, from the last block of keys to the first. A turn covers a few
tiles, and the counter of the first says how many blocks have finished. The running sum is fp32, and lies in
the order of the threads' registers.

No wait lasts for ever. A program takes each block by drawing a ticket, and a plane's later blocks have lower
tickets. So a block waits only for those that a running program has taken, and the unfinished one with the
lowest ticket waits for none. A `trap` as a safeguard would keep ptxas from using uniform registers.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedlayers.backends.triton.attention.planes import Plane

# A warp group's first thread passes a turn, while its second warp waits.
_HAND_OVER = gl.constexpr("""{
    .reg .pred passes, waits;
    .reg .b32 thread;
    mov.u32 thread, %tid.x;
    and.b32 thread, thread, 127;
    setp.eq.u32 passes, thread, 0;
    setp.ne.and.s32 passes, $2, 0, passes;
    @passes red.release.gpu.global.add.s32 [$1], 1;
    shr.u32 thread, thread, 5;
    setp.eq.u32 waits, thread, 1;
    setp.gt.and.s32 waits, $4, 0, waits;
    mov.b32 $0, 0;
    @!waits bra.uni done;
again:
    ld.acquire.gpu.global.b32 $0, [$3];
    setp.lt.s32 waits, $0, $4;
    @waits bra.uni again;
done:
}""")


@triton.jit
def first_tile(padded_length: tl.tensor, plane: Plane, spec: tl.constexpr) -> tl.tensor:
    """The index of the plane's first tile of queries, among the counters and among the running sums."""
    sequence = plane.index // spec.heads
    if spec.packed:
        earlier = (plane.first_row // spec.block_queries).to(tl.int32) + sequence
    else:
        earlier = sequence * tl.cdiv(padded_length, spec.block_queries)
    return earlier * spec.heads + plane.index % spec.heads * tl.cdiv(plane.length, spec.block_queries)


@gluon.jit
def hand_over(held: gl.tensor, owes_turn: gl.tensor, wanted: gl.tensor, turn: gl.tensor) -> None:
    """Pass the turn at the counter that is `held`, if that is owed, and await `turn` at the `wanted` one.

    A barrier must lie between this and the additions on either side.
    """
    gl.inline_asm_elementwise(
        _HAND_OVER, "=&r,l,r,l,r", [held, owes_turn.to(gl.int32), wanted, turn], gl.int32, False, 1
    )


@gluon.jit
def _in_register_order(part: gl.tensor) -> gl.tensor:
    """A thread holds two columns of two rows, eight apart. Side by side they make one 16-byte access."""
    rows: gl.constexpr = part.shape[0]
    columns: gl.constexpr = part.shape[1]
    return (
        part.reshape(rows // 16, 2, 8, columns // 8, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(rows * columns)
    )


@gluon.jit
def _in_row_order(flat: gl.tensor, like: gl.tensor) -> gl.tensor:
    rows: gl.constexpr = like.shape[0]
    columns: gl.constexpr = like.shape[1]
    part = flat.reshape(rows // 16, columns // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5).reshape(rows, columns)
    return gl.convert_layout(part, like.type.layout, assert_trivial=True)


@gluon.jit
def _addresses(running: gl.tensor, tile: gl.tuple, part: gl.constexpr) -> gl.tensor:
    flat = _in_register_order(tile[part])
    return running + part * tile[0].numel + gl.arange(0, flat.shape[0], flat.type.layout)


@gluon.jit
def add_to_sum(running: gl.tensor, tile: gl.tuple, turn: gl.tensor) -> None:
    if turn == 0:
        for part in gl.static_range(len(tile)):
            gl.store(_addresses(running, tile, part), _in_register_order(tile[part]))
    else:
        for part in gl.static_range(len(tile)):
            gl.atomic_add(_addresses(running, tile, part), _in_register_order(tile[part]), sem="relaxed")


@gluon.jit
def finished_sum(running: gl.tensor, tile: gl.tuple, turn: gl.tensor) -> gl.tuple:
    sums: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        earlier = gl.load(_addresses(running, tile, part), turn > 0, other=0.0, cache_modifier=".cg")
        sums += (tile[part] + _in_row_order(earlier, tile[part]),)
    return sums
