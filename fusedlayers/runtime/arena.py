"""Places buffers in one allocation. Buffers that are never in use at the same time share memory."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from fusedlayers.runtime.sizes import example_of, larger

_ALIGNMENT = 256  # bytes; what BLAS expects of its workspace


class Lifetime(NamedTuple):
    first: int  # steps, both included
    last: int
    size: int  # bytes


def aligned(size: int) -> int:
    return (size + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT


def end_to_end(sizes: Iterable[int]) -> tuple[list[int], int]:
    """An offset for each buffer, and the size of the whole."""
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total = total + aligned(size)
    return offsets, total


def arrange(lifetimes: list[Lifetime]) -> tuple[list[int], int]:
    """As `end_to_end`, for buffers in order of first use.

    Sizes may be symbolic. Their examples decide which buffer lies above which, and each offset is then the
    highest end among the buffers below, so that no two overlap whatever the sizes turn out to be.
    """
    example_offsets: list[int] = []
    in_use: list[tuple[int, int, int, int]] = []  # start, end, last step and index
    below: list[list[int]] = []
    for index, (first, last, size) in enumerate(lifetimes):
        in_use = sorted(taken for taken in in_use if taken[2] >= first)
        offset, size = 0, max(_ALIGNMENT, aligned(example_of(size)))
        for start, end, _, _ in in_use:
            if start - offset >= size:
                break
            offset = end
        below.append([other for start, _, _, other in in_use if start < offset])
        for start, _, _, other in in_use:
            if start > offset:
                below[other].append(index)
        in_use.append((offset, offset + size, last, index))
        example_offsets.append(offset)

    offsets, ends = [0] * len(lifetimes), [0] * len(lifetimes)
    for index in sorted(range(len(lifetimes)), key=example_offsets.__getitem__):
        offsets[index] = _highest([ends[other] for other in below[index]])
        ends[index] = offsets[index] + aligned(lifetimes[index].size)
    covered = {other for others in below for other in others}
    return offsets, _highest([end for index, end in enumerate(ends) if index not in covered])


def _highest(ends: list[int]) -> int:
    """In a fixed order, so that repeated layers share their formulas."""
    distinct = {repr(end): end for end in ends}
    return functools.reduce(larger, [distinct[name] for name in sorted(distinct)]) if ends else 0
