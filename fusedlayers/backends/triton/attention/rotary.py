"""Rotary positions, applied in place to the Q and K of a packed QKV matrix."""

from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.arguments import Sequences
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import live_rows, load_tile, store_column_sums, store_tile
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _RotarySpec(Spec):
    heads: int
    half: int  # feature i of a head pairs with feature i + half
    block_half: int
    interleaved: bool
    backward: bool
    block_rows: int = 64


@Kernel
def _rotary_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    origins: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    rows: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    table_rows: tl.int32,
    spec: tl.constexpr,
) -> None:
    # V is not rotated, and is visited only to sum its columns.
    heads: tl.constexpr = (2 if partials is None else 3) * spec.heads
    stride: tl.constexpr = 6 * spec.heads * spec.half
    band, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    row = band * spec.block_rows
    rows = live_rows(rows, row_count)
    low_base = qkv + head * (2 * spec.half)
    low = load_tile(low_base, row, 0, rows, spec.half, stride, spec.block_rows, spec.block_half).to(
        tl.float32
    )
    high = load_tile(
        low_base + spec.half, row, 0, rows, spec.half, stride, spec.block_rows, spec.block_half
    ).to(tl.float32)

    if head < 2 * spec.heads:
        tokens = row + tl.arange(0, spec.block_rows)
        features = tl.arange(0, spec.block_half)[None, :]
        inside = (tokens < rows)[:, None] & (features < spec.half)
        if origins is not None:
            tokens = tl.maximum(tl.load(origins + tokens, tokens < rows, other=0), 0)
        elif spec.interleaved:
            tokens = tokens % batch * length + tokens // batch
        entries = (tokens % table_rows).to(tl.int64)[:, None] * (2 * spec.half) + features
        cosine = tl.load(cos + entries, inside, other=0.0).to(tl.float32)
        sine = tl.load(sin + entries, inside, other=0.0).to(tl.float32)
        if spec.backward:
            sine = -sine
        low, high = low * cosine - high * sine, high * cosine + low * sine
        store_tile(low_base, row, 0, rows, spec.half, stride, low)
        store_tile(low_base + spec.half, row, 0, rows, spec.half, stride, high)

    if partials is not None:
        mine = partials + band.to(tl.int64) * stride + head * (2 * spec.half)
        store_column_sums(mine, 0, spec.half, low)
        store_column_sums(mine + spec.half, 0, spec.half, high)


def rotate(
    plan: Planner,
    qkv: Slot,
    cos: Slot,
    sin: Slot,
    sequences: Sequences,
    backward: bool = False,
    want_partials: bool = False,
    row_count: Slot | None = None,
) -> Slot | None:
    """`cos` and `sin` are [1 or batch, length, head size], with equal halves.

    With `backward`, `qkv` holds gradients and is rotated the other way. Returns column partial sums.
    """
    batch, length, rows, interleaved, _, origins, _ = sequences
    tables, _, head_size = cos.shape
    heads, half = qkv.shape[-1] // (3 * head_size), head_size // 2
    spec = _RotarySpec(heads, half, next_power_of_2(half), interleaved, backward, warps=4)
    bands = cdiv(rows, spec.block_rows)
    partials = plan.empty((bands, qkv.shape[-1]), plan.float32) if want_partials else None
    programs = bands * (3 if want_partials else 2) * spec.heads
    _rotary_kernel.launch(
        plan,
        programs,
        (qkv, cos, sin, origins, partials, row_count),
        (rows, batch, length, tables * length),
        spec,
    )
    return partials
