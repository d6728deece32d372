"""Finds the rows and columns of one head of one sequence, which is called a *plane*, and moves its tiles.

Planes are numbered `sequence * query heads + query head`. Q, K and V are read in place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends.protocols import attention
from fusedlayers.backends.triton.attention.parts import zero_parts
from fusedlayers.backends.triton.dropout import dropout_keys
from fusedlayers.backends.triton.tiles import live_rows, load_tile, store_tile

KEY_TILE = tl.constexpr(attention.KEY_TILE)


class Plane(NamedTuple):
    """Fields for features that the spec turns off hold zero."""

    first_row: tl.tensor
    row_step: tl.tensor
    column: tl.tensor  # of the head, among the queries' columns
    key_column: tl.tensor  # and among those of the keys or the values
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


class Head(NamedTuple):
    """One head's columns of a matrix that has a row for each token."""

    matrix: tl.tensor
    stride: tl.tensor
    column: tl.tensor


@triton.jit
def find_plane(
    index: tl.tensor,
    cu_seqlens: tl.tensor,
    origins: tl.tensor,
    key_bias: tl.tensor,
    key_extents: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    scalars: tl.tuple,
    spec: tl.constexpr,
) -> Plane:
    batch, padded_length, batch_stride, head_stride, query_stride, key_stride, threshold, site = scalars
    align: tl.constexpr = spec.mask_alignment  # `n // align * align` tells the compiler what divides n
    sequence = (index // spec.heads).to(tl.int64)
    head = index % spec.heads
    length = padded_length // align * align
    first_origin = sequence * length
    first_row, row_step, my_origins = first_origin, 1, 0
    if spec.packed:
        start = tl.load(cu_seqlens + sequence)
        length = tl.load(cu_seqlens + sequence + 1) - start
        first_row = start.to(tl.int64)
        my_origins = origins + first_row
    elif spec.sequence_first:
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
        query_seed, key_seed = dropout_keys(seed, site, index)
    return Plane(
        first_row,
        row_step,
        head * spec.head_size,
        head // spec.group * spec.head_size,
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
def find_heads(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    placement: tl.constexpr,
    column: tl.tensor,
    key_column: tl.tensor,
) -> tl.tuple:
    """A head each of Q, K and V, or of their gradients. None stands for the matrix before it."""
    k_matrix = q if k is None else k
    v_matrix = k_matrix if v is None else v
    return (
        Head(q, placement[0][0], placement[0][1] + column),
        Head(k_matrix, placement[1][0], placement[1][1] + key_column),
        Head(v_matrix, placement[2][0], placement[2][1] + key_column),
    )


@triton.jit
def context_head(matrix: tl.tensor, plane: Plane, spec: tl.constexpr) -> Head:
    """The plane's head of the context, or of its gradient."""
    return Head(matrix, spec.heads * spec.head_size, plane.column)


@triton.constexpr_function
def part_size(part: int, head_size: int, widths: tuple[int, ...]) -> int:
    """How many of a part's columns belong to the head."""
    return min(widths[part], head_size - part * widths[0])


@triton.jit
def _load_part(
    head: Head,
    part: tl.constexpr,
    start: tl.tensor,
    block: tl.constexpr,
    whole: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    width: tl.constexpr = spec.head_parts[part]
    size: tl.constexpr = part_size(part, spec.head_size, spec.head_parts)
    column = head.column + part * spec.head_parts[0]
    stride = plane.row_step * head.stride
    if whole and size == width:
        corner = head.matrix + (plane.first_row + start * plane.row_step) * head.stride + column
        tile = tl.load(corner + (tl.arange(0, block)[:, None] * stride + tl.arange(0, width)[None, :]))
    else:
        base = head.matrix + plane.first_row * head.stride + column
        tile = load_tile(base, start, 0, plane.length, size, stride, block, width)
    return tile


@triton.jit
def stream_head(
    head: Head, start: tl.tensor, block: tl.constexpr, whole: tl.constexpr, plane: Plane, spec: tl.constexpr
) -> tl.tuple:
    """As `load_head`, without bounds checks if the tile is `whole`: inside the sequence."""
    parts: tl.tuple = ()
    for part in tl.static_range(len(spec.head_parts)):
        parts += (_load_part(head, part, start, block, whole, plane, spec),)
    return parts


@triton.jit
def load_head(
    head: Head, start: tl.tensor, block: tl.constexpr, plane: Plane, spec: tl.constexpr
) -> tl.tuple:
    """The parts of a [block, head size] tile, zero past the sequence's end."""
    return stream_head(head, start, block, False, plane, spec)


@triton.jit
def _store_parts(
    base: tl.tensor, start: tl.tensor, rows: tl.tensor, stride: tl.tensor, parts: tl.tuple, spec: tl.constexpr
) -> None:
    for part in tl.static_range(len(parts)):
        corner = base + part * spec.head_parts[0]
        store_tile(
            corner, start, 0, rows, part_size(part, spec.head_size, spec.head_parts), stride, parts[part]
        )


@triton.jit
def store_head(head: Head, start: tl.tensor, parts: tl.tuple, plane: Plane, spec: tl.constexpr) -> None:
    """Rounds to the matrix's dtype."""
    base = head.matrix + plane.first_row * head.stride + head.column
    _store_parts(base, start, plane.length, plane.row_step * head.stride, parts, spec)


@triton.jit
def spare_rows(
    start: tl.tensor, block: tl.constexpr, grid: tl.tuple, live: tl.tensor, plane: Plane, spec: tl.constexpr
) -> tl.tuple:
    """A packed matrix can end in rows of no sequence. This is the range of a program's blocks of them."""
    cu_seqlens, batch, padded_length, rows = grid
    span = tl.cdiv(padded_length, block) * block
    first = tl.load(cu_seqlens + batch) + plane.index // spec.heads * span + start
    return first, live_rows(rows, live), batch * span


@triton.jit
def clear_spare_rows(
    head: Head,
    start: tl.tensor,
    block: tl.constexpr,
    grid: tl.tuple,
    live: tl.tensor,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    if spec.packed:
        first, rows, stride = spare_rows(start, block, grid, live, plane, spec)
        for row in tl.range(first, rows, stride, num_stages=1):
            _store_parts(head.matrix + head.column, row, rows, head.stride, zero_parts(block, spec), spec)
