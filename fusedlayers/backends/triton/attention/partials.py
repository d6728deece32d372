"""Partial sums of the gradients' columns, from which the input projection's bias gets its gradient.

A row holds [dQ | dK | dV]. Each sequence has one for every `spec.partial_rows` of its padded length.
"""

import triton
import triton.language as tl

from fusedlayers.backends.triton.attention.parts import zero_parts
from fusedlayers.backends.triton.attention.planes import Plane, part_size
from fusedlayers.backends.triton.tiles import store_column_sums
from fusedlayers.encoder.description import HeadLayout

QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def partials_width(layout: HeadLayout) -> int:
    return (layout.query_heads + 2 * layout.key_heads) * layout.head_size


@triton.jit
def partial_sums_at(
    partials: tl.tensor,
    start: tl.tensor,
    padded_length: tl.tensor,
    gradient: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """The address of the plane's sums in the row for the tokens from `start` on."""
    row = plane.index // spec.heads * tl.cdiv(padded_length, spec.partial_rows) + start // spec.partial_rows
    width: tl.constexpr = spec.heads * spec.head_size
    key_width: tl.constexpr = width // spec.group
    column = plane.column if gradient == QUERY else width + (gradient - KEY) * key_width + plane.key_column
    return partials + row.to(tl.int64) * (width + 2 * key_width) + column


@triton.jit
def _store_row(base: tl.tensor, tile: tl.tuple, spec: tl.constexpr) -> None:
    for part in tl.static_range(len(tile)):
        store_column_sums(
            base + part * spec.head_parts[0], 0, part_size(part, spec.head_size, spec.head_parts), tile[part]
        )


@triton.jit
def store_zero_partials(
    partials: tl.tensor,
    start: tl.tensor,
    padded_length: tl.tensor,
    gradient: tl.constexpr,
    block: tl.constexpr,
    skip: tl.constexpr,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    """Zero the rows of a block of tokens, but for the first `skip`."""
    for offset in tl.static_range(skip, block // spec.partial_rows):
        first = start + offset * spec.partial_rows
        if first < padded_length:
            base = partial_sums_at(partials, first, padded_length, gradient, plane, spec)
            _store_row(base, zero_parts(1, spec), spec)


@triton.jit
def store_partials(
    partials: tl.tensor,
    start: tl.tensor,
    padded_length: tl.tensor,
    gradient: tl.constexpr,
    tile: tl.tuple,
    plane: Plane,
    spec: tl.constexpr,
) -> None:
    """Sum a [tokens, head size] tile into the first row of its block, and zero the others."""
    _store_row(partial_sums_at(partials, start, padded_length, gradient, plane, spec), tile, spec)
    store_zero_partials(partials, start, padded_length, gradient, tile[0].shape[0], 1, plane, spec)
