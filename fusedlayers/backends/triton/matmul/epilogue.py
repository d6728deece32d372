"""What a product does with each tile of its result. The Triton and the Gluon kernel share this."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedlayers.backends.protocols.fp8 import Bound
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.triton.dropout import dropout_scales_at
from fusedlayers.backends.triton.matmul.activation import activate
from fusedlayers.backends.triton.tiles import LOG2_E
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Slot


class Scales(NamedTuple):
    """For E4M3 operands. A bound scales the operand if its rows have no scales, and otherwise the result."""

    rows: Slot | None
    columns: Slot
    bound: Bound | None
    result: DType


class Exponentials(NamedTuple):
    """Makes `exp(product + bias - shift)`, with zeros at each row's label and past `classes`."""

    shifts: Slot  # [rows], fp32
    labels: Slot  # [rows], int32
    classes: int
    out: Slot
    summaries: Slot  # [2, tiles across, rows]: a tile's largest `product + bias`, and its results' sum


class Epilogue(NamedTuple):
    """Turns a product into `dropout(activation(product + bias + addend))`.

    With `projected`, it runs backward: the product is the gradient of `dropout(activation(projected))`, and
    becomes that of `projected`.
    """

    bias: Slot | None = None
    addend: Slot | None = None
    activation: Activation | None = None
    projected: Slot | None = None
    want_side: bool = False  # a second result: forward the activation's input, backward its output
    want_partials: bool = False  # backward: the result's column sums, for each band of rows
    scales: Scales | None = None  # they apply before the bias
    exponentials: Exponentials | None = None  # with nothing else but the bias

    @property
    def side_in(self) -> Slot | None:
        """The matrix that is read beside each tile."""
        return self.projected or self.addend


@triton.jit
def finish_tile(
    tile: tl.tensor, side: tl.tensor, place: tl.tuple, dropout: tl.tuple, spec: tl.constexpr
) -> tl.tuple:
    """The result and the second result, from a tile that has its bias, and one of `side_in` or None.

    `place` is the corner's row and column, then offsets down and across, which in Gluon carry a layout.
    `dropout` is (None,), or the two keys, the threshold and the scale.
    """
    if dropout[0] is not None:
        factor = dropout_scales_at(dropout[:2], place, dropout[2], dropout[3], spec.ptx)
    if spec.backward:
        second, slope = activate(side.to(tl.float32), spec)
        tile *= slope
        if dropout[0] is not None:
            second *= factor
    else:
        if side is not None:
            tile += side.to(tl.float32)
        second = tile
        if spec.activation != "":
            tile, _slope = activate(tile, spec)
    if dropout[0] is not None:
        tile *= factor
    return tile, second


@triton.jit
def exponentiate(
    logits: tl.tensor, tensors: tl.tuple, place: tl.tuple, total_rows: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """For a whole tile; see `Exponentials`. The tile's height must divide `total_rows`."""
    shifts, labels, summaries, bias = tensors
    row, column, down, across = place
    rows, columns = row + down, column + across
    addend = tl.where(columns < spec.classes, 0.0, float("-inf"))
    if bias is not None:
        addend += tl.load(bias + columns, columns < spec.classes, other=0.0).to(tl.float32)
    shift, label = tl.load(shifts + rows), tl.load(labels + rows)
    logits = tl.where(columns[None, :] == label[:, None], float("-inf"), logits + addend[None, :])
    results = tl.exp2((logits - shift[:, None]) * LOG2_E)
    tiles: tl.constexpr = (spec.columns + spec.block_columns - 1) // spec.block_columns
    mine = summaries + (column // spec.block_columns).to(tl.int64) * total_rows + rows
    tl.store(mine, tl.max(logits, 1))
    tl.store(mine + tiles * total_rows.to(tl.int64), tl.sum(results, 1))
    return results


@triton.jit
def store_band_sums(partials: tl.tensor, tile: tl.tensor, place: tl.tuple, spec: tl.constexpr) -> None:
    if partials is not None:
        row, column, _down, across = place
        mine = partials + (row // spec.block_rows).to(tl.int64) * spec.columns + column
        tl.store(mine + across, tl.sum(tile, 0), column + across < spec.columns)


@triton.jit
def zero_unused_bands(
    partials: tl.tensor, used_rows: tl.tensor, rows: tl.tensor, offsets: tl.tensor, spec: tl.constexpr
) -> None:
    """No tile writes the partial sums of rows that are not in use. `offsets` count up from zero."""
    first = (used_rows + spec.block_rows - 1) // spec.block_rows + tl.program_id(0)
    for band in range(first, (rows + spec.block_rows - 1) // spec.block_rows, tl.num_programs(0)):
        mine = partials + tl.cast(band, tl.int64) * spec.columns
        for column in range(0, spec.columns, offsets.shape[0]):
            tl.store(mine + column + offsets, 0.0, column + offsets < spec.columns)
