"""Products of a group of tokens with a weight stored [in, out], whose dtype is that of both operands.

The Tensor Engine sums over partitions, so the tokens enter as columns: a [128, tokens] tile for each 128
features. Weights stream through SBUF a tile at a time, against up to four PSUM banks.
"""

from typing import Any

import nki.isa as nisa
import nki.language as nl

from fusedlayers.backends.nki.kernels.tiles import (
    BANK,
    PARTITIONS,
    Hbm,
    Tile,
    apply_vector,
    in_psum,
    in_sbuf,
    load,
    transpose,
)


def as_columns(tiles: list[Tile], dtype: Any) -> list[Tile]:
    tokens = (len(tiles) - 1) * PARTITIONS + tiles[len(tiles) - 1].shape[0]
    columns = []
    for feature in range(0, tiles[0].shape[1], PARTITIONS):
        block = in_sbuf((PARTITIONS, tokens), dtype)
        token = 0
        for tile in tiles:
            transpose(block[:, token : token + tile.shape[0]], tile[:, feature : feature + PARTITIONS])
            token += PARTITIONS
        columns.append(block)
    return columns


def project(columns: list[Tile], weight: Hbm, bias: Hbm) -> list[Tile]:
    """`x @ weight + bias`, as tiles of rows."""
    tokens, width = columns[0].shape[1], weight.shape[1]
    tiles = []
    for token in range(0, tokens, PARTITIONS):
        tiles.append(in_sbuf((min(PARTITIONS, tokens - token), width), nl.float32))
    for first in range(0, width, BANK):
        last = min(first + BANK, width)
        sums = project_to_psum(columns, weight[:, first:last], False)
        for index in range(len(tiles)):
            nisa.tensor_copy(dst=tiles[index][:, first:last], src=sums[index])
    apply_vector(tiles, nl.add, bias)
    return tiles


def project_to_psum(columns: list[Tile], weight: Hbm, transposed: bool) -> list[Tile]:
    """`x @ weight` or its transpose, a bank for each 128 rows of it. `weight` has up to 512 columns."""
    sums = []
    for step in range(len(columns)):
        block = load(weight[step * PARTITIONS : (step + 1) * PARTITIONS, :], weight.dtype)
        left = block if transposed else columns[step]
        right = columns[step] if transposed else block
        for first in range(0, left.shape[1], PARTITIONS):
            last = min(first + PARTITIONS, left.shape[1])
            if step == 0:
                sums.append(in_psum((last - first, right.shape[1]), nl.float32))
            nisa.nc_matmul(
                dst=sums[first // PARTITIONS],
                stationary=left[:, first:last],
                moving=right,
                accumulate=step > 0,
            )
    return sums
