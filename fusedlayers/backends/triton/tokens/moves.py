"""Copies tokens between a padded batch and packed rows."""

from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import live_rows, store_tile
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _MoveSpec(Spec):
    width: int
    block_rows: int
    block_columns: int
    packs: bool
    sequence_first: bool


@Kernel
def _move_tokens_kernel(
    source: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    spec: tl.constexpr,
) -> None:
    across = tl.cdiv(spec.width, spec.block_columns)
    row = tl.program_id(0) // across * spec.block_rows
    column = tl.program_id(0) % across * spec.block_columns
    rows = live_rows(rows, live)
    targets = row + tl.arange(0, spec.block_rows)
    inside = targets < rows
    if spec.sequence_first and not spec.packs:
        targets = targets % batch * length + targets // batch
    sources = tl.load(index + targets, inside, other=-1)
    present = sources >= 0
    if spec.sequence_first and spec.packs:
        sources = sources % length * batch + sources // length
    columns = column + tl.arange(0, spec.block_columns)[None, :]
    pointers = source + sources.to(tl.int64)[:, None] * spec.width + columns
    tile = tl.load(pointers, present[:, None] & (columns < spec.width), other=0.0)
    store_tile(out, row, column, rows, spec.width, spec.width, tile)


def _move(
    plan: Planner, source: Slot, out: Slot, index: Slot | None, rows: Rows, sequences: Sequences, packs: bool
) -> None:
    """Fill each of the `rows` of `out` from its row of `source`, or with zeros if it has none."""
    width = out.shape[-1]
    columns = min(256, next_power_of_2(width))
    spec = _MoveSpec(width, 4096 // columns, columns, packs, sequences.sequence_first, warps=4)
    programs = cdiv(rows.total, spec.block_rows) * cdiv(width, columns)
    scalars = (rows.total, sequences.batch, sequences.length)
    _move_tokens_kernel.launch(plan, programs, (source, out, index, rows.live), scalars, spec)


def pack_tokens(plan: Planner, x: Slot, sequences: Sequences) -> Slot:
    out = plan.empty((sequences.rows.total, x.shape[-1]), x.dtype)
    _move(plan, x, out, sequences.origins, sequences.rows, sequences, packs=True)
    return out


def unpack_tokens(plan: Planner, x: Slot, sequences: Sequences, token_rows: Slot) -> Slot:
    batch, length = sequences.batch, sequences.length
    grid = (length, batch) if sequences.sequence_first else (batch, length)
    out = plan.empty((*grid, x.shape[-1]), x.dtype)
    _move(plan, x, out, token_rows, Rows(batch * length), sequences, packs=False)
    return out
