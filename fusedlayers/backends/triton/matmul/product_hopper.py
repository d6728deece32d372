"""The product of `product.py` in Gluon, for Hopper, with each tile's epilogue hidden behind the next tile."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fusedlayers.backends.triton.dropout import dropout_keys
from fusedlayers.backends.triton.fp8.scales import bound_factor, load_scales, rescale
from fusedlayers.backends.triton.gluon_kernels import GluonKernel, product_layout
from fusedlayers.backends.triton.matmul.epilogue import (
    exponentiate,
    finish_tile,
    store_band_sums,
    zero_unused_bands,
)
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
from fusedlayers.backends.triton.matmul.product import column_slices, tile_corner
from fusedlayers.backends.triton.tiles import live_rows


@gluon.jit
def _write_slice(
    tile: gl.tensor,
    part: gl.tensor,
    row: gl.tensor,
    first_column: gl.tensor,
    matrices: gl.tuple,
    staging: gl.shared_memory_descriptor,
    dropout: gl.tuple,
    factor: gl.tensor,
    spec: gl.constexpr,
) -> None:
    """With a matrix on the side, in or out, its slices pass through the first buffers of `staging`."""
    out, side_in, side_out, _bias, partials = matrices
    layout: gl.constexpr = tile.type.layout
    column = first_column + part * tile.shape[1]
    down = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))
    place = row, column, down, gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))
    if side_in is None:
        tile, second = finish_tile(tile, None, place, dropout, spec)
    else:
        tile, second = finish_tile(tile, staging.index(part).load(layout), place, dropout, spec)
    if spec.scales_result and spec.activation != "":
        tile *= factor
    if side_out is not None:
        staging.index(part).store(second.to(side_out.dtype))
    store_band_sums(partials, tile, place, spec)
    if side_in is None and side_out is None:
        out_buffer = staging.index(part)
    else:  # the results take turns in two more buffers
        out_buffer = staging.index(spec.slices + part % 2)
        tma.store_wait(1 if side_out is None else 2)
        tl.debug_barrier()
    out_buffer.store(tile.to(out.dtype))
    fence_async_shared()
    tl.debug_barrier()
    if side_out is not None:
        start_store(side_out, [row, column], staging.index(part))
    start_store(out, [row, column], out_buffer)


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
    rows: gl.tensor,
    spec: gl.constexpr,
) -> None:
    _out, side_in, _side_out, bias, _partials = matrices
    row_scales, column_scales, bound, shifts, labels, summaries, total_rows = vectors
    width: gl.constexpr = spec.block_columns // spec.slices
    depth: gl.constexpr = 16 if column_scales is None else 32  # of one instruction
    layout: gl.constexpr = product_layout(spec.block_columns, spec.warps, depth)
    slice_layout: gl.constexpr = product_layout(width, spec.warps, depth)
    position, parity = position_after(0, group, spec), 0
    factor = 1.0
    if bound is not None:
        factor = bound_factor(bound, gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0])), spec)

    first = gl.program_id(0) + group * gl.num_programs(0)
    for index in range(first, tile_count(rows, spec), 2 * gl.num_programs(0)):
        row, first_column = tile_corner(index, rows, spec)
        tma.store_wait(0)
        tl.debug_barrier()
        if side_in is not None:
            mbarrier.expect(prefetched, spec.slices * side_in.block_type.nbytes)
            for part in gl.static_range(spec.slices):
                corner = [row, first_column + part * width]
                start_load(side_in, corner, prefetched, staging.index(part))
        down = gl.arange(0, spec.block_rows, gl.SliceLayout(1, layout))
        across = gl.arange(0, spec.block_columns, gl.SliceLayout(0, layout))
        columns = first_column + across
        if column_scales is not None:
            scales = load_scales((row_scales, column_scales, bias), row + down, columns, rows, spec)
        elif bias is not None and shifts is None:
            addend = gl.load(bias + columns, columns < spec.columns, other=0.0)

        total = multiply(group, ring, position, turns, parity, layout, spec)
        if column_scales is not None:
            total = rescale(total, scales, factor, columns, spec)
        elif shifts is not None:
            place = row, first_column, down, across
            total = exponentiate(total, (shifts, labels, summaries, bias), place, total_rows, spec)
        elif bias is not None:
            total += addend.to(gl.float32)[None, :]
        if side_in is not None:
            mbarrier.wait(prefetched, parity)
        position, parity = position_after(position, 2, spec), 1 - parity

        slices: gl.tuple = ()
        for part in gl.static_range(spec.slices):
            part_of_total = column_slices(total, spec.slices)[part]
            slices += (gl.convert_layout(part_of_total, slice_layout, assert_trivial=True),)
        if spec.activation != "":  # a long epilogue, unrolled, would not fit the instruction cache
            for step in range(spec.slices):
                _write_slice(slices[0], step, row, first_column, matrices, staging, dropout, factor, spec)
                slices = slices[1:] + slices[-1:]
        else:
            for part in gl.static_range(spec.slices):
                _write_slice(slices[part], part, row, first_column, matrices, staging, dropout, factor, spec)
    tma.store_wait(0)


@GluonKernel
def hopper_product_kernel(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    side_in: tma.tensor_descriptor,
    side_out: tma.tensor_descriptor,
    bias: gl.tensor,
    partials: gl.tensor,
    seed: gl.tensor,
    live: gl.tensor,
    row_scales: gl.tensor,
    column_scales: gl.tensor,
    bound: gl.tensor,
    shifts: gl.tensor,
    labels: gl.tensor,
    summaries: gl.tensor,
    total_rows: gl.int32,
    threshold: gl.uint32,
    keep_scale: gl.float32,
    site: gl.int32,
    spec: gl.constexpr,
) -> None:
    ring, turns, prefetched = open_pipeline(x, weight, spec)
    buffers: gl.constexpr = spec.slices if side_in is None and side_out is None else spec.slices + 2
    first_staging, second_staging = tile_buffers(buffers, out), tile_buffers(buffers, out)
    rows = live_rows(total_rows, live)
    if live is not None and partials is not None:
        offsets = gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
        zero_unused_bands(partials, rows, total_rows, offsets, spec)
    if seed is None:
        dropout = (seed,)
    else:
        dropout = dropout_keys(seed, site, 0) + (threshold, keep_scale)  # noqa: RUF005
    matrices = out, side_in, side_out, bias, partials
    vectors = row_scales, column_scales, bound, shifts, labels, summaries, total_rows
    gl.warp_specialize(
        [
            (
                _compute_tiles,
                (0, matrices, vectors, ring, turns, prefetched.index(0), first_staging, dropout, rows, spec),
            ),
            (
                _compute_tiles,
                (1, matrices, vectors, ring, turns, prefetched.index(1), second_staging, dropout, rows, spec),
            ),
            (stream_operands, (x, weight, ring, rows, spec)),
        ],
        [4, 1],  # warps, and then registers, of all but the first
        [232, 40],
    )
    close_pipeline(ring, turns, prefetched, spec)
