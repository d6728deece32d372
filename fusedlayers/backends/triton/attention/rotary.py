"""Rotary positions, applied in place to Q and K."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.attention import Heads, Sequences
from fusedlayers.backends.triton.attention.partials import partials_width
from fusedlayers.backends.triton.attention.planes import Head, find_heads
from fusedlayers.backends.triton.attention.spec import Placement, matrices, placement
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import live_rows, load_tile, store_column_sums, store_tile
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _RotarySpec(Spec):
    query_heads: int
    key_heads: int
    half: int  # feature i of a head pairs with feature i + half
    block_half: int
    qkv: Placement
    sequence_first: bool
    backward: bool
    block_rows: int = 64


@triton.jit
def _either(condition: tl.tensor, first: Head, second: Head) -> Head:
    return Head(
        tl.where(condition, first.matrix, second.matrix),
        tl.where(condition, first.stride, second.stride),
        tl.where(condition, first.column, second.column),
    )


@Kernel
def _rotary_kernel(
    q_matrix: tl.tensor,
    k_matrix: tl.tensor,
    v_matrix: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    origins: tl.tensor,
    partials: tl.tensor,
    live: tl.tensor,
    rows: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    table_rows: tl.int32,
    spec: tl.constexpr,
) -> None:
    # Heads are numbered through Q, K and V. V is not rotated, and is visited only to sum its columns.
    rotated: tl.constexpr = spec.query_heads + spec.key_heads
    heads: tl.constexpr = rotated if partials is None else rotated + spec.key_heads
    size: tl.constexpr = 2 * spec.half
    band, index = tl.program_id(0) // heads, tl.program_id(0) % heads
    key_index = index - tl.where(index < rotated, spec.query_heads, rotated)
    q_head, k_head, v_head = find_heads(
        q_matrix, k_matrix, v_matrix, spec.qkv, index * size, key_index * size
    )
    head = _either(index < spec.query_heads, q_head, k_head)
    if partials is not None:
        head = _either(index < rotated, head, v_head)

    row = band * spec.block_rows
    rows = live_rows(rows, live)
    base, stride = head.matrix + head.column, head.stride
    low = load_tile(base, row, 0, rows, spec.half, stride, spec.block_rows, spec.block_half)
    high = load_tile(base + spec.half, row, 0, rows, spec.half, stride, spec.block_rows, spec.block_half)
    low, high = low.to(tl.float32), high.to(tl.float32)  # [rows, half]

    if index < rotated:
        tokens = row + tl.arange(0, spec.block_rows)
        features = tl.arange(0, spec.block_half)[None, :]
        inside = (tokens < rows)[:, None] & (features < spec.half)
        if origins is not None:
            tokens = tl.maximum(tl.load(origins + tokens, tokens < rows, other=0), 0)
        elif spec.sequence_first:
            tokens = tokens % batch * length + tokens // batch
        entries = (tokens % table_rows).to(tl.int64)[:, None] * size + features
        cosine = tl.load(cos + entries, inside, other=0.0).to(tl.float32)
        sine = tl.load(sin + entries, inside, other=0.0).to(tl.float32)
        if spec.backward:
            sine = -sine
        low, high = low * cosine - high * sine, high * cosine + low * sine
        store_tile(base, row, 0, rows, spec.half, stride, low)
        store_tile(base + spec.half, row, 0, rows, spec.half, stride, high)

    if partials is not None:
        mine = partials + tl.program_id(0).to(tl.int64) * size
        store_column_sums(mine, 0, spec.half, low)
        store_column_sums(mine + spec.half, 0, spec.half, high)


def rotate(
    plan: Planner,
    qkv: Heads,
    layout: HeadLayout,
    cos: Slot,
    sin: Slot,
    sequences: Sequences,
    backward: bool = False,
    want_partials: bool = False,
) -> Slot | None:
    rows, half = sequences.rows, layout.head_size // 2
    spec = _RotarySpec(
        query_heads=layout.query_heads,
        key_heads=layout.key_heads,
        half=half,
        block_half=next_power_of_2(half),
        qkv=placement(qkv),
        sequence_first=sequences.sequence_first,
        backward=backward,
        warps=4,
    )
    bands = cdiv(rows.total, spec.block_rows)
    partials = plan.empty((bands, partials_width(layout)), plan.float32) if want_partials else None
    _rotary_kernel.launch(
        plan,
        bands * (layout.query_heads + (2 if want_partials else 1) * layout.key_heads),
        (*matrices(qkv), cos, sin, sequences.origins, partials, rows.live),
        (rows.total, sequences.batch, sequences.length, cos.shape[0] * sequences.length),
        spec,
    )
    return partials
