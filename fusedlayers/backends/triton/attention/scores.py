"""What the attention kernels share: finding a head's rows, and turning products into masked scores.

Q, K and V are read in place from one [tokens, 3 * width] matrix. A *plane* is one head of one
sequence. Tiles are [queries, keys], or [keys, queries] where `key_major` is set.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends import arguments
from fusedlayers.backends.triton.dropout import ATTENTION_SITE, drop, dropout_factors, dropout_keys
from fusedlayers.backends.triton.tiles import LOG2_E, load_tile, store_column_sums, store_tile

MINUS_INFINITY = tl.constexpr(float("-inf"))
KEY_TILE = tl.constexpr(arguments.KEY_TILE)
QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Plane(NamedTuple):
    """Fields for features that the spec turns off hold zero."""

    first_row: tl.tensor
    row_step: tl.tensor
    column: tl.tensor
    length: tl.tensor
    index: tl.tensor
    stats_stride: tl.tensor
    first_origin: tl.tensor
    origins: tl.tensor
    key_bias: tl.tensor
    first_key: tl.tensor  # keys outside [first_key, end_key) are hidden from every query
    end_unbiased: tl.tensor  # keys in [first_key, end_unbiased) have no key bias
    end_key: tl.tensor
    mask: tl.tensor
    mask_query_stride: tl.tensor
    mask_key_stride: tl.tensor
    query_seed: tl.tensor
    key_seed: tl.tensor
    threshold: tl.tensor


@triton.jit
def find_plane(
    index: tl.tensor,
    starts: tl.tensor,
    origins: tl.tensor,
    key_bias: tl.tensor,
    key_extents: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    scalars: tl.tuple,
    spec: tl.constexpr,
) -> Plane:
    batch, padded_length, batch_stride, head_stride, query_stride, key_stride, threshold = scalars
    align: tl.constexpr = spec.mask_alignment  # `n // align * align` tells the compiler what divides n
    sequence = (index // spec.heads).to(tl.int64)
    head = index % spec.heads
    length = padded_length // align * align
    first_origin = sequence * length
    first_row, row_step, my_origins = first_origin, 1, 0
    if spec.packed:
        start = tl.load(starts + sequence)
        length = tl.load(starts + sequence + 1) - start
        first_row = start.to(tl.int64)
        my_origins = origins + first_row
    elif spec.interleaved:
        first_row, row_step = sequence, batch.to(tl.int64)

    my_bias, first_key, end_unbiased, end_key = 0, 0, length, length
    if spec.key_bias:
        my_bias = key_bias + sequence * ((padded_length + KEY_TILE - 1) // KEY_TILE * KEY_TILE)
        first_key = tl.load(key_extents + 3 * sequence)
        end_unbiased = tl.load(key_extents + 3 * sequence + 1)
        end_key = tl.load(key_extents + 3 * sequence + 2)

    my_mask = 0
    if spec.mask:
        my_mask = mask + (sequence * batch_stride + head.to(tl.int64) * head_stride) // align * align
        query_stride = query_stride // align * align
        if align > 1:
            key_stride = 1

    query_seed, key_seed = 0, 0
    if spec.dropout:
        query_seed, key_seed = dropout_keys(seed, ATTENTION_SITE, index)
    return Plane(
        first_row,
        row_step,
        head * spec.head_size,
        length,
        index,
        (padded_length + 15) // 16 * 16,
        first_origin,
        my_origins,
        my_bias,
        first_key,
        end_unbiased,
        end_key,
        my_mask,
        query_stride,
        key_stride,
        query_seed,
        key_seed,
        threshold,
    )


@triton.jit
def load_head(
    matrix: tl.tensor,
    part: tl.constexpr,
    parts: tl.constexpr,
    start: tl.tensor,
    block: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """[block, head] from part `part` of a [tokens, parts * width] matrix; zero past the sequence's end."""
    base = matrix + plane.first_row * (parts * spec.width) + (part * spec.width + plane.column)
    stride = plane.row_step * (parts * spec.width)
    return load_tile(base, start, 0, plane.length, spec.head_size, stride, block, spec.block_head)


