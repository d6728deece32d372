"""Moves a head's tiles between global memory, shared memory and registers, and starts products of them.

Tiles are tuples of parts, as in `parts.py`. They are copied with `cp.async` rather than the TMA, since rows
past a sequence's end must read as zeros and not as the next sequence's.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedlayers.backends.triton.attention.planes import Head, Plane, part_size
from fusedlayers.backends.triton.gluon_kernels import product_layout

# Renamed after Triton 3.6.
copy_to_shared = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.constexpr_function
def row_layout(width: int, warps: int) -> gl.BlockedLayout:
    """Each thread moves eight values of a row."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _shared_layout(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), 16)


@gluon.jit
def buffers(count: gl.constexpr, rows: gl.constexpr, widths: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(widths)):
        parts += (
            gl.allocate_shared_memory(dtype, [count, rows, widths[part]], _shared_layout(widths[part])),
        )
    return parts


@gluon.jit
def buffer_at(ring: gl.tuple, index: gl.tensor) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(ring)):
        parts += (ring[part].index(index),)
    return parts


@gluon.jit
def zero_tile(rows: gl.constexpr, spec: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(spec.head_parts)):
        parts += (_zeros(rows, spec.head_parts[part], spec),)
    return parts


@gluon.jit
def _zeros(rows: gl.constexpr, columns: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    return gl.full([rows, columns], 0.0, gl.float32, product_layout(columns, spec.warps))


@gluon.jit
def _pointers_and_bounds(
    head: Head,
    part: gl.constexpr,
    start: gl.tensor,
    end: gl.tensor,
    rows: gl.constexpr,
    plane: Plane,
    spec: gl.constexpr,
) -> gl.tuple:
    width: gl.constexpr = spec.head_parts[part]
    size: gl.constexpr = part_size(part, spec.head_size, spec.head_parts)
    layout: gl.constexpr = row_layout(width, spec.warps)
    down = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    across = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    inside = down < end - start
    if size < width:
        inside &= across < size
    corner = head.matrix + (plane.first_row + start * plane.row_step) * head.stride + head.column
    return corner + part * spec.head_parts[0] + (down * (plane.row_step * head.stride) + across), inside


@gluon.jit
def fetch(
    tile: gl.tuple, head: Head, start: gl.tensor, end: gl.tensor, plane: Plane, spec: gl.constexpr
) -> None:
    """Start to copy the tokens from `start` on into shared memory, with zeros from `end` on."""
    for part in gl.static_range(len(tile)):
        pointers, inside = _pointers_and_bounds(head, part, start, end, tile[part].shape[0], plane, spec)
        copy_to_shared(tile[part], pointers, inside)


@gluon.jit
def await_fetches(pending: gl.constexpr) -> None:
    """Wait for all but the last `pending` groups of copies, and for every warp to get here."""
    async_copy.wait_group(pending)
    tl.debug_barrier()


@gluon.jit
def store_rows(
    head: Head, start: gl.tensor, end: gl.tensor, tile: gl.tuple, plane: Plane, spec: gl.constexpr
) -> None:
    """Rounds to the matrix's dtype."""
    for part in gl.static_range(len(tile)):
        pointers, inside = _pointers_and_bounds(head, part, start, end, tile[part].shape[0], plane, spec)
        rounded = tile[part].to(head.matrix.dtype.element_ty)
        gl.store(pointers, gl.convert_layout(rounded, pointers.type.layout), inside)


@gluon.jit
def in_registers(tile: gl.tuple, spec: gl.constexpr) -> gl.tuple:
    """As the left operand of `start_pair_products`, which then reads half as much shared memory."""
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(64, spec.warps), 2)
    parts: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        parts += (tile[part].load(layout),)
    return parts


@gluon.jit
def start_pair_products(left: gl.tuple, right: gl.tuple, spec: gl.constexpr) -> gl.tensor:
    """`left @ right.T`, as one product for each part."""
    total = _zeros(left[0].shape[0], right[0].shape[0], spec)
    for part in gl.static_range(len(left)):
        total = warpgroup_mma(left[part], right[part].permute((1, 0)), total, use_acc=part > 0, is_async=True)
    return total


@gluon.jit
def start_weighted(total: gl.tuple, weights: gl.tensor, tile: gl.tuple, spec: gl.constexpr) -> gl.tuple:
    """`total + weights @ tile`, as one product for each part. `weights` are in registers."""
    sums: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        operand = _as_operand(weights, product_layout(tile[part].shape[1], spec.warps))
        sums += (warpgroup_mma(operand, tile[part], total[part], is_async=True),)
    return sums


@gluon.jit
def _as_operand(tile: gl.tensor, result_layout: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(tile, gl.DotOperandLayout(0, result_layout, 2), assert_trivial=True)


@gluon.jit
def await_products(results: gl.tuple) -> gl.tuple:
    finished = warpgroup_mma_wait(0, results)
    if len(results) == 1:
        finished = (finished,)
    return finished


@gluon.jit
def scale_rows(tile: gl.tuple, factors: gl.tensor) -> gl.tuple:
    scaled: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        mine = gl.convert_layout(factors, gl.SliceLayout(1, tile[part].type.layout), assert_trivial=True)
        scaled += (tile[part] * mine[:, None],)
    return scaled
