"""mHC's thin products, `x @ phi` and the gradient of `phi`. Several programs share each sum."""

# ruff: noqa: B023  (each lambda is called at once, as the kernel is traced)

from collections.abc import Iterable
from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.protocols.mhc import Streams
from fusedlayers.backends.tilelang.block import WARP, Array, Block, Value, divided, held
from fusedlayers.backends.tilelang.factors import Axis, Factors, arranged
from fusedlayers.backends.tilelang.launch import Int, Kernel
from fusedlayers.backends.tilelang.products import (
    EXACT_PARTS,
    GROUP,
    GROUPS,
    RUN,
    Operand,
    Patch,
    add_product,
    add_squares,
    patch_shape,
    split,
)
from fusedlayers.backends.tilelang.tiles import cdiv, vector_length, wide
from fusedlayers.runtime.planner import Planner, Slot

_WEIGHT_ROWS = 3  # so that one program takes all the weights of four streams
_COLUMNS = GROUPS * _WEIGHT_ROWS
_MAX_PARTS = 16  # the kernel that follows reads them all


class _Spec(NamedTuple):
    over_tokens: bool  # which axis of `x` is summed; the other is kept
    vector: int
    factors: Factors
    ragged: bool  # the last step overhangs a token's row
    kept: int  # rows of the result for each group of threads
    resident: int  # programs on a multiprocessor
    threads: int = 128

    @property
    def rows(self) -> int:
        return self.threads // GROUP * self.kept


