"""Dropout that stores no mask: any kernel can work out any element's fate from the seed.

An element's draw is the 32-bit product of a random odd factor for its row and one for its column, and
it is kept if the draw reaches a threshold. The ratio of any two draws is uniformly random, so draws are
pairwise independent, and the cost is one multiplication an element in either orientation of a tile.
Each factor is in turn a product of hashes of `index % 32` and `index // 32`, so a loop over tiles
hashes only the second.
"""

import triton
import triton.language as tl

ATTENTION_SITE = tl.constexpr(0)


@triton.jit
def dropout_keys(seed: tl.tensor, site: tl.tensor, plane: tl.tensor) -> tl.tuple:
    """Keys for the rows and the columns of one matrix. `seed` points to two int32 values."""
    counter = tl.load(seed + 1).to(tl.uint32)
    zero = counter * 0
    row_key, column_key, _, _ = tl.philox(
        tl.load(seed), counter, (zero + site).to(tl.uint32), (zero + plane).to(tl.uint32), zero, n_rounds=7
    )
    return row_key, column_key


@triton.jit
def _odd_hash(x: tl.tensor) -> tl.tensor:
    # The multipliers and shifts of MurmurHash3's 32-bit finaliser.
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return (x ^ (x >> 16)) | 1


@triton.jit
def draw_each(key: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return _odd_hash(key + indices.to(tl.uint32))


@triton.jit
def dropout_factors_at(key: tl.tensor, start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """For consecutive rows or columns. `offsets` count up from zero, and their number divides `start`."""
    offsets, first = offsets.to(tl.uint32), tl.cast(start, tl.uint32)
    if offsets.shape[0] < 32:
        offsets += first & 31
    return _odd_hash(key + (offsets & 31)) * _odd_hash(key + 32 + (first >> 5) + (offsets >> 5))


@triton.jit
def drop(values: tl.tensor, draws: tl.tensor, threshold: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """`values` where the draw reaches `threshold`, and zero elsewhere."""
    threshold = threshold.to(tl.uint32)
    if ptx:
        # Left to itself, LLVM packs the comparisons into bit masks and selects on 16-bit halves,
        # which adds about two instructions an element.
        code: tl.constexpr = "{ .reg .pred p; setp.ge.u32 p, $2, $3; selp.f32 $0, $1, 0f00000000, p; }"
        result = tl.inline_asm_elementwise(code, "=f,f,r,r", [values, draws, threshold], tl.float32, True, 1)
    else:
        result = tl.where(draws >= threshold, values, 0.0)
    return result


@triton.jit
def dropout_scales(
    keys: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    ptx: tl.constexpr,
) -> tl.tensor:
    """`keep_scale` or zero for each element of `tile`, whose corner is at (`row`, `column`)."""
    place = row, column, tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
    return dropout_scales_at(keys, place, threshold, keep_scale, ptx)


@triton.jit
def dropout_scales_at(
    keys: tl.tuple, place: tl.tuple, threshold: tl.tensor, keep_scale: tl.tensor, ptx: tl.constexpr
) -> tl.tensor:
    """`place` is a tile's first row and column, then its offsets down and across."""
    row, column, down, across = place
    draws = dropout_factors_at(keys[0], row, down)[:, None]
    draws *= dropout_factors_at(keys[1], column, across)[None, :]
    return drop(keep_scale, draws, threshold, ptx)
