"""Activation and dropout: the maths on a tile, and kernels that apply it after a BLAS product."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.triton.dropout import dropout_keys, dropout_scales
from fusedlayers.backends.triton.launch import Kernel, Spec, allows_ptx, cdiv
from fusedlayers.backends.triton.tiles import live_rows, load_tile, store_column_sums, store_tile
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True, kw_only=True)
class ActivationSpec(Spec):
    activation: str
    sixteen_bit: bool  # the result is rounded to 16 bits, which hides the cheaper forms' error


def activation_fields(plan: Planner, name: str, dtype: DType) -> dict:
    return {"activation": name, "sixteen_bit": dtype != plan.float32, "ptx": allows_ptx(plan)}


@triton.jit
def _sigmoid_of_double(u: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """sigmoid(2u), which equals (1 + tanh u) / 2."""
    if spec.ptx and spec.sixteen_bit:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u], tl.float32, True, 1)
        result = 0.5 + 0.5 * tanh
    else:
        result = tl.sigmoid(2.0 * u)
    return result


@triton.jit
def activate(x: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The activation and its derivative. The compiler drops whichever goes unused."""
    if spec.activation == "relu":
        value = tl.where(x < 0, 0.0, x)  # keeps NaN, so that an overflow stays visible
        slope = tl.where(x > 0, 1.0, 0.0)
    elif spec.activation == "gelu" and not spec.sixteen_bit:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * gate
        slope = gate + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    else:
        # The rest are x * sigmoid(2u) for an odd polynomial u(x).
        if spec.activation == "gelu":
            # A fit within 3e-5 of the erf form, at a third of its instructions.
            square = tl.minimum(x * x, 36.0)
            u = x * (0.797458471 + square * (0.0370503451 - square * 0.000358732363))
            twice_du = 1.594916942 + square * (0.2223020706 - square * 0.00358732363)
        elif spec.activation == "gelu_tanh":
            square = tl.minimum(x * x, 1e4)
            u = x * (0.7978845608028654 + square * 0.035677408136300125)
            twice_du = 1.5957691216057308 + square * 0.21406444881780075
        elif spec.activation == "quick_gelu":
            u = 0.851 * x
            twice_du = 1.702
        else:
            tl.static_assert(spec.activation == "silu")
            u = 0.5 * x
            twice_du = 1.0
        gate = _sigmoid_of_double(u, spec)
        value = x * gate
        slope = gate + (value - value * gate) * twice_du
    return value, slope


@dataclass(frozen=True)
class _PointwiseSpec(ActivationSpec):
    width: int
    stride: int  # of the projection: twice the width when gated
    gate: int  # the first column of the activation's input
    up: int  # and of its factor, when gated
    block_rows: int = 16
    block_columns: int = 256
    backward_steps: int = 8  # tiles that one program sums into a row of bias partials


@triton.jit
def _load(
    base: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    stride: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    return load_tile(base, row, column, rows, spec.width, stride, spec.block_rows, spec.block_columns).to(
        tl.float32
    )


@Kernel
def _activation_forward_kernel(
    projected: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    across = tl.cdiv(spec.width, spec.block_columns)
    row = tl.program_id(0) // across * spec.block_rows
    column = tl.program_id(0) % across * spec.block_columns
    rows = live_rows(rows, live)
    if row >= rows:
        return
    value, _ = activate(_load(projected + spec.gate, row, column, rows, spec.stride, spec), spec)
    if spec.stride > spec.width:
        value *= _load(projected + spec.up, row, column, rows, spec.stride, spec)
    if seed is not None:
        keys = dropout_keys(seed, site, 0)
        value *= dropout_scales(keys, row, column, value, threshold, keep_scale, spec.ptx)
    store_tile(out, row, column, rows, spec.width, spec.width, value)


@Kernel
def _activation_backward_kernel(
    grad_hidden: tl.tensor,
    projected: tl.tensor,
    seed: tl.tensor,
    grad_projected: tl.tensor,
    hidden: tl.tensor,
    partials: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    across = tl.cdiv(spec.width, spec.block_columns)
    rows = live_rows(rows, live)
    band = tl.program_id(0) // across
    column = tl.program_id(0) % across * spec.block_columns
    gated: tl.constexpr = spec.stride > spec.width
    gate_sum = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    up_sum = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    if seed is not None:
        keys = dropout_keys(seed, site, 0)

    last = tl.minimum((band + 1) * spec.backward_steps, tl.cdiv(rows, spec.block_rows))
    for step in range(band * spec.backward_steps, last):
        row = step * spec.block_rows
        grad = _load(grad_hidden, row, column, rows, spec.width, spec)
        value, slope = activate(_load(projected + spec.gate, row, column, rows, spec.stride, spec), spec)
        if seed is not None:
            factor = dropout_scales(keys, row, column, grad, threshold, keep_scale, spec.ptx)
            value *= factor
            slope *= factor
        if gated:
            up = _load(projected + spec.up, row, column, rows, spec.stride, spec)
            store_tile(grad_projected + spec.up, row, column, rows, spec.width, spec.stride, grad * value)
            up_sum += grad * value
            value *= up
            slope *= up
        store_tile(grad_projected + spec.gate, row, column, rows, spec.width, spec.stride, grad * slope)
        gate_sum += grad * slope
        if hidden is not None:
            store_tile(hidden, row, column, rows, spec.width, spec.width, value)

    if partials is not None:
        mine = partials + band.to(tl.int64) * spec.stride
        store_column_sums(mine + spec.gate, column, spec.width, gate_sum)
        if gated:
            store_column_sums(mine + spec.up, column, spec.width, up_sum)


def _spec(plan: Planner, activation: Activation, projected: Slot) -> _PointwiseSpec:
    columns = projected.shape[-1]
    width = columns // 2 if activation.gated else columns
    gate, up = (0, columns - width) if activation.gate_first else (columns - width, 0)
    fields = activation_fields(plan, activation.name, projected.dtype)
    return _PointwiseSpec(width, columns, gate, up, warps=8, **fields)


def activation_forward(plan: Planner, rows: Rows, projected: Slot, activation: Activation) -> Slot:
    spec, dropout = _spec(plan, activation, projected), activation.dropout
    hidden = plan.empty((rows.total, spec.width), projected.dtype)
    programs = cdiv(rows.total, spec.block_rows) * cdiv(spec.width, spec.block_columns)
    tensors = (projected, dropout.seed, hidden, rows.live)
    _activation_forward_kernel.launch(plan, programs, tensors, (rows.total, *dropout.scalars), spec)
    return hidden


def activation_backward(
    plan: Planner,
    rows: Rows,
    grad_hidden: Slot,
    projected: Slot,
    activation: Activation,
    want_hidden: bool,
    want_partials: bool,
) -> tuple[Slot, Slot | None, Slot | None]:
    """The projection's gradient, the activation's recomputed output, and the gradient's partial sums."""
    spec, dropout = _spec(plan, activation, projected), activation.dropout
    bands = cdiv(rows.total, spec.block_rows * spec.backward_steps)
    grad_projected = plan.empty((rows.total, spec.stride), projected.dtype)
    hidden = plan.empty((rows.total, spec.width), projected.dtype) if want_hidden else None
    partials = plan.empty((bands, spec.stride), plan.float32) if want_partials else None
    tensors = (grad_hidden, projected, dropout.seed, grad_projected, hidden, partials, rows.live)
    programs = bands * cdiv(spec.width, spec.block_columns)
    _activation_backward_kernel.launch(plan, programs, tensors, (rows.total, *dropout.scalars), spec)
    return grad_projected, hidden, partials
