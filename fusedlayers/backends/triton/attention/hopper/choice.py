"""Says which calls the Gluon kernels serve, and with what tiles, without importing Gluon.

The choices were measured on an H100 or H200, and none depends on a size.
"""

import dataclasses

from fusedlayers.backends.protocols.attention import Heads
from fusedlayers.backends.triton.attention.spec import AttentionArguments, AttentionSpec, AttentionTiles
from fusedlayers.backends.triton.launch import allows_own_ordering
from fusedlayers.runtime.host import FP8
from fusedlayers.runtime.planner import Planner, Slot

_SLACK = 11  # weights stay below e**11, which is just inside fp16's range

# By head size: where every query sees every key, then where padding or a mask would waste tall tiles.
_FORWARD = {
    64: (AttentionTiles(128, 64, 8, 3, 128), AttentionTiles(64, 64, 4, 3, 128)),
    72: (AttentionTiles(64, 64, 4, 3, 168),) * 2,
    80: (AttentionTiles(64, 64, 4, 3, 168),) * 2,
}
_FORWARD_WITH_DROPOUT = AttentionTiles(64, 64, 4, 3, 168)  # for packed heads of 64


@dataclasses.dataclass(frozen=True)
class OnePass:
    """How the one-pass backward spends its registers. The loader gets what is left of 512 for each thread."""

    key_registers: int  # for a thread of `key_gradients.py`
    query_registers: int  # and of `query_gradients.py`
    holds_keys: bool  # K stays in registers
    turn_tiles: int  # of dQ in one turn
    score_slots: int = 3
    fetches_mask: bool = False  # into shared memory; otherwise each thread loads its own entries


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnePassSpec(AttentionSpec):
    one_pass: OnePass


_WIDE = OnePass(192, 88, False, 2)
_BACKWARD = {32: OnePass(192, 88, True, 4), 64: OnePass(192, 88, True, 2), 72: _WIDE, 80: _WIDE}
_WITH_DROPOUT = OnePass(184, 96, False, 4)


def _can_run(plan: Planner, heads: list[Heads], context: Slot) -> bool:
    """The kernels move 16-bit values of one dtype, 16 bytes at a time. The context may be in E4M3."""
    parts = [part for qkv in heads for part in qkv]
    dtype = heads[0].q.matrix.dtype
    return (
        allows_own_ordering(plan)
        and dtype != plan.float32
        and context.dtype in (dtype, plan.dtypes.get(FP8))
        and context.aligned
        and all(part.matrix.aligned and part.matrix.dtype == dtype for part in parts)
        and all(part.first % 8 == 0 and part.matrix.shape[-1] % 8 == 0 for part in parts)
    )


def _with_tiles(spec: AttentionSpec, tiles: AttentionTiles) -> AttentionSpec:
    return dataclasses.replace(
        spec,
        block_queries=tiles.queries,
        block_keys=tiles.keys,
        warps=tiles.warps,
        stages=tiles.stages,
        registers=tiles.registers,
        partial_rows=tiles.queries,
    )


def forward_spec(shared: AttentionArguments, qkv: Heads, context: Slot) -> AttentionSpec | None:
    """For `hopper/forward.py`, or None if it does not serve the call.

    It rounds differently from the Triton kernel. So without dropout, padding may change only its tiles: a
    sequence's bits must not depend on the rest of its batch.
    """
    spec = shared.forward
    if spec.head_size not in _FORWARD or not _can_run(shared.plan, [qkv], context):
        return None
    if (spec.window and spec.head_size != 64) or (
        spec.dropout and not (spec.packed and spec.head_size == 64)
    ):
        return None
    tiles = _FORWARD[spec.head_size][spec.packed or spec.biased or spec.causal or spec.window > 0]
    return dataclasses.replace(
        _with_tiles(spec, _FORWARD_WITH_DROPOUT if spec.dropout else tiles), slack=_SLACK
    )


def one_pass_spec(
    shared: AttentionArguments, qkv: Heads, grad_qkv: Heads, grad_context: Slot
) -> OnePassSpec | None:
    """For `hopper/backward.py`, or None if it does not serve the call."""
    spec = shared.by_keys
    if spec.head_size not in _BACKWARD or not _can_run(shared.plan, [qkv, grad_qkv], grad_context):
        return None
    is_wide = spec.head_size > 64
    one_pass = _WITH_DROPOUT if spec.dropout and not is_wide else _BACKWARD[spec.head_size]
    stages = 3 if is_wide else 4
    if spec.causal or spec.window:  # neighbouring tiles of dQ get their shares from different blocks of keys
        one_pass = dataclasses.replace(one_pass, turn_tiles=1 if spec.window else 2)
    if mask := shared.mask:
        one_pass = dataclasses.replace(one_pass, key_registers=200, query_registers=72, holds_keys=False)
        if spec.mask_alignment > 1 and mask.aligned and mask.dtype != shared.plan.float32 and not is_wide:
            one_pass, stages = dataclasses.replace(one_pass, score_slots=2, fetches_mask=True), 3
    tiles = AttentionTiles(64, 128, warps=4, stages=stages, registers=128)
    return OnePassSpec(**vars(_with_tiles(spec, tiles)), one_pass=one_pass)
