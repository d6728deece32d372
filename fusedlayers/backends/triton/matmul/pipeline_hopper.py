"""The main loop of the products in Gluon, for Hopper. Triton's interpreter cannot run it.

One warp streams operands into a ring in shared memory. Two warp groups take tiles in turn: while one holds
the tensor cores, the other runs its epilogue.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from fusedlayers.backends.triton.gluon_kernels import new_barriers
from fusedlayers.backends.triton.matmul.product import tile_corner

# Renamed after Triton 3.6.
start_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
start_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


@gluon.jit
def tile_buffers(count: gl.constexpr, matrix: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    block: gl.constexpr = matrix.block_type.shape
    return gl.allocate_shared_memory(matrix.dtype, [count, block[0], block[1]], matrix.layout)


@gluon.jit
def tile_count(rows: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    return gl.cdiv(rows, spec.block_rows) * ((spec.columns + spec.block_columns - 1) // spec.block_columns)


@gluon.jit
def stream_operands(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    ring: gl.tuple,
    rows: gl.tensor,
    spec: gl.constexpr,
) -> None:
    x_ring, weight_ring, filled, emptied = ring
    position = 0
    for index in range(gl.program_id(0), tile_count(rows, spec), gl.num_programs(0)):
        row, column = tile_corner(index, rows, spec)
        for k in range(0, spec.depth, spec.block_depth):
            slot = position % spec.stages
            mbarrier.wait(emptied.index(slot), (position // spec.stages + 1) % 2)
            ready = filled.index(slot)
            mbarrier.expect(ready, x.block_type.nbytes + weight.block_type.nbytes)
            start_load(x, [row, k], ready, x_ring.index(slot))
            if spec.transposed:
                start_load(weight, [column, k], ready, weight_ring.index(slot))
            else:
                start_load(weight, [k, column], ready, weight_ring.index(slot))
            position = (position + 1) % (2 * spec.stages)


@gluon.jit
def _signal(barrier: gl.shared_memory_descriptor, wanted: gl.tensor) -> None:
    tl.debug_barrier()  # one thread signals for all the group's warps
    mbarrier.arrive(barrier, pred=wanted)


@gluon.jit
def position_after(position: gl.tensor, tiles: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    """In the ring, counted over two laps, once the operands of that many tiles have passed."""
    steps: gl.constexpr = (spec.depth + spec.block_depth - 1) // spec.block_depth
    return (position + tiles * steps) % (2 * spec.stages)


@gluon.jit
def multiply(
    group: gl.constexpr,
    ring: gl.tuple,
    position: gl.tensor,
    turns: gl.shared_memory_descriptor,
    parity: gl.tensor,
    layout: gl.constexpr,
    spec: gl.constexpr,
) -> gl.tensor:
    """A warp group's next tile, when its turn comes. `parity` is that of the tiles it has finished."""
    x_ring, weight_ring, filled, emptied = ring
    mbarrier.wait(turns.index(group), (parity + 1 - group) % 2)
    others_turn = turns.index(1 - group)
    total = gl.zeros([spec.block_rows, spec.block_columns], gl.float32, layout)
    slot = 0
    for k in range(0, spec.depth, spec.block_depth):
        earlier_slot, slot = slot, position % spec.stages
        mbarrier.wait(filled.index(slot), position // spec.stages % 2)
        weight = weight_ring.index(slot)
        if spec.transposed:
            weight = weight.permute((1, 0))
        pending = warpgroup_mma(x_ring.index(slot), weight, total, is_async=True)
        total = warpgroup_mma_wait(1, (pending,))
        _signal(emptied.index(earlier_slot), k > 0)
        position += 1
    mbarrier.arrive(others_turn)
    total = warpgroup_mma_wait(0, (total,))
    _signal(emptied.index(slot), True)
    return total


@gluon.jit
def open_pipeline(x: tma.tensor_descriptor, weight: tma.tensor_descriptor, spec: gl.constexpr) -> gl.tuple:
    """The ring, and two barriers for each warp group: for its turn, and for its epilogue's input."""
    ring = (
        tile_buffers(spec.stages, x),
        tile_buffers(spec.stages, weight),
        new_barriers(spec.stages, 1),
        new_barriers(spec.stages, 1),
    )
    return ring, new_barriers(2, 1), new_barriers(2, 1)


@gluon.jit
def close_pipeline(
    ring: gl.tuple,
    turns: gl.shared_memory_descriptor,
    prefetched: gl.shared_memory_descriptor,
    spec: gl.constexpr,
) -> None:
    # This also keeps the compiler from giving an unused barrier's memory to a buffer. When the GPU switches
    # between processes, it would write that barrier's state over the buffer's values.
    for index in gl.static_range(spec.stages):
        mbarrier.invalidate(ring[2].index(index))
        mbarrier.invalidate(ring[3].index(index))
    for group in gl.static_range(2):
        mbarrier.invalidate(turns.index(group))
        mbarrier.invalidate(prefetched.index(group))
