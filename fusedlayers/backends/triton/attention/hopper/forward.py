"""Attention forward, with each tile's softmax computed while the tensor cores weigh the tile before it."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma_wait

from fusedlayers.backends.triton.attention.hopper.tiles import (
    GluonKernel,
    await_fetches,
    await_products,
    buffer_at,
    buffers,
    fetch,
    product_layout,
    scale_rows,
    start_pair_products,
    start_weighted,
    store_rows,
    zero_tile,
)
from fusedlayers.backends.triton.attention.planes import (
    Plane,
    context_head,
    find_heads,
    find_plane,
    spare_rows,
)
from fusedlayers.backends.triton.attention.scores import (
    MINUS_INFINITY,
    Place,
    finish_softmax,
    key_ranges,
    softmax_step,
)


@gluon.jit
def _fetch_step(
    rings: gl.tuple,
    heads: gl.tuple,
    slot: gl.tensor,
    key: gl.tensor,
    end: gl.tensor,
    plane: Plane,
    spec: gl.constexpr,
) -> None:
    """A step reads its own keys and the values of the step before."""
    fetch(buffer_at(rings[0], slot), heads[0], key, end, plane, spec)
    fetch(buffer_at(rings[1], slot), heads[1], key - spec.block_keys, end, plane, spec)
    async_copy.commit_group()


@gluon.jit
def _softmax(
    products: gl.tensor, state: gl.tuple, place: Place, middle: gl.tensor, plane: Plane, spec: gl.constexpr
) -> gl.tuple:
    peak, total = state
    if spec.masks_every_tile:
        step = softmax_step(products, peak, total, place, True, plane, spec)
    elif place.key < middle:
        step = softmax_step(products, peak, total, place, False, plane, spec)
    else:
        step = softmax_step(products, peak, total, place, True, plane, spec)
    return step


@gluon.constexpr_function
def _decay_code(count: int) -> str:
    """PTX for `count` values and then their factors. A thread's first and third are those of its two rows."""
    products = "".join(f"mul.f32 ${index}, ${index}, ${2 * count + index};" for index in range(count))
    return f"""{{
        .reg .pred decays;
        setp.neu.f32 decays, ${2 * count}, 1.0;
        setp.neu.or.f32 decays, ${2 * count + 2}, 1.0, decays;
        vote.sync.any.pred decays, decays, -1;
        @!decays bra.uni done;
        {products}
    done:
    }}"""


@gluon.constexpr_function
def _decay_constraints(count: int) -> str:
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count)


@gluon.jit
def _decayed(context: gl.tuple, decay: gl.tensor) -> gl.tuple:
    """As `scale_rows`, but a warp whose factors are all 1 skips the work. With `spec.slack`, most are."""
    parts: gl.tuple = ()
    for part in gl.static_range(len(context)):
        parts += (_decayed_part(context[part], decay),)
    return parts


@gluon.jit
def _decayed_part(part: gl.tensor, decay: gl.tensor) -> gl.tensor:
    count: gl.constexpr = part.shape[1] // 2
    factors = gl.convert_layout(decay, gl.SliceLayout(1, part.type.layout), assert_trivial=True)[:, None]
    return gl.inline_asm_elementwise(
        _decay_code(count), _decay_constraints(count), [part, factors], gl.float32, False, count
    )


