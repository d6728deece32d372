"""Partial sums of the gradients' columns, from which the input projection's bias gets its gradient.

A row holds [dQ | dK | dV]. Each sequence has one for every `spec.partial_rows` of its padded length.
"""

import triton
import triton.language as tl

from fusedlayers.backends.triton.attention.planes import Plane
from fusedlayers.backends.triton.tiles import store_column_sums
from fusedlayers.encoder.description import HeadLayout

QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def partials_width(layout: HeadLayout) -> int:
    return (layout.query_heads + 2 * layout.key_heads) * layout.head_size


@triton.jit
def _store_row(
    partials: tl.tensor, row: tl.tensor, part: tl.constexpr, tile: tl.tensor, plane: Plane, spec: tl.constexpr
) -> None:
    width: tl.constexpr = spec.heads * spec.head_size
    key_width: tl.constexpr = width // spec.group
    column = plane.column if part == QUERY else width + (part - KEY) * key_width + plane.key_column
    store_column_sums(partials + row.to(tl.int64) * (width + 2 * key_width) + column, 0, spec.head_size, tile)


@triton.jit
def store_zero_partials(
    partials: tl.tensor,
    start: tl.tensor,
    padded_length: tl.tensor,
    part: tl.constexpr,
    block: tl.constexpr,
    skip: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    """Zero the rows of a block of tokens, but for the first `skip`."""
    rows = tl.cdiv(padded_length, spec.partial_rows)
    for offset in tl.static_range(skip, block // spec.partial_rows):
        row = start // spec.partial_rows + offset
        if row < rows:
            zeros = tl.zeros((1, spec.block_head), tl.float32)
            _store_row(partials, plane.index // spec.heads * rows + row, part, zeros, plane, spec)


@triton.jit
def store_partials(
    partials: tl.tensor,
    start: tl.tensor,
    padded_length: tl.tensor,
    part: tl.constexpr,
    tile: tl.tensor,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    """Sum a [tokens, head size] tile into the first row of its block, and zero the others."""
    row = plane.index // spec.heads * tl.cdiv(padded_length, spec.partial_rows) + start // spec.partial_rows
    _store_row(partials, row, part, tile, plane, spec)
    store_zero_partials(partials, start, padded_length, part, tile.shape[0], 1, plane, spec)
