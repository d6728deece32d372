"""A stable sort of the rows by table entry, for up to three lookups at once and without atomics.

A key's place is the number of smaller keys. The first kernel counts them within chunks of rows, by comparing
all pairs. The second counts them in every sorted chunk, by binary search. A key is
`entry * _CHUNK + row % _CHUNK`, so that no two in a chunk are equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.backends.triton.tiles import live_rows
from fusedlayers.runtime.planner import Planner, Slot

_CHUNK_BITS = 10
_CHUNK = 1 << _CHUNK_BITS


class SortedRows(NamedTuple):
    """Both are int32, and hold nothing for a lookup that was left out."""

    order: Slot  # [lookups, rows]: the rows in use, by entry and then by row; entry -1 comes first
    starts: Slot  # [lookups, largest table + 1]: where each entry's rows begin in `order`


@dataclass(frozen=True)
class _SortSpec(Spec):
    block_keys: int
    block_chunks: int = 8
    chunk: int = _CHUNK
    chunk_bits: int = _CHUNK_BITS


@triton.jit
def share_of_program(
    size_0: tl.tensor, size_1: tl.tensor, size_2: tl.tensor, programs: tl.tensor
) -> tl.tuple:
    """This program's lookup, that table's size, and its number among the `programs` of the lookup."""
    lookup = tl.program_id(0) // programs
    size = tl.where(lookup == 0, size_0, tl.where(lookup == 1, size_1, size_2))
    return lookup.to(tl.int64), size, tl.program_id(0) % programs


def table_sizes(tables: Sequence[Slot | None]) -> list[int]:
    """The three sizes that `share_of_program` takes. Zero leaves a lookup out."""
    return [table.shape[0] if table else 0 for table in (*tables, None, None)[:3]]


@triton.jit
def _load_keys(
    entries: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    keys: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    entry = tl.load(entries + index, index < rows, other=size)  # rows that are not in use sort last
    return entry.to(keys.dtype.element_ty) * spec.chunk + (index & (spec.chunk - 1))


@Kernel
def _sort_chunks_kernel(
    entries: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    size_0: tl.int32,
    size_1: tl.int32,
    size_2: tl.int32,
    programs: tl.int32,
    total_rows: tl.int32,
    spec: tl.constexpr,
) -> None:
    lookup, size, program = share_of_program(size_0, size_1, size_2, programs)
    row, rows = program * spec.block_keys, live_rows(total_rows, live)
    if (size == 0) | (row >= rows):
        return

    entries += lookup * total_rows
    first = row // spec.chunk * spec.chunk
    index = row + tl.arange(0, spec.block_keys)[:, None]
    mine = _load_keys(entries, index, rows, size, keys, spec)  # [block_keys, 1]
    others = _load_keys(entries, first + tl.arange(0, spec.chunk), rows, size, keys, spec)[None, :]
    place = tl.sum((others < mine).to(tl.int32), 1)[:, None]
    tl.store(keys + lookup * total_rows + first + place, mine, index < rows)


@triton.jit
def _count_smaller(
    keys: tl.tensor, rows: tl.tensor, key: tl.tensor, home: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """How many rows sort before each `key` of the chunk `home`."""
    key = key[:, None]  # a warp's threads then search one chunk, for keys that lie close together
    lowest = key >> spec.chunk_bits << spec.chunk_bits  # of its entry
    count = tl.zeros((spec.block_keys, spec.block_chunks), tl.int32)
    for first in range(0, tl.cdiv(rows, spec.chunk), spec.block_chunks):
        chunks = first + tl.arange(0, spec.block_chunks)[None, :]
        # Rows of the same entry come first if their chunk does.
        bound = tl.where(chunks == home, key, tl.where(chunks < home, lowest + spec.chunk, lowest))
        place = tl.broadcast_to(chunks * spec.chunk, count.shape)
        for level in tl.static_range(1, spec.chunk_bits + 2):
            # Steps of half a chunk down to 1 pass all keys but the last, so a second step of 1 follows.
            step = (spec.chunk >> level) + level // (spec.chunk_bits + 1)
            probe = place + (step - 1)
            place += tl.where(tl.load(keys + probe, probe < rows, other=bound) < bound, step, 0)
        count += place - chunks * spec.chunk
    return tl.sum(count, 1)


@Kernel
def _merge_chunks_kernel(
    keys: tl.tensor,
    live: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    size_0: tl.int32,
    size_1: tl.int32,
    size_2: tl.int32,
    programs: tl.int32,
    total_rows: tl.int32,
    starts_stride: tl.int32,
    spec: tl.constexpr,
) -> None:
    """A lookup's first programs place its rows, and the others find where its entries start."""
    lookup, size, program = share_of_program(size_0, size_1, size_2, programs)
    rows = live_rows(total_rows, live)
    row_programs = tl.cdiv(total_rows, spec.block_keys)
    places_rows = program < row_programs
    first = tl.where(places_rows, program, program - row_programs) * spec.block_keys
    end = tl.where(places_rows, rows, size + 1)
    if (size == 0) | (first >= end):
        return

    keys += lookup * total_rows
    index = first + tl.arange(0, spec.block_keys)
    is_row, is_entry = index < tl.where(places_rows, end, 0), index < tl.where(places_rows, 0, end)
    row_key = tl.load(keys + index, is_row, other=0)
    key = tl.where(places_rows, row_key, tl.minimum(index, size).to(row_key.dtype) * spec.chunk)
    home = tl.where(places_rows, first // spec.chunk, -1)
    place = _count_smaller(keys, rows, key, home, spec)
    row = home * spec.chunk + (key & (spec.chunk - 1)).to(tl.int32)
    tl.store(order + lookup * total_rows + place, row, is_row)
    tl.store(starts + lookup * starts_stride + index, place, is_entry)


def sort_rows(plan: Planner, rows: Rows, entries: Slot, tables: Sequence[Slot | None]) -> SortedRows:
    lookups, sizes = len(tables), table_sizes(tables)
    bounds = max(sizes) + 1
    keys = plan.empty((lookups, rows.total), plan.int32 if bounds * _CHUNK < 2**31 else plan.dtypes["int64"])
    spec = _SortSpec(16, warps=1)
    programs = cdiv(rows.total, spec.block_keys)
    _sort_chunks_kernel.launch(
        plan, lookups * programs, (entries, rows.live, keys), (*sizes, programs, rows.total), spec
    )

    result = SortedRows(plan.empty(keys.shape, plan.int32), plan.empty((lookups, bounds), plan.int32))
    spec = _SortSpec(128, warps=4)
    programs = cdiv(rows.total, spec.block_keys) + cdiv(bounds, spec.block_keys)
    _merge_chunks_kernel.launch(
        plan, lookups * programs, (keys, rows.live, *result), (*sizes, programs, rows.total, bounds), spec
    )
    return result
