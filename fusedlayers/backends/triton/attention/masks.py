"""Prepares a key mask for the attention kernels, and computes the gradient of a float mask."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.attention import Attention, Heads, KeyBias, Sequences, key_bias_shape
from fusedlayers.backends.triton.attention.backward import score_gradients
from fusedlayers.backends.triton.attention.planes import (
    Plane,
    context_head,
    find_heads,
    find_plane,
    load_head,
)
from fusedlayers.backends.triton.attention.scores import (
    MINUS_INFINITY,
    load_softmax_stats,
    load_statistic,
    unless_lone_key,
)
from fusedlayers.backends.triton.attention.spec import AttentionArguments, broadcast_strides
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _ScanSpec(Spec):
    only_mask: bool
    block: int = 1024


@triton.jit
def _key_bias(
    row: tl.tensor,
    stride: tl.tensor,
    origins: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    positions = keys
    if origins is not None:
        positions = tl.load(origins + keys, keys < count, other=0) % length
    entries = tl.load(row + positions.to(tl.int64) * stride, keys < count, other=0)
    if entries.dtype.is_int():
        bias = tl.where(entries != 0, MINUS_INFINITY, 0.0)
    else:
        bias = entries.to(tl.float32)
    return tl.where(keys < count, bias, MINUS_INFINITY)


@Kernel
def _scan_key_mask_kernel(
    key_mask: tl.tensor,
    cu_seqlens: tl.tensor,
    origins: tl.tensor,
    key_bias: tl.tensor,
    key_extents: tl.tensor,
    length: tl.int32,
    bias_stride: tl.int32,
    batch_stride: tl.int64,
    key_stride: tl.int64,
    spec: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    row = key_mask + sequence * batch_stride
    count = length
    if cu_seqlens is not None:
        start = tl.load(cu_seqlens + sequence)
        count = tl.load(cu_seqlens + sequence + 1) - start
        origins += start

    # A key 1e4 below the best one has no weight, unless another mask hides the best one.
    floor = tl.full((), MINUS_INFINITY, tl.float32)
    if spec.only_mask:
        for key in range(0, count, spec.block):
            bias = _key_bias(row, key_stride, origins, key + tl.arange(0, spec.block), count, length)
            floor = tl.maximum(floor, tl.max(bias, 0))
        floor = tl.where(tl.abs(floor) < 1e4, floor - 1e4, MINUS_INFINITY)

    first, end, first_biased = count, count * 0, count
    for key in range(0, bias_stride, spec.block):
        keys = key + tl.arange(0, spec.block)
        bias = _key_bias(row, key_stride, origins, keys, count, length)
        hidden = bias <= floor
        tl.store(
            key_bias + sequence * bias_stride + keys,
            tl.where(hidden, MINUS_INFINITY, bias),
            keys < bias_stride,
        )
        first = tl.minimum(first, tl.min(tl.where(hidden, count, keys), 0))
        end = tl.maximum(end, tl.max(tl.where(hidden, 0, keys + 1), 0))
        first_biased = tl.minimum(
            first_biased, tl.min(tl.where((bias != 0) & (keys >= first), keys, count), 0)
        )
    tl.store(key_extents + 3 * sequence, tl.minimum(first, end))
    tl.store(key_extents + 3 * sequence + 1, tl.minimum(first_biased, end))
    tl.store(key_extents + 3 * sequence + 2, end)


def scan_key_mask(plan: Planner, key_mask: Slot, sequences: Sequences, only_mask: bool) -> KeyBias:
    """An fp32 bias for each sequence's keys, and the extents that let attention skip hidden blocks."""
    key_bias = plan.empty(key_bias_shape(sequences), plan.float32)
    key_extents = plan.empty((sequences.batch, 3), plan.int32)
    scalars = (sequences.length, key_bias.shape[1], *broadcast_strides(key_mask))
    tensors = (key_mask, sequences.cu_seqlens, sequences.origins, key_bias, key_extents)
    _scan_key_mask_kernel.launch(plan, sequences.batch, tensors, scalars, _ScanSpec(only_mask, warps=4))
    return KeyBias(key_bias, key_extents)


@triton.jit
def _tile_gradient(
    tensors: tl.tuple, query: tl.tensor, key: tl.tensor, plane: Plane, spec: tl.constexpr
) -> tl.tensor:
    """Of the scores of one tile of tokens."""
    q_head, k_head, v_head, grad_context, stats, expectations = tensors
    q = load_head(q_head, query, spec.block_queries, plane, spec)
    k = load_head(k_head, key, spec.block_keys, plane, spec)
    v = load_head(v_head, key, spec.block_keys, plane, spec)
    grad = load_head(context_head(grad_context, plane, spec), query, spec.block_queries, plane, spec)
    expected = load_statistic(expectations, plane.index, query, 0.0, False, plane, spec)
    softmax_stats = load_softmax_stats(stats, query, False, True, plane, spec)
    return score_gradients(q, k, v, grad, softmax_stats, expected, query, key, True, plane, spec)


@triton.jit
def _tokens_at(
    token_rows: tl.tensor, start: tl.tensor, block: tl.constexpr, length: tl.tensor, plane: Plane
) -> tl.tuple:
    """The token at each of a block of positions, negative at padding, and the range of their tiles."""
    positions = start + tl.arange(0, block)
    rows = tl.load(token_rows + plane.first_origin + positions, positions < length, other=-1)
    tokens = tl.where(rows < 0, -1, rows - plane.first_row.to(tl.int32))
    return tokens, tl.min(tl.where(tokens < 0, length, tokens), 0) // block * block, tl.max(tokens, 0) + 1


