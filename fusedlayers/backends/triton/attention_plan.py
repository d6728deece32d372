"""Describes one attention call, and picks its kernels' tiles."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from fusedlayers.backends.arguments import Attention
from fusedlayers.backends.triton.dropout import dropout_scalars
from fusedlayers.backends.triton.launch import Kernel, Spec, allows_ptx, next_power_of_2
from fusedlayers.backends.triton.tiles import dot_precision
from fusedlayers.host import Chip, DType, Host, Tensor


class AttentionTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0


@dataclass(frozen=True, eq=False)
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
_HOPPER_TILES = {
    32: (
        AttentionTiles(64, 64, 4, 3),
        AttentionTiles(64, 64, 4, 3, 128),
        AttentionTiles(64, 64, 4, 3, 168),
        AttentionTiles(32, 64, 4, 3, 168),
    ),
    64: (
        AttentionTiles(64, 64, 4, 3, 128),
        AttentionTiles(128, 64, 8, 3, 128),
        AttentionTiles(64, 64, 4, 3, 168),
        AttentionTiles(32, 64, 4, 3, 168),
    ),
    128: (
        AttentionTiles(64, 64, 4, 3),
        AttentionTiles(64, 64, 4, 3),
        AttentionTiles(64, 64, 4, 2),
        AttentionTiles(32, 64, 4, 3),
    ),
}


def _tiles(
    chip: Chip, block_head: int, float32: bool, full_mask: bool, dropout: bool
) -> tuple[AttentionTiles, ...]:
    if chip.is_hopper and not float32 and not full_mask and block_head <= 128:
        plain, with_dropout, *backward = _HOPPER_TILES[max(32, block_head)]
        return (with_dropout if dropout else plain, *backward)
    # Sized to fit 64 KiB of shared memory, the least among the supported chips.
    row_bytes = block_head * (4 if float32 else 2)
    resident = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    streamed = 64 if row_bytes <= 128 and not float32 else 32 if row_bytes <= 256 else 16
    stages = 2 if row_bytes <= 512 else 1
    by_queries = AttentionTiles(resident, streamed, 4, stages)
    return by_queries, by_queries, AttentionTiles(streamed, resident, 4, stages)


@functools.cache
def _spec(
    host: Host,
    kernel: str,
    heads: int,
    width: int,
    dtype: DType,
    precision: str,
    interleaved: bool,
    packed: bool,
    causal: bool,
    dropout: bool,
    key_bias: bool,
    mask_alignment: int,
) -> AttentionSpec:
    head_size = width // heads
    block_head = max(16, next_power_of_2(head_size))
    mask = mask_alignment > 0
    by_kernel = _tiles(host.chip, block_head, dtype == host.float32, mask, dropout)
    tiles = by_kernel[("forward", "queries", "keys").index(kernel)]
    return AttentionSpec(
        heads,
        head_size,
        width,
        head_size**-0.5,
        tiles.queries,
        tiles.keys,
        block_head,
        precision,
        interleaved,
        packed,
        causal,
        dropout,
        key_bias,
        mask,
        max(1, mask_alignment),
        biased=key_bias or mask,
        partial_rows=min(by_kernel[1].queries, by_kernel[2].keys),
        ptx=allows_ptx(host),
        registers=tiles.registers,
        warps=tiles.warps,
        stages=tiles.stages,
    )


class AttentionPlan:
    """The arguments that all attention kernels share."""

    def __init__(self, host: Host, qkv: Tensor, attention: Attention) -> None:
        sequences, heads, causal, rate, seed, mask, key_bias, key_extents = attention
        batch, length, _, interleaved, starts, origins = sequences
        strides, alignment = [0, 0, 0, 0], 0
        if mask is not None:
            strides = [
                0 if size == 1 else step for size, step in zip(mask.shape, host.strides(mask), strict=True)
            ]
            aligned = (
                starts is None
                and strides[3] == 1
                and (length | strides[0] | strides[1] | strides[2]) % 8 == 0
            )
            alignment = 8 if aligned else 1
        self.host, self.planes = host, batch * heads
        self.tensors = (qkv, starts, origins, key_bias, key_extents, mask, seed if rate else None)
        self.scalars = (batch, length, *strides, *dropout_scalars(rate))
        self.variant = (
            heads,
            qkv.shape[-1] // 3,
            qkv.dtype,
            dot_precision(host, qkv.dtype),
            interleaved,
            starts is not None,
            causal,
            rate > 0,
            key_bias is not None,
            alignment,
        )

    def spec(self, kernel: str) -> AttentionSpec:
        return _spec(self.host, kernel, *self.variant)

    def launch(
        self,
        kernel: Kernel,
        spec: AttentionSpec,
        programs: int,
        tensors: tuple[Tensor | None, ...],
        scalars: tuple[int, ...] = (),
    ) -> None:
        kernel.launch(self.host, programs, (*tensors, *self.tensors), (*scalars, *self.scalars), spec)
