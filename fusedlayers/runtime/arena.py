"""Places buffers in one allocation. Buffers that are never in use at the same time share memory."""

from collections.abc import Iterable
from typing import NamedTuple

_ALIGNMENT = 256  # bytes; what BLAS expects of its workspace


class Lifetime(NamedTuple):
    first: int  # steps, both included
    last: int
    size: int  # bytes


def arrange(lifetimes: Iterable[Lifetime]) -> tuple[list[int], int]:
    """An offset for each buffer, given in order of first use, and the size of the whole."""
    offsets, total = [], 0
    in_use: list[tuple[int, int, int]] = []  # start, end and last step
    for first, last, size in lifetimes:
        in_use = sorted(taken for taken in in_use if taken[2] >= first)
        offset, size = 0, -(-size // _ALIGNMENT) * _ALIGNMENT
        for start, end, _ in in_use:
            if start - offset >= size:
                break
            offset = end
        in_use.append((offset, offset + size, last))
        offsets.append(offset)
        total = max(total, offset + size)
    return offsets, total
