"""Describes one attention call, and picks its kernels' tiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fusedlayers.backends.protocols.attention import Attention, Heads
from fusedlayers.backends.triton.attention.parts import head_parts
from fusedlayers.backends.triton.launch import Kernel, Spec, allows_ptx
from fusedlayers.backends.triton.tiles import dot_precision
from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import smaller

_WIDEST_WINDOW = 2**30  # keeps `position + window` inside int32

Placement = tuple[tuple[int, int], ...]  # the row stride and the first column of each of Q, K and V


class AttentionTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0


@dataclass(frozen=True)
class AttentionSpec(Spec):
    heads: int  # of queries
    group: int  # how many of them share a head of keys and values
    head_size: int
    scale: float
    window: int
    qkv: Placement
    grad_qkv: Placement
    block_queries: int
    block_keys: int
    head_parts: tuple[int, ...]
    block_head: int  # their sum
    precision: str
    sequence_first: bool
    packed: bool
    causal: bool
    dropout: bool
    key_bias: bool
    mask: bool
    mask_alignment: int  # divides the length and the mask's strides; above 1, its keys are adjacent
    biased: bool  # by either mask
    masks_every_tile: bool  # otherwise most tiles take a loop that applies no mask
    partial_rows: int  # tokens for each row of bias partial sums
    slack: int = 0  # how far a score may exceed the running peak before that is raised


# Measured on an H100 or H200, by padded head size: forward, forward with dropout, then the backward kernels
# for queries and for keys. Caps of 128 and 168 registers keep four and three warp groups resident.
_HOPPER_TILES: dict[int, tuple[tuple[int, ...], ...]] = {
    32: ((64, 64, 4, 3), (64, 64, 4, 3, 128), (64, 64, 4, 3, 168), (64, 64, 4, 3, 168)),
    64: ((64, 64, 4, 3, 128), (128, 64, 8, 3, 128), (64, 64, 4, 3, 168), (32, 64, 4, 3, 168)),
    80: ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2, 168), (32, 64, 4, 3)),
    96: ((64, 64, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3), (32, 64, 4, 3)),
    128: ((64, 64, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3), (32, 64, 4, 3)),
}


def _tiles(
    chip: Chip, block_head: int, float32: bool, full_mask: bool, dropout_tiles: bool
) -> tuple[AttentionTiles, ...]:
    if chip.is_hopper and not float32 and not full_mask and block_head <= 128:
        plain, with_dropout, *backward = (
            AttentionTiles(*sizes)
            for sizes in _HOPPER_TILES[min(size for size in _HOPPER_TILES if size >= block_head)]
        )
        return (with_dropout if dropout_tiles else plain, *backward)
    # Sized to fit 64 KiB of shared memory, the least among the supported chips.
    row_bytes = block_head * (4 if float32 else 2)
    resident = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    streamed = 64 if row_bytes <= 128 and not float32 else 32 if row_bytes <= 256 else 16
    stages = 2 if row_bytes <= 512 else 1
    by_queries = AttentionTiles(resident, streamed, 4, stages)
    return by_queries, by_queries, AttentionTiles(streamed, resident, 4, stages)


def placement(heads: Heads) -> Placement:
    return tuple((columns.matrix.shape[-1], columns.first) for columns in heads)


def matrices(heads: Heads) -> tuple[Slot | None, ...]:
    """None stands for the matrix before it. A kernel that knows so keeps fewer addresses in registers."""
    q, k, v = (columns.matrix for columns in heads)
    return q, None if k == q else k, None if v == k else v


def broadcast_strides(mask: Slot) -> list[int]:
    """Zero along an axis of size 1. Comparing the size with 1 would cost a plan for each outcome."""
    strides = mask.strides or [math.prod(mask.shape[axis + 1 :]) for axis in range(len(mask.shape))]
    return [stride * smaller(size - 1, 1) for size, stride in zip(mask.shape, strides, strict=True)]


class AttentionArguments:
    """The specs of one call's kernels, and the arguments that they all take."""

    def __init__(
        self, plan: Planner, qkv: Heads, attention: Attention, grad_qkv: Heads | None = None
    ) -> None:
        sequences, layout, causal, dropout, mask, key_bias = attention
        batch, length, packed = sequences.batch, sequences.length, sequences.cu_seqlens is not None
        strides, mask_alignment = [0, 0, 0, 0], 1
        if mask is not None:
            strides = broadcast_strides(mask)
            if not packed and all(size % 8 == 0 for size in (length, *strides[:3])) and strides[3] == 1:
                mask_alignment = 8
        self.plan, self.mask = plan, mask
        self.tensors = (
            *matrices(qkv),
            sequences.cu_seqlens,
            sequences.origins,
            *(key_bias or (None, None)),
            mask,
            dropout.seed if dropout.rate else None,
        )
        self.scalars = (batch, length, *strides, *dropout.scalars)
        # Spare rows are cleared up to the count on the device, or else up to the one given here.
        self.live_rows = sequences.rows.live if packed else None
        self.rows_in_use = sequences.rows.total if sequences.has_spare_rows else 0

        dtype = qkv.q.matrix.dtype
        parts = head_parts(layout.head_size)
        block_head = sum(parts)
        dropout_tiles = dropout.rate > 0 and not (packed and block_head == 64)  # ragged rows waste tall tiles
        tiles = _tiles(plan.chip, block_head, dtype == plan.float32, mask is not None, dropout_tiles)
        self.forward, self.by_queries, self.by_keys = (
            AttentionSpec(
                heads=layout.query_heads,
                group=layout.query_heads // layout.key_heads,
                head_size=layout.head_size,
                scale=float(layout.scale),
                window=min(layout.window, _WIDEST_WINDOW),
                qkv=placement(qkv),
                grad_qkv=() if grad_qkv is None else placement(grad_qkv),
                block_queries=mine.queries,
                block_keys=mine.keys,
                head_parts=parts,
                block_head=block_head,
                precision=dot_precision(plan, dtype),
                sequence_first=sequences.sequence_first,
                packed=packed,
                causal=causal,
                dropout=dropout.rate > 0,
                key_bias=key_bias is not None,
                mask=mask is not None,
                mask_alignment=mask_alignment,
                biased=key_bias is not None or mask is not None,
                masks_every_tile=mask is not None or layout.window > 0,
                partial_rows=min(tiles[1].queries, tiles[2].keys),
                ptx=allows_ptx(plan),
                registers=mine.registers,
                warps=mine.warps,
                stages=mine.stages,
            )
            for mine in tiles
        )

    def launch(
        self,
        kernel: Kernel,
        spec: AttentionSpec,
        programs: int,
        tensors: tuple[Slot | None, ...],
        scalars: tuple[int, ...] = (),
    ) -> None:
        kernel.launch(self.plan, programs, (*tensors, *self.tensors), (*scalars, *self.scalars), spec)
