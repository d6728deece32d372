"""Describes one attention call, and picks its kernels' tiles."""

from dataclasses import dataclass
from typing import NamedTuple

from fusedlayers.backends.arguments import Attention, dropout_scalars
from fusedlayers.backends.triton.launch import Kernel, Spec, allows_ptx, next_power_of_2
from fusedlayers.backends.triton.tiles import dot_precision
from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Planner, Slot


class AttentionTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0


@dataclass(frozen=True)
class AttentionSpec(Spec):
    heads: int
    head_size: int
    width: int
    scale: float
    block_queries: int
    block_keys: int
    block_head: int
    precision: str
    interleaved: bool
    packed: bool
    causal: bool
    dropout: bool
    key_bias: bool
    mask: bool
    mask_alignment: int  # divides the length and the mask's strides; above 1, its keys are adjacent
    biased: bool
    partial_rows: int  # tokens for each row of bias partial sums


# Measured on an H100, by padded head size: forward, forward with dropout, then the backward kernels
# for queries and for keys. Caps of 128 and 168 registers keep four and three warp groups resident.
_HOPPER_TILES: dict[int, tuple[tuple[int, ...], ...]] = {
    32: ((64, 64, 4, 3), (64, 64, 4, 3, 128), (64, 64, 4, 3, 168), (64, 64, 4, 3, 168)),
    64: ((64, 64, 4, 3, 128), (128, 64, 8, 3, 128), (64, 64, 4, 3, 168), (32, 64, 4, 3, 168)),
    128: ((64, 64, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3), (32, 64, 4, 3)),
}


def _tiles(
    chip: Chip, block_head: int, float32: bool, full_mask: bool, dropout_tiles: bool
) -> tuple[AttentionTiles, ...]:
    if chip.is_hopper and not float32 and not full_mask and block_head <= 128:
        plain, with_dropout, *backward = (
            AttentionTiles(*sizes) for sizes in _HOPPER_TILES[max(32, block_head)]
        )
        return (with_dropout if dropout_tiles else plain, *backward)
    # Sized to fit 64 KiB of shared memory, the least among the supported chips.
    row_bytes = block_head * (4 if float32 else 2)
    resident = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    streamed = 64 if row_bytes <= 128 and not float32 else 32 if row_bytes <= 256 else 16
    stages = 2 if row_bytes <= 512 else 1
    by_queries = AttentionTiles(resident, streamed, 4, stages)
    return by_queries, by_queries, AttentionTiles(streamed, resident, 4, stages)


class AttentionArguments:
    """The specs of one call's kernels, and the arguments that they all take."""

    def __init__(self, plan: Planner, qkv: Slot, attention: Attention) -> None:
        sequences, heads, causal, rate, seed, mask, key_bias, key_extents = attention
        batch, length, _, interleaved, starts, origins, _ = sequences
        strides, mask_alignment = [0, 0, 0, 0], 1
        if mask is not None:
            strides = [0 if size == 1 else step for size, step in zip(mask.shape, mask.strides, strict=True)]
            if starts is None and strides[3] == 1 and all(size % 8 == 0 for size in (length, *strides[:3])):
                mask_alignment = 8
        self.plan, self.planes = plan, batch * heads
        self.tensors = (qkv, starts, origins, key_bias, key_extents, mask, seed if rate else None)
        self.scalars = (batch, length, *strides, *dropout_scalars(rate))

        width = qkv.shape[-1] // 3
        block_head = max(16, next_power_of_2(width // heads))
        dropout_tiles = rate > 0 and (starts is None or block_head != 64)  # ragged rows waste the taller tile
        tiles = _tiles(plan.chip, block_head, qkv.dtype == plan.float32, mask is not None, dropout_tiles)
        self.forward, self.by_queries, self.by_keys = (
            AttentionSpec(
                heads=heads,
                head_size=width // heads,
                width=width,
                scale=(width // heads) ** -0.5,
                block_queries=mine.queries,
                block_keys=mine.keys,
                block_head=block_head,
                precision=dot_precision(plan, qkv.dtype),
                interleaved=interleaved,
                packed=starts is not None,
                causal=causal,
                dropout=rate > 0,
                key_bias=key_bias is not None,
                mask=mask is not None,
                mask_alignment=mask_alignment,
                biased=key_bias is not None or mask is not None,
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
