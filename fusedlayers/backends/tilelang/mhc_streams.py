"""mHC's passes over one token's streams. A thread holds the same few columns of every stream."""

# ruff: noqa: B023  (each lambda is called at once, as the kernel is traced)

from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.protocols.mhc import Streams
from fusedlayers.backends.tilelang.block import Array, Block, Value, divided, held
from fusedlayers.backends.tilelang.launch import Int, Kernel
from fusedlayers.backends.tilelang.tiles import Shape, Tile, cdiv, vector_length, wide
from fusedlayers.runtime.planner import Planner, Slot

_THREADS = 64  # few, so that a row's last tile wastes little


class _Spec(NamedTuple):
    n: int
    vector: int
    threads: int = _THREADS


def _tile(block: Block, spec: _Spec, vectors: Value, token: Value, across: Value) -> Tile:
    shape = Shape(spec.threads, 1, spec.threads, spec.vector)
    return Tile(block, shape, token + 1, vectors, token, across * spec.threads)


def _factors(block: Block, memory: Array, first: Value, count: int) -> Array:
    values, first = block.registers(count), held(first)
    for i in block.each(count):
        values[i] = memory[first + i]
    return values


def _matrix(block: Block, weights: Array, token: Value, n: int) -> Array:
    return _factors(block, weights, wide(token) * n * (n + 2) + 2 * n, n * n)


def _combination(factors: Array, first: Value, streams: Array, i: Value, n: int) -> Value:
    return sum((factors[first + j] * streams[j, i] for j in range(1, n)), factors[first] * streams[0, i])


@Kernel
def _mix_streams(
    block: Block,
    spec: _Spec,
    x: Array,
    weights: Array,
    x_res: Array | None,
    x_layer: Array,
    vectors: Int,
    tiles: Int,
) -> None:
    n = spec.n
    token, across = divided(block.program, tiles)
    tile = _tile(block, spec, vectors, token, across)
    streams = tile.load(x, stride=n * vectors, planes=n)
    pre = _factors(block, weights, wide(token) * n * (n + 2), n)
    matrix = None if x_res is None else _matrix(block, weights, token, n)
    tile.store(x_layer, lambda i: _combination(pre, 0, streams, i, n))
    if x_res is not None and matrix is not None:
        for row in block.unrolled(n):
            tile.store(
                x_res, lambda i: _combination(matrix, row * n, streams, i, n), row * vectors, n * vectors
            )


@Kernel
def _add_to_streams(
    block: Block,
    spec: _Spec,
    x_res: Array,
    layer_out: Array,
    h_post: Array,
    weights: Array | None,
    out: Array,
    vectors: Int,
    tiles: Int,
) -> None:
    n = spec.n
    token, across = divided(block.program, tiles)
    tile = _tile(block, spec, vectors, token, across)
    streams, added = tile.load(x_res, stride=n * vectors, planes=n), tile.load(layer_out)
    post = _factors(block, h_post, wide(token) * n, n)
    if weights is not None:  # into registers of the streams' dtype, as if they had been stored
        unmixed, matrix = streams, _matrix(block, weights, token, n)
        streams = block.registers(n, tile.size, dtype=x_res.dtype)
        for row, i in block.each(n, tile.size):
            streams[row, i] = _combination(matrix, row * n, unmixed, i, n)
    for row in block.unrolled(n):
        tile.store(out, lambda i: streams[row, i] + post[row] * added[i], row * vectors, n * vectors)