@triton.jit
def _add_packed_gradient(
    total: tl.tensor,
    tensors: tl.tuple,
    token_rows: tl.tensor,
    corner: tl.tuple,
    length: tl.tensor,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """`total` is a tile of positions. Its tokens lie in up to four tiles; in one if padding comes last."""
    queries, first_query, end_query = _tokens_at(token_rows, corner[0], spec.block_queries, length, plane)
    keys, first_key, end_key = _tokens_at(token_rows, corner[1], spec.block_keys, length, plane)
    for query in tl.range(first_query, end_query, spec.block_queries, num_stages=1):
        down = tl.broadcast_to((queries - query)[:, None], total.shape)
        for key in tl.range(first_key, end_key, spec.block_keys, num_stages=1):
            across = tl.broadcast_to((keys - key)[None, :], total.shape)
            inside = (down >= 0) & (down < spec.block_queries) & (across >= 0) & (across < spec.block_keys)
            tile = _tile_gradient(tensors, query, key, plane, spec)
            tile = tl.gather(tile, down & (spec.block_queries - 1), 0)
            total += tl.where(inside, tl.gather(tile, across & (spec.block_keys - 1), 1), 0.0)
    return total


@Kernel
def _mask_gradient_kernel(
    grad_context: tl.tensor,
    stats: tl.tensor,
    expectations: tl.tensor,
    grad_mask: tl.tensor,
    token_rows: tl.tensor,
    q_matrix: tl.tensor,
    k_matrix: tl.tensor,
    v_matrix: tl.tensor,
    cu_seqlens: tl.tensor,
    origins: tl.tensor,
    key_bias: tl.tensor,
    key_extents: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    mask_sequences: tl.int32,
    mask_heads: tl.int32,
    mask_queries: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    mask_batch_stride: tl.int64,
    mask_head_stride: tl.int64,
    mask_query_stride: tl.int64,
    mask_key_stride: tl.int64,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    # A program owns one tile of the mask's gradient, and sums over the axes that the mask broadcasts.
    key_blocks = tl.cdiv(length, spec.block_keys)
    mask_blocks = tl.cdiv(mask_queries, spec.block_queries)
    key = tl.program_id(0) % key_blocks * spec.block_keys
    mask_block = tl.program_id(0) // key_blocks % mask_blocks
    mask_plane = tl.program_id(0) // key_blocks // mask_blocks
    heads = spec.heads // mask_heads
    blocks = tl.cdiv(length, spec.block_queries) // mask_blocks
    scalars = (
        batch,
        length,
        mask_batch_stride,
        mask_head_stride,
        mask_query_stride,
        mask_key_stride,
        threshold,
        site,
    )

    total = tl.zeros((spec.block_queries, spec.block_keys), tl.float32)
    for step in tl.range(0, batch // mask_sequences * heads * blocks, num_stages=1):
        sequence = mask_plane // mask_heads + step // blocks // heads
        index = sequence * spec.heads + mask_plane % mask_heads + step // blocks % heads
        query = (mask_block + step % blocks) * spec.block_queries
        plane = find_plane(index, cu_seqlens, origins, key_bias, key_extents, mask, seed, scalars, spec)
        q_head, k_head, v_head = find_heads(
            q_matrix, k_matrix, v_matrix, spec.qkv, plane.column, plane.key_column
        )
        tensors = q_head, k_head, v_head, grad_context, stats, expectations
        if spec.packed:
            total = _add_packed_gradient(total, tensors, token_rows, (query, key), length, plane, spec)
        else:
            total += _tile_gradient(tensors, query, key, plane, spec)

    total *= unless_lone_key(keep_scale, length, spec)
    keys = key + tl.arange(0, spec.block_keys)
    mine = grad_mask + mask_plane.to(tl.int64) * mask_queries * length + keys
    if mask_queries == 1:
        tl.store(mine, tl.sum(total, 0), keys < length)
    else:
        rows = (mask_block * spec.block_queries + tl.arange(0, spec.block_queries)).to(tl.int64)[:, None]
        tl.store(mine[None, :] + rows * length, total, (rows < length) & (keys < length)[None, :])


def mask_gradient(
    plan: Planner,
    qkv: Heads,
    attention: Attention,
    stats: Slot,
    grad_context: Slot,
    expectations: Slot,
    shape: tuple[int, ...],
    dtype: DType,
) -> Slot:
    """The gradient of a key mask [batch, length] or of a full mask, whose first three sizes may be 1."""
    sequences, heads, queries, length = shape if len(shape) == 4 else (shape[0], 1, 1, shape[1])
    shared = AttentionArguments(plan, qkv, attention)
    spec = shared.by_queries
    grad = plan.empty(shape, dtype)
    programs = sequences * heads * cdiv(queries, spec.block_queries) * cdiv(length, spec.block_keys)
    tensors = (grad_context, stats, expectations, grad, attention.sequences.token_rows)
    shared.launch(_mask_gradient_kernel, spec, programs, tensors, (sequences, heads, queries))
    return grad
