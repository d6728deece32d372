"""A product in Gluon whose epilogue adds the residual and applies the norm, so the sum is never read back.

A row spans several tiles. Neighbouring programs compute them at the same time, keep them in registers, and
trade each row's moments through global memory. So a program waits for others, but only for its neighbours. No
launch has more programs than the chip holds at once, and on a busy chip they start in order.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fusedlayers.backends.triton.dropout import dropout_keys, dropout_scales_at
from fusedlayers.backends.triton.gluon_kernels import GluonKernel, product_layout
from fusedlayers.backends.triton.matmul.pipeline_hopper import (
    close_pipeline,
    multiply,
    open_pipeline,
    position_after,
    start_load,
    start_store,
    stream_operands,
    tile_buffers,
    tile_count,
)
from fusedlayers.backends.triton.matmul.product import tile_corner
from fusedlayers.backends.triton.tiles import live_rows


@gluon.jit
def _post_moments(words: gl.tensor, tile: gl.tensor, mark: gl.tensor, spec: gl.constexpr) -> None:
    """One word for each row: the mean, and the squared deviations' sum with `mark` for a sign."""
    if spec.rms:
        squares = gl.sum(tile * tile, 1)
        mean = gl.zeros_like(squares)
    else:
        mean = gl.sum(tile, 1) / spec.block_columns
        centred = tile - mean[:, None]
        squares = gl.sum(centred * centred, 1)
    high = squares.to(gl.int32, bitcast=True) & 0x7FFFFFFF | mark << 31
    word = high.to(gl.int64) << 32 | mean.to(gl.uint32, bitcast=True).to(gl.int64)
    gl.atomic_xchg(words + gl.arange(0, spec.block_rows, word.type.layout), word, sem="relaxed")


