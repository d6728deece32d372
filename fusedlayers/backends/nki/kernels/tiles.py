"""Tiles, and how a matrix of tokens moves through them.

A core works on a group of rows at a time, as a list of fp32 tiles with a token on each partition.
"""

# ruff: noqa: E711

from typing import Any

import nki.isa as nisa
import nki.language as nl

Tile = Any  # in SBUF or PSUM
Hbm = Any  # a tensor in device memory, or None where it is optional

PARTITIONS = 128
BANK = 512  # fp32 values in a PSUM bank, which bounds a product's columns
GROUP = 512  # rows that share one pass over the weights


def in_sbuf(shape: tuple[int, ...], dtype: Any) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def in_psum(shape: tuple[int, ...], dtype: Any) -> Tile:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.psum)


def new_result(shape: tuple[int, ...], dtype: Any) -> Hbm:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def load(source: Hbm, dtype: Any) -> Tile:
    tile = in_sbuf(source.shape, dtype)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def load_on_each_partition(row: Hbm) -> Tile:
    """`row` is [1, columns]."""
    return load(row.broadcast(0, PARTITIONS), nl.float32)


def transpose(target: Tile, tile: Tile) -> None:
    """Write a tile of up to 128 x 128, transposed, in the dtype of `target`."""
    turned = in_psum((tile.shape[1], tile.shape[0]), tile.dtype)
    nisa.nc_transpose(dst=turned, data=tile, engine=nisa.engine.tensor)
    nisa.tensor_copy(dst=target, src=turned)


def own_share(count: int) -> tuple[int, int]:
    """This core's range of `count` jobs. No kernel reads what the other core writes, so none waits."""
    cores = nl.num_programs(axes=0)
    share = (count + cores - 1) // cores
    first = nl.program_id(axis=0) * share
    return first, min(first + share, count)


def own_groups(rows: int, size: int) -> list[tuple[int, int]]:
    """This core's rows, as ranges of up to `size` that start at a multiple of 128."""
    first, last = own_share((rows + PARTITIONS - 1) // PARTITIONS)
    end = min(last * PARTITIONS, rows)
    groups = []
    for start in range(first * PARTITIONS, end, size):
        groups.append((start, min(start + size, end)))
    return groups


def load_rows(matrix: Hbm, start: int, stop: int) -> list[Tile]:
    tiles = []
    for row in range(start, stop, PARTITIONS):
        tiles.append(load(matrix[row : min(row + PARTITIONS, stop), :], nl.float32))
    return tiles


def store_rows(matrix: Hbm, start: int, tiles: list[Tile]) -> None:
    row = start
    for tile in tiles:
        nisa.dma_copy(dst=matrix[row : row + tile.shape[0], :], src=tile)
        row += PARTITIONS


def add_rows(tiles: list[Tile], matrix: Hbm, start: int) -> None:
    row = start
    for tile in tiles:
        addend = load(matrix[row : row + tile.shape[0], :], nl.float32)
        nisa.tensor_tensor(dst=tile, data1=tile, data2=addend, op=nl.add)
        row += PARTITIONS


def apply_vector(tiles: list[Tile], op: Any, vector: Hbm) -> None:
    """Combine every row with `vector`, if there is one."""
    if vector != None:
        repeated = load_on_each_partition(vector.reshape((1, vector.shape[0])))
        for tile in tiles:
            nisa.tensor_tensor(dst=tile, data1=tile, data2=repeated[0 : tile.shape[0], :], op=op)
