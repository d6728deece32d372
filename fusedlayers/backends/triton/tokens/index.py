"""Numbers the real tokens of a padded batch."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import ROW_TILE
from fusedlayers.backends.protocols.tokens import TokenIndex
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.runtime.planner import Planner, Slot

_MOST_PROGRAMS = 64  # each counts the tokens before its own span again


@dataclass(frozen=True)
class _IndexSpec(Spec):
    marks_real: bool
    block: int = 1024
    counting_block: int = 8192
    row_tile: int = ROW_TILE


@triton.jit
def _read_mask(
    key_mask: tl.tensor, tokens: tl.tensor, end: tl.tensor, floor: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """1 for each real token, and 1 for each real token with a bias."""
    marks = tl.load(key_mask + tokens, tokens < end, other=0)
    biased = tl.zeros(tokens.shape, tl.int1)
    if spec.marks_real:
        real = marks != 0
    elif marks.dtype.is_int():
        real = (tokens < end) & (marks == 0)
    else:
        real = (tokens < end) & ~(marks.to(tl.float32) <= floor)
        biased = real & (marks != 0)
    return real.to(tl.int32), biased.to(tl.int32)


@Kernel
def _index_tokens_kernel(
    key_mask: tl.tensor,
    cu_seqlens: tl.tensor,
    origins: tl.tensor,
    token_rows: tl.tensor,
    counts: tl.tensor,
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
        ones, biases = _read_mask(key_mask, first + tl.arange(0, spec.counting_block), begin, floor, spec)
        count += tl.sum(ones, 0)
        biased |= tl.max(biases, 0)

    for first in range(begin, tl.minimum(begin + span, total), spec.block):
        tokens = first + tl.arange(0, spec.block)
        inside = tokens < total
        ones, biases = _read_mask(key_mask, tokens, total, floor, spec)
        before = count + tl.cumsum(ones, 0) - ones
        tl.store(token_rows + tokens, tl.where(ones == 1, before, -1), inside)
        row = tl.where(ones == 1, before, total - 1 - (tokens - before))  # padding fills up from the end
        tl.store(origins + row, tl.where(ones == 1, tokens, -1), inside)
        tl.store(cu_seqlens + tokens // length, before, inside & (tokens % length == 0))
        count += tl.sum(ones, 0)
        biased |= tl.max(biases, 0)

    if begin + span >= total:
        tl.store(cu_seqlens + batch, count)
        tl.store(counts, tl.minimum(tl.cdiv(count, spec.row_tile) * spec.row_tile, total))
        tl.store(counts + 1, count)
        tl.store(counts + 2, biased)


def index_tokens(plan: Planner, key_mask: Slot, floor: float, marks_real: bool) -> TokenIndex:
    batch, length = key_mask.shape
    shapes = ((batch + 1,), (batch * length,), (batch, length), (3,))
    index = TokenIndex(*(plan.empty(shape, plan.int32) for shape in shapes))
    spec = _IndexSpec(marks_real, warps=8)
    span = cdiv(batch * length, _MOST_PROGRAMS * spec.block) * spec.block
    _index_tokens_kernel.launch(
        plan, cdiv(batch * length, span), (key_mask, *index), (batch, length, span, floor), spec
    )
    return index
