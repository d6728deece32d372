"""The gradient of mHC's streams, which adds what comes through the mixing, the projection and the norm."""

from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.arguments import Streams
from fusedlayers.backends.tilelang.block import Array, Block, divided, held
from fusedlayers.backends.tilelang.launch import Int, Kernel
from fusedlayers.backends.tilelang.products import Operand, accumulator, entries, multiply, padded_weights
from fusedlayers.backends.tilelang.tiles import Shape, Tile, cdiv, vector_length, wide
from fusedlayers.plan import Planner, Slot

_THREADS = 256
_TOKENS = 32
_PADDING = 8  # floats after each row of the product in shared memory, which spread the rows over its banks


class _Spec(NamedTuple):
    n: int
    shape: Shape  # of a tile of one stream
    weights: int  # padded
    threads: int = _THREADS


@Kernel
def _streams_gradient(
    block: Block,
    spec: _Spec,
    x: Array,
    phi: Array,
    weights: Array,
    grad_res: Array,
    grad_layer: Array,
    grad_projected: Array,
    grad_x: Array,
    tokens: Int,
    vectors: Int,
    tiles: Int,
) -> None:
    n, shape, count = spec.n, spec.shape, spec.n * (spec.n + 2)
    band, across = divided(block.program, tiles)
    tile = Tile(block, shape, tokens, vectors, band * shape.rows, across * shape.span)
    of_res, of_layer = tile.load(grad_res, stride=n * vectors, planes=n), tile.load(grad_layer)
    values = tile.load(x, stride=n * vectors)

    # For a 16-bit result, tf32 is fine enough without low parts.
    split, width = x.dtype == "float32", vectors * shape.vector
    by_token = Tile(block, Shape(spec.threads, shape.rows, spec.weights, 1), tokens, count, tile.first_row)
    by_column = Tile(
        block, Shape(spec.threads, shape.columns, spec.weights, 1), width, count, across * shape.columns
    )
    left, right = Operand(by_token, "float32", split), Operand(by_column, "float32", split)
    rows_of_phi = by_column.load(phi)
    left.fill(by_token, by_token.load(grad_projected, stride=count + 1))
    product = accumulator(block, shape.rows, shape.columns)
    projected, total = block.shared(shape.rows, shape.columns + _PADDING), block.registers(tile.size)

    for j in T.serial(n):
        for chunk in block.each(shape.chunks):
            token = held(wide(T.min(tile.position(chunk)[0], tokens - 1)))
            through_norm, pre = grad_projected[token * (count + 1) + count], weights[token * count + j]
            for lane in block.unrolled(shape.vector):
                k = chunk * shape.vector + lane
                total[k] = through_norm * values[k] + pre * of_layer[k]
                for row in block.unrolled(n):
                    total[k] += weights[token * count + (2 + row) * n + j] * of_res[row, k]
        right.fill(by_column, rows_of_phi)
        if j + 1 < n:
            tile.reload(values, x, (j + 1) * vectors, n * vectors)
            by_column.reload(rows_of_phi, phi, wide(j + 1) * width * count)
        multiply(block, left, right, product, transpose_B=True)
        for row, column in entries(block, product):
            projected[row, column] = product[row, column]
        block.synchronize()
        for chunk in block.each(shape.chunks):
            row, vector = tile.place(chunk)
            for lane in block.vectorized(shape.vector):
                total[chunk * shape.vector + lane] += projected[row, vector * shape.vector + lane]
        tile.store(grad_x, total.__getitem__, j * vectors, n * vectors)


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
    vector = vector_length(plan, x, [grad_res, grad_layer], streams.width)
    shape = Shape(_THREADS, _TOKENS, max(8, 32 // vector), vector)  # a thread holds one vector, or 4 elements
    spec = _Spec(streams.n, shape, padded_weights(streams.weights))
    tiles, grad_x = cdiv(streams.width, shape.columns), plan.empty(x.shape, x.dtype)
    tensors = (x, phi, weights, grad_res, grad_layer, grad_projected, grad_x)
    scalars = (streams.tokens, streams.width // vector, tiles)
    _streams_gradient.launch(plan, cdiv(streams.tokens, _TOKENS) * tiles, spec, tensors, scalars)
    return grad_x
