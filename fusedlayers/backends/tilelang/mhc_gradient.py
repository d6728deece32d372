"""The gradient of mHC's streams, which adds what comes through the mixing, the projection and the norm.

A warp takes eight tokens, and the same few columns of each of their streams.
"""

# ruff: noqa: B023  (each lambda is called at once, as the kernel is traced)

from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.protocols.mhc import Streams
from fusedlayers.backends.tilelang.block import WARP, Array, Block, Value, divided, held, where
from fusedlayers.backends.tilelang.factors import Axis, Factors, arranged
from fusedlayers.backends.tilelang.launch import Int, Kernel
from fusedlayers.backends.tilelang.products import (
    EXACT_PARTS,
    GROUP,
    GROUPS,
    RUN,
    SUMMED,
    Operand,
    Patch,
    add_product,
    patch_shape,
    split,
)
from fusedlayers.backends.tilelang.tiles import cdiv, vector_length, wide
from fusedlayers.runtime.planner import Planner, Slot

_COLUMNS = GROUPS * RUN
_RESIDENT = 3  # programs on a multiprocessor


class _Spec(NamedTuple):
    n: int
    vector: int
    factors: Factors
    reads_ahead: bool  # there is room to load all inputs at the start, and so to wait for memory only once
    threads: int = 128

    @property
    def tokens(self) -> int:
        return self.threads // GROUP

    @property
    def weights(self) -> int:
        return self.n * (self.n + 2)


def _corner(thread: Value) -> tuple[Value, Value]:
    return thread // WARP * GROUP + thread % GROUP, thread % WARP // GROUP


def _read_rows(block: Block, spec: _Spec, memory: Array, width: int, first: Value, tokens: Value) -> Array:
    """Each group of threads reads one token's row."""
    values = block.registers(cdiv(width, GROUP))
    for k in block.each(cdiv(width, GROUP)):
        token = held(wide(T.min(first + block.thread // GROUP, tokens - 1)))
        values[k] = memory[token * width + T.min(k * GROUP + block.thread % GROUP, width - 1)]
    return values


def _share_rows(block: Block, spec: _Spec, values: Array) -> Array:
    count = int(values.buffer.shape[-1])
    rows = block.shared(spec.tokens, count * GROUP + 1)  # an odd width spreads the rows over the banks
    for k in block.each(count):
        rows[block.thread // GROUP, k * GROUP + block.thread % GROUP] = values[k]
    return rows


def _projection(block: Block, spec: _Spec, rows: Array, step: Value) -> Operand:
    values = block.registers(RUN)
    for k in block.each(RUN):
        weight = step * SUMMED + block.thread % GROUP * RUN + k
        value = held(rows[block.thread // GROUP, T.min(weight, spec.weights)])
        values[k] = where(weight < spec.weights, value)
    return split(block, values, spec.factors.parts)


@Kernel
def _streams_gradient(
    block: Block,
    spec: _Spec,
    x: Array,
    factors: Array,
    weights: Array,
    grad_res: Array,
    grad_layer: Array,
    grad_projected: Array,
    grad_x: Array,
    tokens: Int,
    vectors: Int,
    tiles: Int,
) -> None:
    n, steps, shape = spec.n, cdiv(spec.weights, SUMMED), patch_shape(2, spec.vector)
    together = n if spec.reads_ahead else 1  # so that each input is widened once, and then forgotten
    band, across = divided(block.program, tiles)
    first = held(band * spec.tokens)
    tile = Patch(block, shape, tokens, vectors, first, across * (_COLUMNS // spec.vector), _corner)
    own_weights = _read_rows(block, spec, weights, spec.weights, first, tokens)
    own_projection = _read_rows(block, spec, grad_projected, spec.weights + 1, first, tokens)
    of_res, of_layer = tile.load(grad_res, stride=n * vectors, planes=n), tile.load(grad_layer)
    streams = block.registers(together, tile.size, dtype=x.dtype)
    if spec.reads_ahead:
        block.leave_room_for(_RESIDENT)
        tile.reload(streams, x, 0, n * vectors, planes=n)
    indices = [j * tiles + across for j in range(n)]
    nearest_factors = spec.factors.share(block, factors, indices) if spec.reads_ahead else factors
    mixing, projected = _share_rows(block, spec, own_weights), _share_rows(block, spec, own_projection)
    block.synchronize()

    for outer in T.serial(n // together):
        if not spec.reads_ahead:
            tile.reload(streams, x, outer * vectors, n * vectors, planes=1)
        total = block.zeros(together, RUN, 2, 1)
        for row, column, inner in block.each(2, RUN, together):
            token, j, k = tile.place(row * shape.span)[0], outer + inner, row * RUN + column
            entry = inner, column, row, 0
            total[entry] = projected[token, spec.weights] * streams[inner, k] + mixing[token, j] * of_layer[k]
            for i in block.unrolled(n):
                total[entry] += mixing[token, (2 + i) * n + j] * of_res[i, k]
        for inner in block.unrolled(together):
            for step in T.serial(steps):
                index = inner if spec.reads_ahead else (outer * tiles + across) * steps + step
                left = spec.factors.load(block, nearest_factors, index)
                add_product(left, _projection(block, spec, projected, step), total, block, inner)
            start = (outer + inner) * vectors
            tile.store(grad_x, lambda e: total[inner, e % RUN, e // RUN, 0], start, n * vectors)


def streams_gradient(
    plan: Planner,
    streams: Streams,
    x: Slot,
    phi: Slot,
    weights: Slot,
    grad_res: Slot,
    grad_layer: Slot,
    grad_projected: Slot,
) -> Slot:
    tokens, n, width = streams
    vector = vector_length(plan, x, [grad_res, grad_layer], width)
    parts = EXACT_PARTS[plan.host.dtype_names[x.dtype]]  # the factors are as fine as the result
    spec = _Spec(n, vector, Factors(parts, RUN), parts <= 2 and n <= 4 and vector == RUN)
    axes = Axis(width, streams.weights), Axis(streams.weights, 1)
    factors = arranged(plan, spec.factors, phi, *axes, planes=n)
    tiles, grad_x = cdiv(width, _COLUMNS), plan.empty(x.shape, x.dtype)
    tensors = (x, factors, weights, grad_res, grad_layer, grad_projected, grad_x)
    _streams_gradient.launch(
        plan, cdiv(tokens, spec.tokens) * tiles, spec, tensors, (tokens, width // vector, tiles)
    )
    return grad_x
