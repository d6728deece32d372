"""Rings of slots in shared memory, through which one warp group hands tiles to others.

Each side keeps its own *position*, which counts slots over two laps, since a barrier's phase has one bit.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fusedlayers.backends.triton.gluon_kernels import new_barriers

COPIERS = gl.constexpr(128)  # the threads of a warp group, each of which reports its own copies


class Ring(NamedTuple):
    """Two barriers for each slot."""

    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


@gluon.jit
def open_ring(slots: gl.constexpr, writers: gl.constexpr, readers: gl.constexpr) -> Ring:
    return Ring(new_barriers(slots, writers), new_barriers(slots, readers))


@gluon.jit
def close_ring(ring: Ring) -> None:
    """Also keeps the compiler from giving a barrier's memory to a buffer."""
    slots: gl.constexpr = ring.filled.shape[0]
    for slot in gl.static_range(slots):
        mbarrier.invalidate(ring.filled.index(slot))
        mbarrier.invalidate(ring.freed.index(slot))


@gluon.jit
def _await(barriers: gl.shared_memory_descriptor, position: gl.tensor, flipped: gl.constexpr) -> gl.tuple:
    slots: gl.constexpr = barriers.shape[0]
    lap = (position >= slots).to(gl.int32)
    slot = position - lap * slots
    mbarrier.wait(barriers.index(slot), lap ^ flipped)
    return slot, tl.where(position == 2 * slots - 1, 0, position + 1)


@gluon.jit
def await_free(ring: Ring, position: gl.tensor) -> gl.tuple:
    """The slot, and the next position."""
    return _await(ring.freed, position, 1)


@gluon.jit
def await_filled(ring: Ring, position: gl.tensor) -> gl.tuple:
    """The slot, and the next position."""
    return _await(ring.filled, position, 0)


@gluon.jit
def fill_once_fetched(ring: Ring, slot: gl.tensor) -> None:
    """Counts as `COPIERS` writers."""
    async_copy.mbarrier_arrive(ring.filled.index(slot), increment_count=False)


@gluon.jit
def fill(ring: Ring, slot: gl.tensor) -> None:
    tl.debug_barrier()  # one thread signals for all the group's warps
    mbarrier.arrive(ring.filled.index(slot))


@gluon.jit
def free(ring: Ring, slot: gl.tensor) -> None:
    tl.debug_barrier()
    mbarrier.arrive(ring.freed.index(slot))
