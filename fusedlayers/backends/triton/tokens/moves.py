"""Numbers the real tokens of a padded batch, and copies rows to and from their packed places."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import live_rows, store_tile
from fusedlayers.runtime.planner import Planner, Slot

_MOST_INDEX_PROGRAMS = 64  # each counts the tokens before its own span again


@dataclass(frozen=True)
class _IndexSpec(Spec):
    block: int = 1024
    counting_block: int = 8192


@triton.jit
def _read_mask(key_mask: tl.tensor, tokens: tl.tensor, end: tl.tensor, floor: tl.tensor) -> tl.tuple:
    """1 for each real token, and 1 for each real token with a bias."""
    entries = tl.load(key_mask + tokens, tokens < end, other=0)
    if entries.dtype.is_int():
        real = (tokens < end) & (entries == 0)
    else:
        real = (tokens < end) & ~(entries.to(tl.float32) <= floor)
    return real.to(tl.int32), (real & (entries != 0)).to(tl.int32)


@Kernel
def _index_tokens_kernel(
    key_mask: tl.tensor,
    starts: tl.tensor,
    origins: tl.tensor,
    slots: tl.tensor,
    summary: tl.tensor,
    batch: tl.int32,
    length: tl.int32,
    span: tl.int32,
    floor: tl.float32,
    spec: tl.constexpr,
) -> None:
    total = batch * length
    begin = tl.program_id(0) * span // spec.block * spec.block  # the rounding only informs the compiler
    count, biased = total * 0, total * 0
    for first in range(0, begin, spec.counting_block):
        ones, biases = _read_mask(key_mask, first + tl.arange(0, spec.counting_block), begin, floor)
        count += tl.sum(ones, 0)
        biased |= tl.max(biases, 0)

    for first in range(begin, tl.minimum(begin + span, total), spec.block):
        tokens = first + tl.arange(0, spec.block)
        inside = tokens < total
        ones, biases = _read_mask(key_mask, tokens, total, floor)
        before = count + tl.cumsum(ones, 0) - ones
        tl.store(slots + tokens, tl.where(ones == 1, before, -1), inside)
        row = tl.where(ones == 1, before, total - 1 - (tokens - before))  # padding fills up from the end
        tl.store(origins + row, tl.where(ones == 1, tokens, -1), inside)
        tl.store(starts + tokens // length, before, inside & (tokens % length == 0))
        count += tl.sum(ones, 0)
        biased |= tl.max(biases, 0)

    if begin + span >= total:
        tl.store(starts + batch, count)
        tl.store(summary, count)
        tl.store(summary + 1, biased)


def index_tokens(plan: Planner, key_mask: Slot, floor: float) -> list[Slot]:
    batch, length = key_mask.shape
    results = [
        plan.empty(shape, plan.int32) for shape in ((batch + 1,), (batch * length,), (batch, length), (2,))
    ]
    spec = _IndexSpec(warps=8)
    span = cdiv(batch * length, _MOST_INDEX_PROGRAMS * spec.block) * spec.block
    _index_tokens_kernel.launch(
        plan, cdiv(batch * length, span), (key_mask, *results), (batch, length, span, floor), spec
    )
    return results


@dataclass(frozen=True)
class _MoveSpec(Spec):
    width: int
    block_rows: int
    block_columns: int
    packs: bool
    interleaved: bool


@Kernel
def _move_tokens_kernel(
    source: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    row_count: tl.tensor,
    rows: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    spec: tl.constexpr,
) -> None:
    across = tl.cdiv(spec.width, spec.block_columns)
    row = tl.program_id(0) // across * spec.block_rows
    column = tl.program_id(0) % across * spec.block_columns
    rows = live_rows(rows, row_count)
    targets = row + tl.arange(0, spec.block_rows)
    inside = targets < rows
    if spec.interleaved and not spec.packs:
        targets = targets % batch * length + targets // batch
    sources = tl.load(index + targets, inside, other=-1)
    present = sources >= 0
    if spec.interleaved and spec.packs:
        sources = sources % length * batch + sources // length
    columns = column + tl.arange(0, spec.block_columns)[None, :]
    pointers = source + sources.to(tl.int64)[:, None] * spec.width + columns
    tile = tl.load(pointers, present[:, None] & (columns < spec.width), other=0.0)
    store_tile(out, row, column, rows, spec.width, spec.width, tile)


def move_tokens(
    plan: Planner,
    source: Slot,
    out: Slot,
    origins: Slot,
    slots: Slot,
    row_count: Slot | None,
    packs: bool,
    interleaved: bool,
) -> None:
    """Fill each row of `out` from its row of `source`, or with zeros if it has none."""
    width, rows = out.shape[-1], math.prod(out.shape[:-1])
    columns = min(256, next_power_of_2(width))
    spec = _MoveSpec(width, 4096 // columns, columns, packs, interleaved, warps=4)
    tensors = (source, out, origins, row_count) if packs else (source, out, slots, None)
    _move_tokens_kernel.launch(
        plan, cdiv(rows, spec.block_rows) * cdiv(width, columns), tensors, (rows, *slots.shape), spec
    )
