"""What the attention kernels share: turning products into masked scores, and those into weights.

Tiles are [queries, keys], or [keys, queries] where `key_major` is set. `query` and `key` are a tile's first
tokens. A token is numbered within its sequence; its position also counts the padding that packing took out.
"""

import triton
import triton.language as tl

from fusedlayers.backends.triton.attention.planes import Plane
from fusedlayers.backends.triton.dropout import drop, dropout_factors
from fusedlayers.backends.triton.tiles import LOG2_E

MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def by_query(vector: tl.tensor, key_major: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 0 if key_major else 1)


@triton.jit
def by_key(vector: tl.tensor, key_major: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 1 if key_major else 0)


@triton.jit
def positions_of(tokens: tl.tensor, plane: Plane, spec: tl.constexpr) -> tl.tensor:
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
        down = by_query(positions_of(queries, plane, spec).to(tl.int64) * plane.mask_query_stride, key_major)
        across = by_key(positions_of(keys, plane, spec) * plane.mask_key_stride, key_major)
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
    if spec.window:
        # Keys before the window wrap around to large offsets, so one comparison checks both of its ends.
        starts = by_query(positions_of(queries, plane, spec) - (spec.window - 1), key_major).to(tl.uint32)
        offsets = by_key(positions_of(keys, plane, spec), key_major).to(tl.uint32) - starts
        scores = tl.where(offsets < 2 * spec.window - 1, scores, MINUS_INFINITY)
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
    if spec.window:
        # Positions are at least as far apart as their tokens, so these bounds hold for packed rows too.
        first = tl.maximum(first, query - spec.window + 1) // spec.block_keys * spec.block_keys
        end = tl.minimum(end, query + spec.block_queries - 1 + spec.window)
    middle = tl.maximum(first, middle // spec.block_keys * spec.block_keys)
    if spec.masks_every_tile:
        middle = first
    return first, middle, tl.where(query < plane.length, end, 0)


@triton.jit
def unless_lone_key(factor: tl.tensor, length: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A lone key has a weight of 1 whatever its score, so that score's gradient is only rounding error."""
    return tl.where(length > 1, 0.0 if spec.window == 1 else factor, 0.0)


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
