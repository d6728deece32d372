"""Says which calls the Gluon kernels serve, and with what tiles, without importing Gluon.

They serve the kinds of call for which they beat the Triton kernels on an H200. No choice depends on a size.
"""

import dataclasses

import triton

from fusedlayers.backends.protocols.attention import Heads
from fusedlayers.backends.triton import interpreter
from fusedlayers.backends.triton.attention.spec import AttentionArguments, AttentionSpec, AttentionTiles
from fusedlayers.runtime.host import FP8
from fusedlayers.runtime.planner import Planner, Slot

# Gluon is experimental, and these kernels order their own memory accesses, which only a GPU can check.
_CHECKED_VERSIONS = ("3.6.",)

_SLACK = 4  # weights stay below e**4, far inside fp16's range

# By head size: where every query sees every key, then where padding or a window would waste tall tiles.
# Each says whether Q stays in registers.
_FORWARD = {
    64: ((AttentionTiles(128, 64, 8, 3, 128), True), (AttentionTiles(64, 64, 4, 3, 128), False)),
    72: ((AttentionTiles(64, 64, 4, 3, 168), True),) * 2,
    80: ((AttentionTiles(64, 64, 4, 3, 168), True),) * 2,
}

# By head size, and then all that the call has of packed rows, a key bias and a window.
_BACKWARD: dict[tuple[int | str, ...], AttentionTiles] = {
    (32, "packed"): AttentionTiles(64, 128, 4, 2),
    (64,): AttentionTiles(64, 128, 4, 2),
    (64, "key_bias"): AttentionTiles(64, 128, 4, 2),
    (64, "packed", "window"): AttentionTiles(64, 64, 4, 2, 168),
    (128,): AttentionTiles(64, 128, 8, 2),
}


def _can_run(plan: Planner, spec: AttentionSpec, heads: list[Heads], context: Slot) -> bool:
    """The kernels move 16-bit values of one dtype, 16 bytes at a time. The context may be in E4M3."""
    if interpreter.ENABLED or not plan.chip.is_hopper or not triton.__version__.startswith(_CHECKED_VERSIONS):
        return False
    parts = [part for qkv in heads for part in qkv]
    dtype = heads[0].q.matrix.dtype
    return (
        not (spec.mask or spec.causal)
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


def overlapped_spec(shared: AttentionArguments, qkv: Heads, context: Slot) -> AttentionSpec | None:
    """For `hopper/forward.py`, or None if it does not serve the call.

    It rounds differently from the Triton kernel. So without dropout, padding may change only its tiles: a
    sequence's bits must not depend on the rest of its batch.
    """
    spec = shared.forward
    if spec.head_size not in _FORWARD or not _can_run(shared.plan, spec, [qkv], context):
        return None
    if (spec.window and spec.head_size != 64) or (
        spec.dropout and not (spec.packed and spec.head_size == 64)
    ):
        return None
    tiles, in_registers = _FORWARD[spec.head_size][spec.packed or spec.key_bias or spec.window > 0]
    return dataclasses.replace(_with_tiles(spec, tiles), slack=_SLACK, queries_in_registers=in_registers)


def one_pass_spec(
    shared: AttentionArguments, qkv: Heads, grad_qkv: Heads, grad_context: Slot
) -> AttentionSpec | None:
    """For `hopper/backward.py`, or None if it does not serve the call."""
    spec = shared.by_keys
    features = (name for name in ("packed", "key_bias", "window") if getattr(spec, name))
    tiles = _BACKWARD.get((spec.head_size, *features))
    if tiles is None or spec.dropout or spec.group > 1:
        return None
    return _with_tiles(spec, tiles) if _can_run(shared.plan, spec, [qkv, grad_qkv], grad_context) else None