@GluonKernel
def hopper_attention_forward_kernel(
    out: gl.tensor,
    stats: gl.tensor,
    live: gl.tensor,
    q_matrix: gl.tensor,
    k_matrix: gl.tensor,
    v_matrix: gl.tensor,
    cu_seqlens: gl.tensor,
    origins: gl.tensor,
    key_bias: gl.tensor,
    key_extents: gl.tensor,
    mask: gl.tensor,
    seed: gl.tensor,
    rows_in_use: gl.int32,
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
    blocks = gl.cdiv(length, spec.block_queries)
    scalars = (batch, length, 0, 0, 0, 0, threshold, site)
    plane = find_plane(
        gl.program_id(0) // blocks, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec
    )
    query = (blocks - 1 - gl.program_id(0) % blocks) * spec.block_queries
    out_head = context_head(out, plane, spec)
    context = zero_tile(spec.block_queries, spec)  # [queries, head size]
    if spec.packed:
        grid = (cu_seqlens, batch, length, rows_in_use)
        first_spare, end_spare, stride = spare_rows(query, spec.block_queries, grid, live, plane, spec)
        first_row = plane.first_row.to(gl.int32)
        for row in range(first_spare - first_row, end_spare - first_row, stride):
            store_rows(out_head, row, end_spare - first_row, context, plane, spec)
    if query >= plane.length:
        return

    q_head, k_head, v_head = find_heads(
        q_matrix, k_matrix, v_matrix, spec.qkv, plane.column, plane.key_column
    )
    first, middle, end = key_ranges(query, plane, spec)
    step: gl.constexpr = spec.block_keys
    last = gl.minimum(plane.length, gl.cdiv(end, step) * step)  # no tile needs the keys from here on
    q = buffer_at(buffers(1, spec.block_queries, spec.head_parts, q_head), 0)
    rings = (
        buffers(spec.stages, step, spec.head_parts, k_head),
        buffers(spec.stages, step, spec.head_parts, v_head),
    )
    fetch(q, q_head, query, plane.length, plane, spec)
    fetch(buffer_at(rings[0], 0), k_head, first, last, plane, spec)
    async_copy.commit_group()
    for ahead in gl.static_range(1, spec.stages):
        _fetch_step(rings, (k_head, v_head), ahead, first + ahead * step, last, plane, spec)

    layout: gl.constexpr = product_layout(spec.block_queries, step, spec.warps)
    down = gl.arange(0, spec.block_queries, gl.SliceLayout(1, layout))
    across = gl.arange(0, step, gl.SliceLayout(0, layout))
    peak = gl.full([spec.block_queries], MINUS_INFINITY, gl.float32, gl.SliceLayout(1, layout))
    total = gl.zeros_like(peak)
    await_fetches(spec.stages - 1)
    if spec.queries_in_registers:
        held: gl.tuple = ()
        for part in gl.static_range(len(q)):
            held += (q[part].load(gl.DotOperandLayout(0, layout, 2)),)
        q = held
    products = warpgroup_mma_wait(0, (start_pair_products(q, buffer_at(rings[0], 0), spec),))
    weights, _, peak, total = _softmax(
        products, (peak, total), Place(query, first, down, across), middle, plane, spec
    )
    rounded = weights.to(q[0].dtype)  # [queries, keys]

    slot, spent = 1, 0
    for key in range(first + step, end, step):
        await_fetches(spec.stages - 2)
        pending = start_pair_products(q, buffer_at(rings[0], slot), spec)
        sums = start_weighted(context, rounded, buffer_at(rings[1], slot), spec)
        _fetch_step(rings, (k_head, v_head), spent, key + (spec.stages - 1) * step, last, plane, spec)
        products = warpgroup_mma_wait(len(sums), (pending,))
        weights, decay, peak, total = _softmax(
            products, (peak, total), Place(query, key, down, across), middle, plane, spec
        )
        context = _decayed(await_products(0, sums), decay)
        rounded = weights.to(q[0].dtype)
        slot, spent = tl.where(slot == spec.stages - 1, 0, slot + 1), slot

    await_fetches(0)
    sums = start_weighted(context, rounded, buffer_at(rings[1], slot), spec)
    total = finish_softmax(stats, query + down, peak, total, plane, spec)
    context = scale_rows(await_products(0, sums), keep_scale / total)
    tl.debug_barrier()  # the rows pass through shared memory that another warp's product may still read
    store_rows(out_head, query, plane.length, context, plane, spec)