def _patch(block: Block, spec: _Spec, tokens: Value, vectors: Value, kept: Value, summed: Value) -> Patch:
    """The block's values of `x` for one product, from the first index on each axis."""
    products = spec.factors.products
    if spec.over_tokens:
        shape, first = patch_shape(RUN, spec.vector), (summed, kept // spec.vector)
        return Patch(block, shape, tokens, vectors, *first, lambda t: (t % GROUP * products, t // GROUP))
    shape, first = patch_shape(spec.kept, spec.vector), (kept, summed // spec.vector)
    return Patch(block, shape, tokens, vectors, *first, lambda t: (t // GROUP, t % GROUP * products))


def _add_step(
    spec: _Spec, patches: list[Patch], x: Array, factors: Array, index: Value, total: Array, squares: Array
) -> None:
    block, count = patches[0].block, len(patches)
    rights: Iterable[Operand] = (spec.factors.load(block, factors, index * count + k) for k in range(count))
    if not spec.over_tokens:  # with fewer values of `x` to hold, it pays to load all the factors first
        rights = list(rights)
    loaded = [patch.load(x) for patch in patches]
    for patch, values, right in zip(patches, loaded, rights, strict=True):
        left = split(block, values, EXACT_PARTS[x.dtype], spec.over_tokens)
        add_product(left, right, total, block)  # values beyond the summed axis meet factors of zero
        if not spec.over_tokens:
            counts = (lambda i: patch.inside(i // spec.vector)) if spec.ragged else None
            add_squares(left, counts, squares, block)


@T.macro
def _staged(block: Block, spec: _Spec, total: Array, squares: Array) -> Array:
    """[rows, columns and the squares] in shared memory, from where neighbours can store neighbours."""
    staged = block.shared(spec.rows, _COLUMNS + 1)
    for i, j, k in block.each(spec.kept, 2, _WEIGHT_ROWS):
        column = (block.thread % GROUP * 2 + j) * _WEIGHT_ROWS + k
        staged[block.thread // GROUP * spec.kept + i, column] = total[i, j, k]
    for i in block.each(spec.kept):
        group = block.thread % WARP // GROUP
        if block.thread % GROUP == group // 2:
            even, odd = (squares[i, i % 2, j, 0] for j in range(2))
            staged[block.thread // GROUP * spec.kept + i, _COLUMNS] = T.Select(group % 2 == 0, even, odd)
    block.synchronize()
    return staged


def _thin_product(
    block: Block,
    spec: _Spec,
    x: Array,
    factors: Array,
    partials: Array,
    tokens: Int,
    vectors: Int,
    weights: Int,
    bands: Int,
    parts: Int,
    steps: Int,
) -> None:
    outer, weight_band = divided(block.program, cdiv(weights, _COLUMNS))
    part, band = divided(outer, bands)
    first_kept = held(band * spec.rows)
    total, squares = block.zeros(spec.kept, 2, _WEIGHT_ROWS), block.zeros(spec.kept, 2, 2, 1)
    block.leave_room_for(spec.resident)
    for turn in T.serial(divided(steps - part + parts - 1, parts)[0]):
        step = held(part + turn * parts)
        starts = [step * spec.factors.summed + product * RUN for product in range(spec.factors.products)]
        patches = [_patch(block, spec, tokens, vectors, first_kept, start) for start in starts]
        _add_step(spec, patches, x, factors, weight_band * steps + step, total, squares)

    staged, warp_rows = _staged(block, spec, total, squares), GROUPS * spec.kept
    height = held(vectors * spec.vector if spec.over_tokens else tokens)
    stride = weights if spec.over_tokens else weights + 1
    for _ in block.each():  # a lane takes a column of its warp's rows
        lane, first = held(block.thread % WARP), held(block.thread // WARP * warp_rows)
        column = held(T.Select(lane < _COLUMNS, weight_band * _COLUMNS + lane, weights))
        start = held((wide(part) * height + first_kept + first) * stride + column)
        takes_squares = T.And(T.And(lane == _COLUMNS, weight_band == 0), column < stride)
        if T.Select(lane < _COLUMNS, column < weights, takes_squares):
            for row in T.serial(T.min(warp_rows, height - first_kept - first)):
                partials[start + wide(row) * wide(stride)] = staged[first + row, lane]


_project_streams = Kernel(_thin_product, "project_streams")
_phi_gradient = Kernel(_thin_product, "phi_gradient")


def _launch(plan: Planner, streams: Streams, x: Slot, other: Slot, over_tokens: bool) -> Slot:
    depth, bfloat16 = streams.n * streams.width, x.dtype == plan.dtypes["bfloat16"]
    kept, summed = (depth, streams.tokens) if over_tokens else (streams.tokens, depth)
    vector = vector_length(plan, x, [], depth)
    light = bfloat16 and vector == RUN  # more parts, or more loads, take more registers
    layout = Factors(2 if bfloat16 else 3, _WEIGHT_ROWS, products=2 if light else 1)
    if over_tokens:
        spec = _Spec(True, vector, layout, ragged=False, kept=RUN, resident=2)
    else:
        spec = _Spec(False, vector, layout, depth % layout.summed > 0, kept=4, resident=4 if light else 2)

    factors = arranged(plan, layout, other, Axis(streams.weights, 1), Axis(summed, other.shape[-1]))
    bands, steps = cdiv(kept, spec.rows), cdiv(summed, layout.summed)
    tiles = bands * cdiv(streams.weights, _COLUMNS)
    parts = min(max(1, spec.resident * plan.chip.multiprocessors // max(1, tiles)), steps, _MAX_PARTS)
    partials = plan.empty((parts, kept, streams.weights + (not over_tokens)), plan.float32)
    scalars = (streams.tokens, depth // vector, streams.weights, bands, parts, steps)
    kernel = _phi_gradient if over_tokens else _project_streams
    kernel.launch(plan, tiles * parts, spec, (x, factors, partials), scalars)
    return partials


def project_streams(plan: Planner, streams: Streams, x: Slot, phi: Slot) -> Slot:
    """[parts, tokens, weights + 1], which sum to `x @ phi` and then each token's sum of squares."""
    return _launch(plan, streams, x, phi, over_tokens=False)


def phi_gradient(plan: Planner, streams: Streams, x: Slot, grad_projected: Slot) -> Slot:
    """[parts, n * width, weights], which sum to the gradient."""
    return _launch(plan, streams, x, grad_projected, over_tokens=True)
