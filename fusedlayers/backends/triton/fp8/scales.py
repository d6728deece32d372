"""How values are scaled to fit E4M3, and how a product's epilogue undoes that."""

import triton
import triton.language as tl

_LARGEST = tl.constexpr(448.0)
_LEAST_PEAK = tl.constexpr(1e-30)  # gives a row of zeros a scale whose inverse is finite
# A bound holds for exact operands. Rounding each of the two can add a sixteenth.
_MARGIN = tl.constexpr(1.25)


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, _LEAST_PEAK) * (1.0 / _LARGEST)


@triton.jit
def store_scaled_rows(
    values: tl.tensor, scales: tl.tensor, row: tl.tensor, rows: tl.tensor, width: tl.constexpr, x: tl.tensor
) -> None:
    """`x` holds whole rows, and zeros past `width`."""
    scale = scale_for(tl.max(tl.abs(x), 1))
    index = row + tl.arange(0, x.shape[0])
    tl.store(scales + index, scale, index < rows)
    # Eight values to a thread, as in 16-bit loads and stores. Two layouts would meet in shared memory.
    across = tl.max_contiguous(tl.arange(0, x.shape[1]), 8)[None, :]
    scaled = (x * (1.0 / scale)[:, None]).to(values.dtype.element_ty)
    tl.store(
        values + index.to(tl.int64)[:, None] * width + across,
        scaled,
        (index < rows)[:, None] & (across < width),
    )


@triton.jit
def bound_factor(bound: tl.tensor, offsets: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A bound's scale, or its inverse if the product's result is to be scaled. `offsets` count from zero."""
    peaks = tl.load(bound + offsets, offsets < spec.bound_parts, other=0.0)
    for first in range(offsets.shape[0], spec.bound_parts, offsets.shape[0]):
        index = first + offsets
        peaks = tl.maximum(peaks, tl.load(bound + index, index < spec.bound_parts, other=0.0))
    bits = scale_for(tl.max(peaks, 0) * _MARGIN).to(tl.int32, bitcast=True)
    exponent = (bits + 0x7FFFFF) >> 23  # rounded up
    if spec.scales_result:
        exponent = 254 - exponent
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_scales(
    vectors: tl.tuple, down: tl.tensor, across: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """For a tile whose rows are `down` and whose columns are `across`. Zeros stand for an absent vector."""
    row_scales, column_scales, bias = vectors
    of_columns = tl.load(column_scales + across, across < spec.columns, other=0.0)
    of_rows, addend = (down * 0).to(tl.float32), (across * 0).to(tl.float32)
    if row_scales is not None:
        of_rows = tl.load(row_scales + down, down < rows, other=0.0)
    if bias is not None:
        addend = tl.load(bias + across, across < spec.columns, other=0.0)
    return of_rows, of_columns, addend


@triton.jit
def rescale(
    total: tl.tensor, loaded: tl.tuple, factor: tl.tensor, across: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """The product and its bias, from the sums of E4M3 values, `load_scales` and `bound_factor`."""
    of_rows, of_columns, addend = loaded
    if spec.bound_parts > 0 and not spec.scales_result:
        of_columns *= factor
    else:
        total *= of_rows[:, None]
    if spec.scales_result and spec.activation == "":
        factors = tl.where(across >= spec.first_bounded, factor, 1.0)
        of_columns *= factors
        addend *= factors
    total *= of_columns[None, :]
    return total + addend[None, :]
