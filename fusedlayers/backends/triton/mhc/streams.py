"""mHC's passes over the streams: mixing them, adding the layer's output, and their weights' gradients."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.mhc import Streams
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import dot, dot_precision, load_tile, store_tile
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _StreamSpec(Spec):
    n: int
    width: int
    weights: int
    block_rows: int  # streams of one token, or streams of several tokens
    block_columns: int
    precision: str = "ieee"


@triton.jit
def _token_and_column(spec: tl.constexpr) -> tl.tuple:
    across: tl.constexpr = (spec.width + spec.block_columns - 1) // spec.block_columns
    return (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * spec.block_columns


@triton.jit
def _load_row(base: tl.tensor, row: tl.tensor, column: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    start = base + row * spec.width
    return load_tile(start, 0, column, 1, spec.width, spec.width, 1, spec.block_columns).to(tl.float32)


@triton.jit
def _load_streams(base: tl.tensor, token: tl.tensor, column: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    start = base + token * (spec.n * spec.width)
    tile = load_tile(start, 0, column, spec.n, spec.width, spec.width, spec.block_rows, spec.block_columns)
    return tile.to(tl.float32)


@triton.jit
def _load_factors(first: tl.tensor, stride: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """One factor for each stream, as a column."""
    stream = tl.arange(0, spec.block_rows)
    return tl.load(first + stream * stride, stream < spec.n, other=0.0).to(tl.float32)[:, None]


@triton.jit
def _mix(
    x: tl.tensor, weights: tl.tensor, token: tl.tensor, column: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """The mixed streams and the merged one. The compiler drops whichever goes unused."""
    mine = weights + token * spec.weights
    mixed = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    merged = tl.zeros((1, spec.block_columns), tl.float32)
    streams: tl.tuple = ()  # loaded ahead, or the compiler would wait for memory twice
    factors: tl.tuple = ()
    for j in tl.static_range(spec.n):
        streams += (_load_row(x, token * spec.n + j, column, spec),)
    for j in tl.static_range(spec.n):
        factors += (_load_factors(mine + 2 * spec.n + j, spec.n, spec),)
    for j in tl.static_range(spec.n):
        mixed += factors[j] * streams[j]
        merged += tl.load(mine + j) * streams[j]
    return mixed, merged


@Kernel
def _mix_kernel(
    x: tl.tensor, weights: tl.tensor, x_res: tl.tensor, x_layer: tl.tensor, spec: tl.constexpr
) -> None:
    token, column = _token_and_column(spec)
    mixed, merged = _mix(x, weights, token, column, spec)
    if x_res is not None:
        store_tile(x_res + token * (spec.n * spec.width), 0, column, spec.n, spec.width, spec.width, mixed)
    store_tile(x_layer + token * spec.width, 0, column, 1, spec.width, spec.width, merged)


@Kernel
def _add_kernel(
    x_res: tl.tensor,
    layer_out: tl.tensor,
    h_post: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    spec: tl.constexpr,
) -> None:
    token, column = _token_and_column(spec)
    added, post = _load_row(layer_out, token, column, spec), _load_factors(h_post + token * spec.n, 1, spec)
    if weights is None:
        total = _load_streams(x_res, token, column, spec)
    else:  # rounded as if they had been stored
        total = _mix(x_res, weights, token, column, spec)[0].to(out.dtype.element_ty).to(tl.float32)
    total += post * added
    store_tile(out + token * (spec.n * spec.width), 0, column, spec.n, spec.width, spec.width, total)


@Kernel
def _add_backward_kernel(
    grad_out: tl.tensor,
    layer_out: tl.tensor,
    h_post: tl.tensor,
    grad_layer_out: tl.tensor,
    grad_h_post: tl.tensor,
    spec: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    factors = _load_factors(h_post + token * spec.n, 1, spec)
    products = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for column in range(0, spec.width, spec.block_columns):
        grad = _load_streams(grad_out, token, column, spec)
        if grad_h_post is not None:
            products += grad * _load_row(layer_out, token, column, spec)
        if grad_layer_out is not None:
            merged = tl.sum(factors * grad, 0)[None, :]
            store_tile(grad_layer_out + token * spec.width, 0, column, 1, spec.width, spec.width, merged)
    if grad_h_post is not None:
        stream, total = tl.arange(0, spec.block_rows), tl.sum(products, 1)
        tl.store(
            grad_h_post + token * spec.n + stream, total.to(grad_h_post.dtype.element_ty), stream < spec.n
        )


@Kernel
def _weights_gradient_kernel(
    x: tl.tensor,
    grad_res: tl.tensor,
    grad_layer: tl.tensor,
    grad_weights: tl.tensor,
    tokens: tl.int32,
    spec: tl.constexpr,
) -> None:
    # Tensor cores multiply all streams of a few tokens by each other; pairs within a token are kept.
    height: tl.constexpr = spec.block_rows
    group: tl.constexpr = height // spec.n
    first = tl.program_id(0).to(tl.int64) * group
    count = tl.minimum(tokens - first, group).to(tl.int32)
    start, width = first * (spec.n * spec.width), spec.width
    by_stream = tl.zeros((height, height), tl.float32)
    by_token = tl.zeros((height // 2, height), tl.float32)
    for column in range(0, spec.width, spec.block_columns):
        values = load_tile(
            x + start, 0, column, count * spec.n, spec.width, width, height, spec.block_columns
        )
        grad = load_tile(
            grad_res + start, 0, column, count * spec.n, spec.width, width, height, spec.block_columns
        )
        by_stream = dot(grad, values.T, by_stream, spec)
        merged = load_tile(
            grad_layer + first * spec.width,
            0,
            column,
            count,
            spec.width,
            width,
            height // 2,
            spec.block_columns,
        )
        by_token = dot(merged, values.T, by_token, spec)

    token, j = tl.arange(0, height)[None, :] // spec.n, tl.arange(0, height)[None, :] % spec.n
    target = grad_weights + (first + token) * spec.weights + j
    row = tl.arange(0, height)[:, None]
    tl.store(target + (2 + row % spec.n) * spec.n, by_stream, (row // spec.n == token) & (token < count))
    own = tl.where(tl.arange(0, height // 2)[:, None] == token, by_token, 0.0)
    tl.store(target, tl.sum(own, 0)[None, :], token < count)


def _token_spec(streams: Streams) -> tuple[_StreamSpec, int]:
    """For programs that take one token, and how many tiles span its width."""
    _, n, width = streams
    columns = min(512, next_power_of_2(width))  # each thread holds eight columns of every stream
    spec = _StreamSpec(n, width, streams.weights, next_power_of_2(n), columns, warps=max(1, columns // 256))
    return spec, cdiv(width, columns)


def mix_streams(
    plan: Planner, streams: Streams, x: Slot, weights: Slot, x_res: Slot | None, x_layer: Slot
) -> None:
    spec, across = _token_spec(streams)
    _mix_kernel.launch(plan, streams.tokens * across, (x, weights, x_res, x_layer), (), spec)


def add_to_streams(
    plan: Planner,
    streams: Streams,
    x_res: Slot,
    layer_out: Slot,
    h_post: Slot,
    weights: Slot | None,
    out: Slot,
) -> None:
    """With `weights`, `x_res` is still to be mixed by them."""
    spec, across = _token_spec(streams)
    _add_kernel.launch(plan, streams.tokens * across, (x_res, layer_out, h_post, weights, out), (), spec)


def add_to_streams_backward(
    plan: Planner,
    streams: Streams,
    grad_out: Slot,
    layer_out: Slot,
    h_post: Slot,
    grad_layer_out: Slot | None,
    grad_h_post: Slot | None,
) -> None:
    tensors = (grad_out, layer_out, h_post, grad_layer_out, grad_h_post)
    _add_backward_kernel.launch(plan, streams.tokens, tensors, (), _token_spec(streams)[0])


def mixing_weights_gradient(
    plan: Planner, streams: Streams, x: Slot, grad_res: Slot, grad_layer: Slot
) -> Slot:
    """The gradient of the `weights` that `mix_streams` read. The columns of `h_post` are left unwritten."""
    tokens, n, width = streams
    columns = 64 if x.dtype == plan.float32 else 256
    precision = dot_precision(plan, x.dtype)
    spec = _StreamSpec(n, width, streams.weights, 32, columns, precision=precision, warps=4, stages=2)
    grad_weights = plan.empty((tokens, streams.weights), plan.float32)
    tensors = (x, grad_res, grad_layer, grad_weights)
    _weights_gradient_kernel.launch(plan, cdiv(tokens, spec.block_rows // n), tensors, (tokens,), spec)
    return grad_weights