@triton.jit
def stream_head(
    matrix: tl.tensor,
    part: tl.constexpr,
    parts: tl.constexpr,
    start: tl.tensor,
    block: tl.constexpr,
    whole: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """As `load_head`, without bounds checks if the tile is `whole`: inside the sequence."""
    if whole and spec.head_size == spec.block_head:
        row = plane.first_row + start * plane.row_step
        corner = matrix + row * (parts * spec.width) + (part * spec.width + plane.column)
        down = tl.arange(0, block)[:, None] * (plane.row_step * (parts * spec.width))
        tile = tl.load(corner + (down + tl.arange(0, spec.block_head)[None, :]))
    else:
        tile = load_head(matrix, part, parts, start, block, plane, spec)
    return tile


@triton.jit
def store_head(
    matrix: tl.tensor,
    part: tl.constexpr,
    parts: tl.constexpr,
    start: tl.tensor,
    tile: tl.tensor,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    base = matrix + plane.first_row * (parts * spec.width) + (part * spec.width + plane.column)
    store_tile(base, start, 0, plane.length, spec.head_size, plane.row_step * (parts * spec.width), tile)


@triton.jit
def clear_spare_rows(
    matrix: tl.tensor,
    part: tl.constexpr,
    parts: tl.constexpr,
    start: tl.tensor,
    block: tl.constexpr,
    layout: tl.tuple,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    """A packed matrix can end in rows of no sequence. The n-th padded position zeroes the n-th of them."""
    if spec.packed:
        starts, batch, padded_length, rows = layout
        real_rows = tl.load(starts + batch)
        corner = real_rows + plane.first_origin - plane.first_row - plane.length + start
        if (start + block > plane.length) & (corner < rows):
            offset, column = tl.arange(0, block)[:, None], tl.arange(0, spec.block_head)[None, :]
            padding = (start + offset >= plane.length) & (start + offset < padded_length)
            target = matrix + (corner + offset) * (parts * spec.width) + (part * spec.width + plane.column)
            tl.store(target + column, 0.0, padding & (corner + offset < rows) & (column < spec.head_size))


@triton.jit
def store_bias_partial(
    partials: tl.tensor, row: tl.tensor, part: tl.constexpr, tile: tl.tensor, plane: Plane, spec: tl.constexpr
) -> None:
    base = partials + row.to(tl.int64) * (3 * spec.width) + (part * spec.width + plane.column)
    store_column_sums(base, 0, spec.head_size, tile)


@triton.jit
def by_query(vector: tl.tensor, key_major: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 0 if key_major else 1)


@triton.jit
def by_key(vector: tl.tensor, key_major: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 1 if key_major else 0)


@triton.jit
def _positions(tokens: tl.tensor, plane: Plane, spec: tl.constexpr) -> tl.tensor:
    if spec.packed:
        positions = tl.load(plane.origins + tokens, tokens < plane.length, other=0) - plane.first_origin
    else:
        positions = tokens
    return positions


@triton.jit
def masked_scores(
    products: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    key_major: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """Scaled scores with every mask applied, in natural-log units so that finite masks stay finite."""
    queries = query + tl.arange(0, spec.block_queries)
    keys = key + tl.arange(0, spec.block_keys)
    real_keys = keys < plane.length
    if spec.key_bias:
        bias = by_key(
            tl.load(plane.key_bias + tl.multiple_of(key, spec.block_keys) + tl.arange(0, spec.block_keys)),
            key_major,
        )
    else:
        bias = by_key(tl.where(real_keys, 0.0, MINUS_INFINITY), key_major)
    if spec.mask:
        down = by_query(_positions(queries, plane, spec).to(tl.int64) * plane.mask_query_stride, key_major)
        across = by_key(_positions(keys, plane, spec) * plane.mask_key_stride, key_major)
        inside = by_query(queries < plane.length, key_major) & by_key(real_keys, key_major)
        entries = tl.load(plane.mask + down + across, inside, other=0)
        if entries.dtype.is_int():
            bias = tl.where(entries != 0, MINUS_INFINITY, bias)
        else:
            bias = bias + entries.to(tl.float32)
    # One explicit rounding: beside a mask of -1e9, backward must round exactly as forward did.
    scores = tl.fma(products, spec.scale, bias)
    if spec.causal:
        scores = tl.where(by_key(keys, key_major) <= by_query(queries, key_major), scores, MINUS_INFINITY)
    return scores


@triton.jit
def drop_weights(
    tile: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    key_major: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """Zero the dropped entries. Callers apply `keep_scale` once, after their sums."""
    query_factors = by_query(dropout_factors(plane.query_seed, query, spec.block_queries), key_major)
    key_factors = by_key(dropout_factors(plane.key_seed, key, spec.block_keys), key_major)
    return drop(tile, query_factors * key_factors, plane.threshold, spec.ptx)


@triton.jit
def key_ranges(query: tl.tensor, plane: Plane, spec: tl.constexpr) -> tl.tuple:
    """For a block of queries: keys in [first, middle) need no masking, those in [middle, end) do."""
    first = plane.first_key // spec.block_keys * spec.block_keys
    middle, end = tl.where(first == plane.first_key, plane.end_unbiased, 0), plane.end_key
    if spec.causal:
        middle, end = tl.minimum(middle, query + 1), tl.minimum(end, query + spec.block_queries)
    middle = tl.maximum(first, middle // spec.block_keys * spec.block_keys)
    if spec.mask:
        middle = first
    return first, middle, tl.where(query < plane.length, end, 0)


@triton.jit
def store_statistic(
    stats: tl.tensor, row: tl.tensor, query: tl.tensor, values: tl.tensor, plane: Plane
) -> None:
    queries = query + tl.arange(0, values.shape[0])
    tl.store(stats + row.to(tl.int64) * plane.stats_stride + queries, values, queries < plane.length)


@triton.jit
def load_statistic(
    stats: tl.tensor,
    row: tl.tensor,
    query: tl.tensor,
    past_end: tl.constexpr,
    whole: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """One fp32 value for each query of a block."""
    queries = query + tl.arange(0, spec.block_queries)
    pointers = stats + row.to(tl.int64) * plane.stats_stride + queries
    if whole:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, queries < plane.length, other=past_end)
    return values


@triton.jit
def load_softmax_stats(
    stats: tl.tensor,
    query: tl.tensor,
    whole: tl.constexpr,
    masked: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tuple:
    """Each query's peak score and log2 of its sum, such that p = 2 ** ((score - peak) * log2(e) - log_sum).

    Tiles under a mask get them apart, since -1e9 + log_sum would round log_sum away. Otherwise peak is 0.
    """
    first_row = plane.index * (3 if spec.biased else 1)
    if spec.biased and masked:
        peak = load_statistic(stats, first_row + 1, query, 0.0, whole, plane, spec)
        log_sum = load_statistic(stats, first_row + 2, query, -MINUS_INFINITY, whole, plane, spec)
    else:
        peak = tl.zeros((spec.block_queries,), tl.float32)
        log_sum = load_statistic(stats, first_row, query, -MINUS_INFINITY, whole, plane, spec)
    return peak, log_sum


@triton.jit
def probabilities(
    products: tl.tensor,
    softmax_stats: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    key_major: tl.constexpr,
    masked: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """Forward's softmax again, before dropout."""
    peak, log_sum = softmax_stats
    if masked:
        scores = masked_scores(products, query, key, key_major, plane, spec)
        exponents = (scores - by_query(peak, key_major)) * LOG2_E - by_query(log_sum, key_major)
    else:
        exponents = products * (spec.scale * LOG2_E) - by_query(log_sum, key_major)
    return tl.exp2(exponents)
