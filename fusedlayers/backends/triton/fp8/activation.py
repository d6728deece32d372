"""An activation that sees whole rows, and so can write E4M3 with each row's own scale."""

from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.fp8 import Fp8Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.triton.fp8.scales import store_scaled_rows
from fusedlayers.backends.triton.launch import Kernel, cdiv, next_power_of_2
from fusedlayers.backends.triton.matmul.activation import ActivationSpec, activate, activation_fields
from fusedlayers.backends.triton.tiles import live_rows, load_tile
from fusedlayers.runtime.host import FP8
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _RowsSpec(ActivationSpec):
    width: int
    stride: int  # of the projection: twice the width when gated
    gate: int  # the first column of the activation's input
    up: int  # and of its factor, when gated
    block_rows: int
    block_columns: int


@Kernel
def _activation_to_fp8_kernel(
    projected: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    spec: tl.constexpr,
) -> None:
    height: tl.constexpr = spec.block_rows
    block: tl.constexpr = spec.block_columns
    row = tl.program_id(0) * height
    rows = live_rows(rows, live)
    if row >= rows:
        return
    gate = load_tile(projected + spec.gate, row, 0, rows, spec.width, spec.stride, height, block)
    hidden, _ = activate(gate.to(tl.float32), spec)
    if spec.stride > spec.width:
        up = load_tile(projected + spec.up, row, 0, rows, spec.width, spec.stride, height, block)
        hidden *= up.to(tl.float32)
    store_scaled_rows(values, scales, row, rows, spec.width, hidden)


def activation_to_fp8(plan: Planner, rows: Rows, projected: Slot, activation: Activation) -> Fp8Rows:
    columns = projected.shape[-1]
    width = columns // 2 if activation.gated else columns
    gate, up = (0, columns - width) if activation.gate_first else (columns - width, 0)
    block, fields = next_power_of_2(width), activation_fields(plan, activation.name, projected.dtype)
    warps = min(16, max(4, block // 512))
    spec = _RowsSpec(width, columns, gate, up, max(1, 2048 // block), block, warps=warps, **fields)
    hidden = Fp8Rows(
        plan.empty((rows.total, width), plan.dtypes[FP8]), plan.empty((rows.total,), plan.float32)
    )
    tensors = (projected, hidden.values, hidden.scales, rows.live)
    _activation_to_fp8_kernel.launch(plan, cdiv(rows.total, spec.block_rows), tensors, (rows.total,), spec)
    return hidden
