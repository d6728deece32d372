"""What the four warp groups of the one-pass backward share."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedlayers.backends.triton.attention.hopper.rings import Ring, await_filled
from fusedlayers.backends.triton.attention.hopper.tiles import store_rows
from fusedlayers.backends.triton.attention.partials import KEY, partial_sums_at
from fusedlayers.backends.triton.attention.planes import Head, Plane, find_plane, part_size

SLAB = gl.constexpr(64)  # keys; a block has two, each with a warp group of its own

# The statistics of a block of queries. The last two are there only under a key bias.
EXPECTED, LOG_SUM, PEAK, LOG_SUM_PAST_PEAK = (gl.constexpr(row) for row in range(4))


class Shared(NamedTuple):
    """Three rings, each followed by the buffers of its slots. A slab's buffer is at `2 * slot + slab`."""

    keys: Ring
    blocks: gl.shared_memory_descriptor  # the `index` and then the `key` of a `Block`
    k: gl.tuple
    v: gl.tuple
    queries: Ring
    q: gl.tuple
    grad: gl.tuple  # of the context
    statistics: gl.tuple
    mask: gl.tuple  # if it is fetched, one ring of [queries, keys] for each slab
    scores: Ring
    grad_scores: gl.shared_memory_descriptor  # [keys, queries]


class Call(NamedTuple):
    """The kernel's arguments from which planes are found."""

    tensors: gl.tuple
    batch: gl.tensor
    length: gl.tensor
    mask_strides: gl.tuple
    threshold: gl.tensor
    site: gl.tensor


class Block(NamedTuple):
    index: gl.tensor  # of the plane; negative if no work is left
    key: gl.tensor
    slot: gl.tensor


@gluon.jit
def plane_at(call: Call, index: gl.tensor, spec: gl.constexpr) -> Plane:
    cu_seqlens, origins, key_bias, key_extents, mask, seed = call.tensors
    scalars = (call.batch, call.length) + call.mask_strides + (call.threshold, call.site)  # noqa: RUF005
    return find_plane(index, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec)


@gluon.constexpr_function
def one_value() -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def await_block(shared: Shared, position: gl.tensor) -> gl.tuple:
    """A block of keys, and the next position."""
    slot, position = await_filled(shared.keys, position)
    index = tl.max(shared.blocks.index(2 * slot).load(one_value()), 0)
    key = tl.max(shared.blocks.index(2 * slot + 1).load(one_value()), 0)
    return Block(index, tl.multiple_of(key, 2 * SLAB), slot), position


@gluon.jit
def store_gradient(
    head: Head,
    start: gl.tensor,
    tile: gl.tuple,
    sums: gl.tuple,
    gradient: gl.constexpr,
    plane: Plane,
    spec: gl.constexpr,
) -> None:
    """`tile` is zero past the sequence's end. `sums` holds the partial sums and the padded length."""
    store_rows(head, start, plane.length, tile, plane, spec)
    if sums[0] is not None and gradient != KEY:
        base = partial_sums_at(sums[0], start, sums[1], gradient, plane, spec)
        for part in gl.static_range(len(tile)):
            total = gl.sum(tile[part], 0)
            columns = gl.arange(0, total.shape[0], total.type.layout)
            inside = columns < part_size(part, spec.head_size, spec.head_parts)
            gl.store(base + part * spec.head_parts[0] + columns, total, inside)