@Kernel
def _add_to_streams_backward(
    block: Block,
    spec: _Spec,
    grad_out: Array,
    layer_out: Array,
    h_post: Array,
    grad_layer_out: Array | None,
    grad_h_post: Array | None,
    vectors: Int,
    tiles: Int,
) -> None:
    n, token = spec.n, block.program
    post, products = _factors(block, h_post, wide(token) * n, n), block.zeros(n)
    for across in T.serial(tiles):
        tile = _tile(block, spec, vectors, token, across)
        grads = tile.load(grad_out, stride=n * vectors, planes=n)
        if grad_h_post is not None:
            added = tile.load(layer_out)
            for row in block.each(n):
                products[row] += tile.chunk_sum(0, lambda i: grads[row, i] * added[i])
        if grad_layer_out is not None:
            tile.store(grad_layer_out, lambda i: _combination(post, 0, grads, i, n))
    if grad_h_post is not None:
        block.sum(products)
        for row in block.each(n):
            if block.thread == 0:
                grad_h_post[wide(token) * n + row] = products[row]


@Kernel
def _mixing_weights_gradient(
    block: Block,
    spec: _Spec,
    x: Array,
    grad_res: Array,
    grad_layer: Array,
    grad_weights: Array,
    vectors: Int,
    tiles: Int,
) -> None:
    n, token = spec.n, block.program
    products = block.zeros(n + n * n)  # for the pre weights, then for the matrix
    for across in T.serial(tiles):
        tile = _tile(block, spec, vectors, token, across)
        streams = tile.load(x, stride=n * vectors, planes=n)
        of_res, of_layer = tile.load(grad_res, stride=n * vectors, planes=n), tile.load(grad_layer)
        for j in block.each(n):
            products[j] += tile.chunk_sum(0, lambda i: of_layer[i] * streams[j, i])
            for row in block.unrolled(n):
                products[n + row * n + j] += tile.chunk_sum(0, lambda i: of_res[row, i] * streams[j, i])
    block.sum(products)
    for k in block.each(n + n * n):
        if block.thread == 0:
            grad_weights[wide(token) * n * (n + 2) + T.Select(k < n, k, k + n)] = products[k]


def _launch(
    kernel: Kernel, plan: Planner, streams: Streams, tensors: list[Slot | None], vector: int, split: bool
) -> None:
    """A program takes a token, or with `split` one tile of it."""
    vectors = streams.width // vector
    tiles = cdiv(vectors, _THREADS)
    programs = streams.tokens * (tiles if split else 1)
    kernel.launch(plan, programs, _Spec(streams.n, vector), tensors, (vectors, tiles))


def mix_streams(
    plan: Planner, streams: Streams, x: Slot, weights: Slot, x_res: Slot | None, x_layer: Slot
) -> None:
    vector = vector_length(plan, x, [], streams.width)
    _launch(_mix_streams, plan, streams, [x, weights, x_res, x_layer], vector, split=True)


def add_to_streams(
    plan: Planner,
    streams: Streams,
    x_res: Slot,
    layer_out: Slot,
    h_post: Slot,
    weights: Slot | None,
    out: Slot,
) -> None:
    vector = vector_length(plan, x_res, [layer_out], streams.width)
    _launch(_add_to_streams, plan, streams, [x_res, layer_out, h_post, weights, out], vector, split=True)


def add_to_streams_backward(
    plan: Planner,
    streams: Streams,
    grad_out: Slot,
    layer_out: Slot,
    h_post: Slot,
    grad_layer_out: Slot | None,
    grad_h_post: Slot | None,
) -> None:
    vector = vector_length(plan, grad_out, [layer_out], streams.width)
    tensors = [grad_out, layer_out, h_post, grad_layer_out, grad_h_post]
    _launch(_add_to_streams_backward, plan, streams, tensors, vector, split=False)


def mixing_weights_gradient(
    plan: Planner, streams: Streams, x: Slot, grad_res: Slot, grad_layer: Slot
) -> Slot:
    """[tokens, weights], of which the columns of `h_post` are not written."""
    grad = plan.empty((streams.tokens, streams.weights), plan.float32)
    vector = vector_length(plan, x, [grad_res, grad_layer], streams.width)
    _launch(_mixing_weights_gradient, plan, streams, [x, grad_res, grad_layer, grad], vector, split=False)
    return grad
