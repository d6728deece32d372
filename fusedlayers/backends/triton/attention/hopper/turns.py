"""Sums a tile of dQ over blocks of keys in a fixed order, so that results repeat bit for bit.

The programs that add to a tile take *turns*, from the last block of keys to the first. A counter for each
tile says how many have finished. The running sum is fp32, and lies in the order of the threads' registers.

No wait lasts for ever. A program takes its work by drawing a ticket, and later blocks of a plane's keys have
lower tickets. So it waits only for programs that have already started, and the unfinished program with the
lowest ticket waits for none. Should a wait still reach 2**24 polls, which take seconds, the kernel traps.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedlayers.backends.triton.attention.planes import Plane

_WAIT = gl.constexpr("""{
    .reg .pred waiting;
    .reg .b32 polls;
    mov.b32 polls, 0;
again:
    ld.acquire.gpu.global.b32 $0, [$1];
    add.s32 polls, polls, 1;
    setp.lt.s32 waiting, $0, $2;
    setp.lt.and.s32 waiting, polls, 0x1000000, waiting;
    @waiting bra.uni again;
    setp.lt.s32 waiting, $0, $2;
    @waiting trap;
}""")
_PASS = gl.constexpr("""{
    .reg .pred first;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first, $0, 0;
    @first red.release.gpu.global.add.s32 [$1], 1;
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
def draw_work(tickets: gl.tensor, planes: gl.tensor, blocks: gl.tensor, cohort: gl.tensor) -> gl.tuple:
    """A plane, and a block of its keys.

    The planes of a cohort alternate. That starts a block well after the one that it waits for, yet soon
    enough to find its plane's queries and sums in the L2 cache.
    """
    ticket = gl.program_id(0)
    if blocks > 1:
        ticket = gl.atomic_add(tickets, 1, sem="relaxed")
    # A shuffle tells the assembler that the ticket is the same in all of a warp's threads.
    ticket = gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [ticket], gl.int32, False, 1
    )
    first = ticket // (cohort * blocks) * cohort
    members, rest = gl.minimum(cohort, planes - first), ticket - first * blocks
    return first + rest % members, blocks - 1 - rest // members


@gluon.jit
def await_turn(counter: gl.tensor, turn: gl.tensor) -> None:
    gl.inline_asm_elementwise(_WAIT, "=&r,l,r", [counter, turn], gl.int32, False, 1)


@gluon.jit
def pass_turn(counter: gl.tensor) -> None:
    """A barrier must lie between the program's additions and this."""
    gl.inline_asm_elementwise(_PASS, "=&r,l", [counter], gl.int32, False, 1)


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
