"""What the attention kernels share: turning products into masked scores, and those into weights.

Tiles are [queries, keys], or [keys, queries] where `key_major` is set. A token is numbered within its
sequence; its position also counts the padding that packing took out.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends.triton.attention.planes import Plane
from fusedlayers.backends.triton.dropout import drop, dropout_factors_at
from fusedlayers.backends.triton.tiles import LOG2_E

MINUS_INFINITY = tl.constexpr(float("-inf"))


class Place(NamedTuple):
    """Where a tile of scores lies. Its offsets count up from zero; Gluon gives them the tile's layout."""

    query: tl.tensor
    key: tl.tensor
    query_offsets: tl.tensor
    key_offsets: tl.tensor


@triton.jit
def place_at(query: tl.tensor, key: tl.tensor, spec: tl.constexpr) -> Place:
    return Place(query, key, tl.arange(0, spec.block_queries), tl.arange(0, spec.block_keys))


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
def mask_entries(place: Place, key_major: tl.constexpr, plane: Plane, spec: tl.constexpr) -> tl.tensor:
    """A tile of the full mask, zero past the sequence's end."""
    queries, keys = place.query + place.query_offsets, place.key + place.key_offsets
    down = by_query(positions_of(queries, plane, spec).to(tl.int64) * plane.mask_query_stride, key_major)
    across = by_key(positions_of(keys, plane, spec) * plane.mask_key_stride, key_major)
    inside = by_query(queries < plane.length, key_major) & by_key(keys < plane.length, key_major)
    return tl.load(plane.mask + down + across, inside, other=0)


@triton.jit
def masked_scores(
    products: tl.tensor,
    place: Place,
    key_major: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
    entries: tl.tensor = None,
) -> tl.tensor:
    """Scaled scores with every mask applied, in natural-log units so that finite masks stay finite.

    A caller that has fetched the tile's `mask_entries` passes them.
    """
    queries, keys = place.query + place.query_offsets, place.key + place.key_offsets
    real_keys = keys < plane.length
    if spec.key_bias:
        first = tl.multiple_of(place.key, keys.shape[0])
        bias = by_key(tl.load(plane.key_bias + first + place.key_offsets), key_major)
    else:
        bias = by_key(tl.where(real_keys, 0.0, MINUS_INFINITY), key_major)
    if spec.mask:
        if entries is None:
            entries = mask_entries(place, key_major, plane, spec)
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
    place: Place,
    key_major: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """Zero the dropped entries. Callers apply `keep_scale` once, after their sums."""
    query_factors = by_query(
        dropout_factors_at(plane.query_seed, place.query, place.query_offsets), key_major
    )
    key_factors = by_key(dropout_factors_at(plane.key_seed, place.key, place.key_offsets), key_major)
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
def query_range(key: tl.tensor, plane: Plane, spec: tl.constexpr) -> tl.tuple:
    """The blocks of queries whose `key_ranges` hold this block of keys start in [first, end)."""
    step: tl.constexpr = spec.block_queries
    first = key // step * step if spec.causal else key * 0
    end = tl.where((key < plane.end_key) & (key + spec.block_keys > plane.first_key), plane.length, 0)
    if spec.window:
        first = tl.maximum(first, key - spec.window + 1) // step * step
        end = tl.minimum(end, tl.cdiv(key + spec.block_keys - 1 + spec.window, step) * step)
    return first, end


@triton.jit
def unless_lone_key(factor: tl.tensor, length: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A lone key has a weight of 1 whatever its score, so that score's gradient is only rounding error."""
    return tl.where(length > 1, 0.0 if spec.window == 1 else factor, 0.0)


@triton.jit
def store_statistic(
    stats: tl.tensor, row: tl.tensor, queries: tl.tensor, values: tl.tensor, plane: Plane
) -> None:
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
def raise_peaks(scores: tl.tensor, peak: tl.tensor, masked: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    """Each query's new peak, the shift of its scores, and the factor by which its earlier weights decay.

    `scores` are `masked_scores` if the tile is `masked`, and otherwise the bare products.
    """
    if masked:
        best = tl.max(scores, 1)
    else:
        best = (tl.min(scores, 1) if spec.scale < 0 else tl.max(scores, 1)) * spec.scale
    new_peak = tl.maximum(peak, best)
    if spec.slack:
        new_peak = tl.where(new_peak - peak > spec.slack, new_peak, peak)
    shift = tl.where(new_peak == MINUS_INFINITY, 0.0, new_peak) if masked else new_peak
    return new_peak, shift, tl.exp2((peak - shift) * LOG2_E)


@triton.jit
def shifted_weights(
    scores: tl.tensor, shift: tl.tensor, masked: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    if masked:
        exponents = (scores - shift[:, None]) * LOG2_E
    else:
        exponents = tl.fma(scores, spec.scale * LOG2_E, (shift * -LOG2_E)[:, None])
    return tl.exp2(exponents)


@triton.jit
def finish_softmax(
    stats: tl.tensor, queries: tl.tensor, peak: tl.tensor, total: tl.tensor, plane: Plane, spec: tl.constexpr
) -> tl.tensor:
    """Store what backward needs, and return each query's divisor. One that sees no key gets zero context."""
    peak = tl.where(total == 0, 0.0, peak)
    total = tl.where(total == 0, 1.0, total)
    if stats is not None:
        first_row = plane.index * (3 if spec.biased else 1)
        store_statistic(stats, first_row, queries, peak * LOG2_E + tl.log2(total), plane)
        if spec.biased:
            store_statistic(stats, first_row + 1, queries, peak, plane)
            store_statistic(stats, first_row + 2, queries, tl.log2(total), plane)
    return total


@triton.jit
def probabilities(
    products: tl.tensor,
    softmax_stats: tl.tuple,
    place: Place,
    key_major: tl.constexpr,
    masked: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
    entries: tl.tensor = None,
) -> tl.tensor:
    """Forward's softmax again, before dropout."""
    peak, log_sum = softmax_stats
    if masked:
        scores = masked_scores(products, place, key_major, plane, spec, entries)
        exponents = (scores - by_query(peak, key_major)) * LOG2_E - by_query(log_sum, key_major)
    else:
        exponents = products * (spec.scale * LOG2_E) - by_query(log_sum, key_major)
    return tl.exp2(exponents)


@triton.jit
def key_major_gradients(
    weights: tl.tensor, dropped: tl.tensor, grad_weights: tl.tensor, expected: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """The gradient of a [keys, queries] tile of scores, divided by dropout's `keep_scale`."""
    if spec.dropout:
        grad_scores = dropped * grad_weights - weights * expected[None, :]
    else:
        grad_scores = weights * (grad_weights - expected[None, :])
    return grad_scores
