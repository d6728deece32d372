"""Dropout that stores no mask. For a given seed it drops the same elements as the Triton kernels do.

An element is kept if the 32-bit product of its row's and its column's odd factors reaches a threshold.
Each factor is the product of hashes of `index % 32` and `index // 32`, under a key drawn from the seed.
"""

import tilelang.language as T

from fusedlayers.backends.tilelang.block import Array, Block, Value, held, where
from fusedlayers.backends.tilelang.tiles import Tile

_PHILOX_ROUNDS = 7
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _unsigned(value: Value) -> Value:
    return T.uint32(value) if isinstance(value, int) else T.cast(value, "uint32")


def _keys(block: Block, seed: Array, site: Value) -> tuple[Value, Value]:
    """For rows and for columns: Philox 4x32, keyed with the seed's first word and counting its second."""
    state = Array(T.alloc_local((6,), "uint32"))
    for index, word in enumerate((seed[1], site, 0, 0, seed[0], seed[0] >> 31)):
        state[index] = word
    with block.unrolled(_PHILOX_ROUNDS):
        first, second = (
            held(T.cast(state[2 * half], "uint64") * T.uint64(multiplier))
            for half, multiplier in enumerate(_PHILOX_MULTIPLIERS)
        )
        for half, product in enumerate((second, first)):
            state[2 * half] = _unsigned(product >> 32) ^ state[2 * half + 1] ^ state[4 + half]
            state[2 * half + 1] = product
            state[4 + half] += _unsigned(_PHILOX_KEY_STEPS[half])
    return state[0], state[1]


def _odd_hash(key: Value, index: Value) -> Value:
    """MurmurHash3's 32-bit finaliser, with the lowest bit set."""
    word = held(key + _unsigned(index))
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = held((word ^ (word >> shift)) * _unsigned(multiplier))
    return (word ^ (word >> 16)) | _unsigned(1)


class DropoutMask:
    """For a block that holds whole rows. It hashes its columns once."""

    def __init__(self, row: Tile, seed: Array, threshold: Value, keep_scale: Value, site: Value) -> None:
        block, (_, _, _, vector) = row.block, row.shape
        self._threshold, self._keep_scale = _unsigned(threshold), keep_scale
        self._row_key, key = _keys(block, seed, site)
        # A thread's chunks are a multiple of 32 columns apart, and none crosses such a multiple.
        self._by_lane = block.registers(vector, dtype="uint32")
        self._by_chunk = block.registers(row.shape.chunks, dtype="uint32")
        for lane in block.each(vector):
            self._by_lane[lane] = _odd_hash(key, (block.thread * vector + lane) % 32)
        for chunk in block.each(row.shape.chunks):
            self._by_chunk[chunk] = _odd_hash(key, 32 + row.place(chunk)[1] * vector // 32)

    def apply(self, row: Tile, values: Array) -> None:
        key, index, vector = self._row_key, row.first_row, row.shape.vector
        factor = held(_odd_hash(key, index % 32) * _odd_hash(key, 32 + index // 32))
        for i in row.each():
            draw = factor * self._by_chunk[i // vector] * self._by_lane[i % vector]
            values[i] *= where(draw >= self._threshold, self._keep_scale)
