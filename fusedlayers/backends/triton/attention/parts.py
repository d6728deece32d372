"""Arithmetic on a [tokens, head size] tile that is held as a tuple of *parts*, side by side.

Triton's tiles have sides that are powers of two. A head of 80 values is held as 64 and 16, so that it does
not cost as much as one of 128.
"""

import triton
import triton.language as tl

from fusedlayers.backends.triton.launch import next_power_of_2
from fusedlayers.backends.triton.tiles import dot

_NARROWEST = 16  # that tensor cores multiply


def head_parts(head_size: int) -> tuple[int, ...]:
    """The parts' widths. There are two at most, so part `i` starts at column `i * widths[0]`."""
    whole = max(_NARROWEST, next_power_of_2(head_size))
    rest = max(_NARROWEST, next_power_of_2(head_size - whole // 2))
    return (whole // 2, rest) if rest < whole // 2 else (whole,)


@triton.jit
def zero_parts(tokens: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for part in tl.static_range(len(spec.head_parts)):
        parts += (tl.zeros((tokens, tl.constexpr(spec.head_parts[part])), tl.float32),)
    return parts


@triton.jit
def scale_parts(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        scaled += (parts[part] * factor,)
    return scaled


@triton.jit
def keep_rows(parts: tl.tuple, kept: tl.tensor) -> tl.tuple:
    """Zero the other rows, even if they hold NaN."""
    result: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        result += (tl.where(kept[:, None], parts[part], 0.0),)
    return result


@triton.jit
def row_products(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """The inner product of each row of `left` with the same row of `right`."""
    total = tl.sum(left[0].to(tl.float32) * right[0].to(tl.float32), 1)
    for part in tl.static_range(1, len(left)):
        total += tl.sum(left[part].to(tl.float32) * right[part].to(tl.float32), 1)
    return total


@triton.jit
def pair_products(left: tl.tuple, right: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """`left @ right.T`"""
    total = dot(left[0], right[0].T, None, spec)
    for part in tl.static_range(1, len(left)):
        total = dot(left[part], right[part].T, total, spec)
    return total


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, parts: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """`total + weights @ parts`"""
    sums: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        sums += (dot(weights, parts[part], total[part], spec),)
    return sums
