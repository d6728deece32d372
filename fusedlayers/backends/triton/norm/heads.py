"""A norm over each head of Q and of K. Backward works out the statistics again."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.backends.triton.launch import Kernel, cdiv, next_power_of_2
from fusedlayers.backends.triton.norm.maths import (
    NormSpec,
    centre,
    input_gradient,
    load_scale,
    scale_and_shift,
)
from fusedlayers.backends.triton.tiles import live_rows, load_tile, store_column_sums, store_tile
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True, kw_only=True)
class _HeadsSpec(NormSpec):
    """Of one launch, which covers Q, K or V. `width` is the head size."""

    heads: int
    first: int  # their first column
    stride: int  # of [Q | K | V]
    out_stride: int  # of [Q | K]


@triton.jit
def _corner(spec: tl.constexpr) -> tl.tuple:
    """The first row and column of this program's tile."""
    band, head = tl.program_id(0) // spec.heads, tl.program_id(0) % spec.heads
    return band * spec.block_rows, spec.first + head * spec.width


@triton.jit
def _load(head: tl.tensor, row: tl.tensor, rows: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    tile = load_tile(head, row, 0, rows, spec.width, spec.stride, spec.block_rows, spec.block_columns)
    return tile.to(tl.float32)


@Kernel
def _head_norm_forward_kernel(
    qkv: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    spec: tl.constexpr,
) -> None:
    row, column = _corner(spec)
    rows = live_rows(rows, live)
    centred, _, inverse_deviation = centre(_load(qkv + column, row, rows, spec), eps, spec)
    normed = scale_and_shift(centred, inverse_deviation, weight, bias, spec)
    store_tile(out + column, row, 0, rows, spec.width, spec.out_stride, normed)


@Kernel
def _head_norm_backward_kernel(
    qkv: tl.tensor,
    weight: tl.tensor,
    grad_qkv: tl.tensor,
    norm_partials: tl.tensor,
    column_partials: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    spec: tl.constexpr,
) -> None:
    row, column = _corner(spec)
    rows = live_rows(rows, live)
    grad = _load(grad_qkv + column, row, rows, spec)  # [rows, head size]
    if spec.normalize:
        centred, _, inverse_deviation = centre(_load(qkv + column, row, rows, spec), eps, spec)
        is_row = row + tl.arange(0, spec.block_rows) < rows
        inverse_deviation = tl.where(is_row, inverse_deviation, 0.0)[:, None]  # infinite if eps is 0
        normalized = centred * inverse_deviation
        mine = norm_partials + tl.program_id(0).to(tl.int64) * (2 * spec.width)
        store_column_sums(mine, 0, spec.width, grad * normalized)
        store_column_sums(mine + spec.width, 0, spec.width, grad)
        if weight is not None:
            grad *= load_scale(weight, spec.block_columns, spec)
        grad = input_gradient(grad, normalized, inverse_deviation, spec)
        store_tile(grad_qkv + column, row, 0, rows, spec.width, spec.stride, grad)
    if column_partials is not None:
        band = (row // spec.block_rows).to(tl.int64)
        store_column_sums(column_partials + band * spec.stride + column, 0, spec.width, grad)


def _specs(layout: HeadLayout, norms: Sequence[NormWeights | None]) -> list[_HeadsSpec]:
    """For Q, K and then V, as far as `norms` go."""
    size, block = layout.head_size, next_power_of_2(layout.head_size)
    queries, keys = layout.query_heads * size, layout.key_heads * size
    parts = (layout.query_heads, 0), (layout.key_heads, queries), (layout.key_heads, queries + keys)
    return [
        _HeadsSpec(
            size,
            min(64, 4096 // block),
            block,
            norm is not None,
            norm is not None and norm.rms,
            norm is not None and norm.unit_offset,
            heads=heads,
            first=first,
            stride=queries + 2 * keys,
            out_stride=queries + keys,
            warps=4,
        )
        for norm, (heads, first) in zip(norms, parts, strict=False)
    ]


def head_norm_forward(
    plan: Planner, rows: Rows, qkv: Slot, layout: HeadLayout, norms: Sequence[NormWeights]
) -> Slot:
    specs = _specs(layout, norms)
    out = plan.empty((rows.total, specs[0].out_stride), qkv.dtype)
    for norm, spec in zip(norms, specs, strict=True):
        programs = cdiv(rows.total, spec.block_rows) * spec.heads
        tensors = (qkv, norm.weight, norm.bias, out, rows.live)
        _head_norm_forward_kernel.launch(plan, programs, tensors, (rows.total, norm.eps), spec)
    return out


def head_norm_backward(
    plan: Planner,
    rows: Rows,
    qkv: Slot,
    layout: HeadLayout,
    norms: Sequence[NormWeights],
    grad_qkv: Slot,
    want_partials: bool,
) -> tuple[list[Slot], Slot | None]:
    parts: list[NormWeights | None] = [*norms, None] if want_partials else [*norms]  # V is only summed
    specs, norm_partials = _specs(layout, parts), []
    bands = cdiv(rows.total, specs[0].block_rows)
    column_partials = plan.empty((bands, specs[0].stride), plan.float32) if want_partials else None
    for norm, spec in zip(parts, specs, strict=True):
        own = None if norm is None else plan.empty((bands * spec.heads, 2 * spec.width), plan.float32)
        tensors = (qkv, norm.weight if norm else None, grad_qkv, own, column_partials, rows.live)
        scalars = (rows.total, norm.eps if norm else 0.0)
        _head_norm_backward_kernel.launch(plan, bands * spec.heads, tensors, scalars, spec)
        norm_partials += [own] if own else []
    return norm_partials, column_partials