@gluon.jit
def _await_moments(words: gl.tensor, mark: gl.tensor, eps: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """Each whole row's mean and inverse deviation. `words` is [tiles across, rows]."""
    across: gl.constexpr = spec.columns // spec.block_columns
    padded: gl.constexpr = 8 if across <= 8 else 16
    layout: gl.constexpr = product_layout(padded, spec.warps)
    tiles = gl.arange(0, padded, gl.SliceLayout(0, layout))[None, :]
    rows = gl.arange(0, spec.block_rows, gl.SliceLayout(1, layout))[:, None]
    pointers = words + gl.minimum(tiles, across - 1) * spec.block_rows + rows
    found = gl.load(pointers, volatile=True)
    while gl.max(gl.max((found < 0).to(gl.int32) ^ mark, 1), 0) != 0:
        found = gl.load(pointers, volatile=True)
    means = found.to(gl.int32).to(gl.float32, bitcast=True)
    squares = ((found >> 32).to(gl.int32) & 0x7FFFFFFF).to(gl.float32, bitcast=True)
    mean = gl.sum(gl.where(tiles < across, means, 0.0), 1) / across
    apart = means - mean[:, None]
    total = gl.sum(gl.where(tiles < across, squares + apart * apart * spec.block_columns, 0.0), 1)
    result: gl.constexpr = gl.SliceLayout(1, product_layout(spec.block_columns, spec.warps))
    inverse_deviation = tl.rsqrt(total / spec.columns + eps)
    return (
        gl.convert_layout(mean, result, assert_trivial=True),
        gl.convert_layout(inverse_deviation, result, assert_trivial=True),
    )


@gluon.jit
def _write(
    matrix: tma.tensor_descriptor, corner: gl.tuple, tile: gl.tensor, staging: gl.shared_memory_descriptor
) -> None:
    staging.store(tile.to(matrix.dtype))
    fence_async_shared()
    tl.debug_barrier()
    start_store(matrix, [corner[0], corner[1]], staging)


@gluon.jit
def _compute_tiles(
    group: gl.constexpr,
    matrices: gl.tuple,
    vectors: gl.tuple,
    ring: gl.tuple,
    turns: gl.shared_memory_descriptor,
    prefetched: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    dropout: gl.tuple,
    scalars: gl.tuple,
    spec: gl.constexpr,
) -> None:
    out, residual, summed = matrices
    bias, norm_weight, norm_bias, stats, moments = vectors
    rows, mark, eps = scalars
    across: gl.constexpr = spec.columns // spec.block_columns
    layout: gl.constexpr = product_layout(spec.block_columns, spec.warps)
    position, parity = position_after(0, group, spec), 0

    first = gl.program_id(0) + group * gl.num_programs(0)
    for index in tl.range(first, tile_count(rows, spec), 2 * gl.num_programs(0), disable_licm=True):
        row, column = tile_corner(index, rows, spec)
        tma.store_wait(0)
        tl.debug_barrier()
        mbarrier.expect(prefetched, residual.block_type.nbytes)
        start_load(residual, [row, column], prefetched, staging)
        down = gl.arange(0, spec.block_rows, gl.SliceLayout(1, layout))
        offsets = gl.arange(0, spec.block_columns, gl.SliceLayout(0, layout))
        if bias is not None:
            addend = gl.load(bias + column + offsets)

        tile = multiply(group, ring, position, turns, parity, layout, spec)
        mbarrier.wait(prefetched, parity)  # any later, and dropout's factors would spill
        if bias is not None:
            tile += addend.to(gl.float32)[None, :]
        if dropout[0] is not None:
            tile *= dropout_scales_at(dropout[:2], (row, column, down, offsets), dropout[2], dropout[3], True)
        tile += staging.load(layout).to(gl.float32)
        position, parity = position_after(position, 2, spec), 1 - parity

        _post_moments(moments + index * spec.block_rows, tile, mark, spec)
        if summed is not None:
            _write(summed, (row, column), tile, staging)
        if norm_weight is not None:
            scale = gl.load(norm_weight + column + offsets)
        if norm_bias is not None:
            shift = gl.load(norm_bias + column + offsets)
        mean, inverse_deviation = _await_moments(moments + row * across, mark, eps, spec)
        if stats is not None:
            mine = (row + down < rows) & (column == 0)
            gl.store(stats + 2 * (row + down), mean, mine)
            gl.store(stats + 2 * (row + down) + 1, inverse_deviation, mine)
        tile = tile * inverse_deviation[:, None] - (mean * inverse_deviation)[:, None]
        if norm_weight is not None:
            tile *= (scale.to(gl.float32) + 1.0 if spec.unit_offset else scale.to(gl.float32))[None, :]
        if norm_bias is not None:
            tile += shift.to(gl.float32)[None, :]
        if summed is not None:
            tma.store_wait(0)
            tl.debug_barrier()
        _write(out, (row, column), tile, staging)
    tma.store_wait(0)


@GluonKernel
def hopper_normed_product_kernel(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    residual: tma.tensor_descriptor,
    summed: tma.tensor_descriptor,
    bias: gl.tensor,
    norm_weight: gl.tensor,
    norm_bias: gl.tensor,
    stats: gl.tensor,
    moments: gl.tensor,
    seed: gl.tensor,
    live: gl.tensor,
    total_rows: gl.int32,
    mark: gl.int32,
    eps: gl.float32,
    threshold: gl.uint32,
    keep_scale: gl.float32,
    site: gl.int32,
    spec: gl.constexpr,
) -> None:
    ring, turns, prefetched = open_pipeline(x, weight, spec)
    staging = tile_buffers(1, out).index(0), tile_buffers(1, out).index(0)
    rows = live_rows(total_rows, live)
    if seed is None:
        dropout = (seed,)
    else:
        dropout = dropout_keys(seed, site, 0) + (threshold, keep_scale)  # noqa: RUF005
    matrices, vectors = (out, residual, summed), (bias, norm_weight, norm_bias, stats, moments)
    scalars = rows, mark, eps
    gl.warp_specialize(
        [
            (
                _compute_tiles,
                (0, matrices, vectors, ring, turns, prefetched.index(0), staging[0], dropout, scalars, spec),
            ),
            (
                _compute_tiles,
                (1, matrices, vectors, ring, turns, prefetched.index(1), staging[1], dropout, scalars, spec),
            ),
            (stream_operands, (x, weight, ring, rows, spec)),
        ],
        [4, 1],  # warps, and then registers, of all but the first
        [232, 40],
    )
    close_pipeline(ring, turns, prefetched, spec)
