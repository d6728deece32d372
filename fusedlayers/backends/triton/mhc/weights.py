"""Turns each token's projection into mHC's mixing weights: two sigmoids and a Sinkhorn iteration.

Tiles are [tokens, n, 1] for the vectors and [tokens, n, n] for the matrix, with n padded to a power of 2.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.mhc import Mixing, Streams
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.runtime.planner import Planner, Slot

_ROWS, _COLUMNS = tl.constexpr(2), tl.constexpr(1)  # the axis along which each is summed


@dataclass(frozen=True)
class _WeightsSpec(Spec):
    n: int
    depth: int  # n * width
    weights: int
    block_n: int
    block_tokens: int
    tileops: bool


@triton.jit
def _indices(tokens: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Tokens, a vector's entries and a matrix's entries, each with the mask of those that exist."""
    token = tl.program_id(0).to(tl.int64) * spec.block_tokens + tl.arange(0, spec.block_tokens)[:, None, None]
    i, j = tl.arange(0, spec.block_n)[None, :, None], tl.arange(0, spec.block_n)[None, None, :]
    return token, token < tokens, i, i < spec.n, (2 + i) * spec.n + j, (i < spec.n) & (j < spec.n)


@triton.jit
def _alpha(learned: tl.tensor, fixed: tl.tensor) -> tl.tensor:
    if learned is not None:
        fixed = tl.load(learned).to(tl.float32)
    return fixed


@triton.jit
def _logits(
    projected: tl.tensor, alpha: tl.tensor, bias: tl.tensor, column: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    return alpha * projected + tl.load(bias + column, valid, other=0.0).to(tl.float32)


@triton.jit
def _divisor(matrix: tl.tensor, eps: tl.tensor, axis: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    total = tl.sum(matrix, axis) + eps
    if spec.n != spec.block_n:
        total = tl.where(tl.arange(0, spec.block_n)[None, :] < spec.n, total, 1.0)
    return tl.expand_dims(total, axis)


@triton.jit
def _balance(matrix: tl.tensor, eps: tl.tensor, axis: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    return matrix / _divisor(matrix, eps, axis, spec)


@triton.jit
def _balance_backward(
    matrix: tl.tensor, grad: tl.tensor, eps: tl.tensor, axis: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    divisor = _divisor(matrix, eps, axis, spec)
    return (grad - tl.expand_dims(tl.sum(grad * (matrix / divisor), axis), axis)) / divisor


@triton.jit
def _first_row_step(logits: tl.tensor, valid: tl.tensor, eps: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Each row's shares, the matrix that the iteration goes on with, and where each row is largest."""
    peak = tl.max(tl.where(valid, logits, float("-inf")), _ROWS)[:, :, None]
    exponentials = tl.where(valid, tl.exp(logits - peak), 0.0)
    if spec.tileops:
        shares = _balance(exponentials, eps, _ROWS, spec)
        matrix = shares
    else:
        shares = _balance(exponentials, 0.0, _ROWS, spec)
        matrix = tl.where(valid, shares + eps, 0.0)
    return shares, matrix, valid & (logits == peak)


@Kernel
def _weights_forward_kernel(
    bias: tl.tensor,
    alpha_pre: tl.tensor,
    alpha_post: tl.tensor,
    alpha_res: tl.tensor,
    partials: tl.tensor,
    weights: tl.tensor,
    h_post: tl.tensor,
    projected: tl.tensor,
    fixed_pre: tl.float32,
    fixed_post: tl.float32,
    fixed_res: tl.float32,
    repeat: tl.int32,
    eps: tl.float32,
    norm_eps: tl.float32,
    tokens: tl.int32,
    parts: tl.int32,
    spec: tl.constexpr,
) -> None:
    token, exists, i, in_vector, entry, in_matrix = _indices(tokens, spec)
    stride: tl.constexpr = spec.weights + 1
    squares = tl.zeros((spec.block_tokens, 1, 1), tl.float32)
    pre = tl.zeros((spec.block_tokens, spec.block_n, 1), tl.float32)
    post = pre
    res = tl.zeros((spec.block_tokens, spec.block_n, spec.block_n), tl.float32)
    for part in range(0, parts):
        source = partials + ((tl.zeros((), tl.int64) + part) * tokens + token) * stride
        pre += tl.load(source + i, exists & in_vector, other=0.0)
        post += tl.load(source + spec.n + i, exists & in_vector, other=0.0)
        res += tl.load(source + entry, exists & in_matrix, other=0.0)
        squares += tl.load(source + spec.weights, exists, other=0.0)

    if spec.tileops:
        root = tl.sqrt_rn(squares / spec.depth)
        norm = root + norm_eps
    else:
        root = tl.sqrt_rn(squares / spec.depth + norm_eps)
        norm = root
    pre, post, res = pre / norm, post / norm, res / norm
    if projected is not None:
        target = projected + token * stride
        tl.store(target + i, pre, exists & in_vector)
        tl.store(target + spec.n + i, post, exists & in_vector)
        tl.store(target + entry, res, exists & in_matrix)
        tl.store(target + spec.weights, root, exists)

    pre = tl.sigmoid(_logits(pre, _alpha(alpha_pre, fixed_pre), bias, i, in_vector))
    post = 2 * tl.sigmoid(_logits(post, _alpha(alpha_post, fixed_post), bias, spec.n + i, in_vector))
    logits = _logits(res, _alpha(alpha_res, fixed_res), bias, entry, in_matrix)
    _shares, matrix, _largest = _first_row_step(logits, in_matrix, eps, spec)
    matrix = _balance(matrix, eps, _COLUMNS, spec)
    for _step in range(1, repeat):
        matrix = _balance(_balance(matrix, eps, _ROWS, spec), eps, _COLUMNS, spec)
    tl.store(weights + token * spec.weights + i, pre, exists & in_vector)
    tl.store(weights + token * spec.weights + entry, matrix, exists & in_matrix)
    tl.store(h_post + token * spec.n + i, post, exists & in_vector)


@triton.jit
def _sinkhorn_backward(
    logits: tl.tensor,
    grad: tl.tensor,
    valid: tl.tensor,
    history: tl.tensor,
    repeat: tl.tensor,
    eps: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Runs the iteration again, keeping each round's start in `history`, and then walks it back."""
    size: tl.constexpr = spec.block_tokens * spec.block_n * spec.block_n
    mine = history + tl.program_id(0).to(tl.int64) * (repeat - 1) * size
    mine += tl.arange(0, size).reshape(spec.block_tokens, spec.block_n, spec.block_n)
    shares, start, largest = _first_row_step(logits, valid, eps, spec)
    matrix = _balance(start, eps, _COLUMNS, spec)
    for step in range(0, repeat - 1):
        tl.store(mine + step * size, matrix)
        matrix = _balance(_balance(matrix, eps, _ROWS, spec), eps, _COLUMNS, spec)
    tl.debug_barrier()
    for step in range(2, repeat + 1):
        before = tl.load(mine + (repeat - step) * size)
        grad = _balance_backward(_balance(before, eps, _ROWS, spec), grad, eps, _COLUMNS, spec)
        grad = tl.where(valid, _balance_backward(before, grad, eps, _ROWS, spec), 0.0)
    grad = _balance_backward(start, grad, eps, _COLUMNS, spec)
    grad = shares * (grad - tl.sum(grad * shares, _ROWS)[:, :, None])
    if spec.tileops:  # with eps in the divisor, subtracting the row's maximum changes the result
        ties = tl.maximum(tl.sum(largest.to(tl.float32), _ROWS), 1.0)
        grad -= tl.where(largest, (tl.sum(grad, _ROWS) / ties)[:, :, None], 0.0)
    return grad


@triton.jit
def _finish_group(
    grad: tl.tensor,
    projected: tl.tensor,
    factor: tl.tensor,
    column: tl.tensor,
    valid: tl.tensor,
    exists: tl.tensor,
    target: tl.tensor,
    bias_sums: tl.tensor,
    alpha_sums: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """From the gradient of one group's logits, write its gradients. Returns its share of the norm's."""
    grad = tl.where(exists & valid, grad, 0.0)
    tl.store(target + column, grad * factor, exists & valid)
    along_projected = tl.sum(tl.sum(grad * projected, 2), 1)
    if bias_sums is not None:
        mine = bias_sums + tl.program_id(0).to(tl.int64) * spec.weights
        tl.store(mine + column, tl.sum(grad, 0)[None, :, :], valid)
    if alpha_sums is not None:
        tl.store(alpha_sums + tl.program_id(0), tl.sum(along_projected, 0))
    return -along_projected[:, None, None] * factor


@Kernel
def _weights_backward_kernel(
    bias: tl.tensor,
    alpha_pre: tl.tensor,
    alpha_post: tl.tensor,
    alpha_res: tl.tensor,
    projected: tl.tensor,
    grad_weights: tl.tensor,
    grad_h_post: tl.tensor,
    history: tl.tensor,
    grad_projected: tl.tensor,
    bias_sums: tl.tensor,
    pre_sums: tl.tensor,
    post_sums: tl.tensor,
    res_sums: tl.tensor,
    fixed_pre: tl.float32,
    fixed_post: tl.float32,
    fixed_res: tl.float32,
    repeat: tl.int32,
    eps: tl.float32,
    norm_eps: tl.float32,
    tokens: tl.int32,
    spec: tl.constexpr,
) -> None:
    token, exists, i, in_vector, entry, in_matrix = _indices(tokens, spec)
    source, target = projected + token * (spec.weights + 1), grad_projected + token * (spec.weights + 1)
    root = tl.load(source + spec.weights, exists, other=1.0)
    norm = root
    if spec.tileops:
        norm += norm_eps

    alpha, values = _alpha(alpha_pre, fixed_pre), tl.load(source + i, exists & in_vector, other=0.0)
    weight = tl.sigmoid(_logits(values, alpha, bias, i, in_vector))
    grad = tl.load(grad_weights + token * spec.weights + i, exists & in_vector, other=0.0)
    grad *= weight * (1 - weight)
    grad_norm = _finish_group(
        grad, values, alpha / norm, i, in_vector, exists, target, bias_sums, pre_sums, spec
    )

    alpha, values = (
        _alpha(alpha_post, fixed_post),
        tl.load(source + spec.n + i, exists & in_vector, other=0.0),
    )
    weight = tl.sigmoid(_logits(values, alpha, bias, spec.n + i, in_vector))
    grad = tl.load(grad_h_post + token * spec.n + i, exists & in_vector, other=0.0)
    grad *= 2 * weight * (1 - weight)
    grad_norm += _finish_group(
        grad, values, alpha / norm, spec.n + i, in_vector, exists, target, bias_sums, post_sums, spec
    )

    alpha, res = _alpha(alpha_res, fixed_res), tl.load(source + entry, exists & in_matrix, other=0.0)
    grad_res = tl.load(grad_weights + token * spec.weights + entry, exists & in_matrix, other=0.0)
    logits = _logits(res, alpha, bias, entry, in_matrix)
    grad_res = _sinkhorn_backward(logits, grad_res, in_matrix, history, repeat, eps, spec)
    grad_norm += _finish_group(
        grad_res, res, alpha / norm, entry, in_matrix, exists, target, bias_sums, res_sums, spec
    )
    tl.store(target + spec.weights, tl.where(root > 0, grad_norm / (root * spec.depth), 0.0), exists)


def _describe(streams: Streams, mixing: Mixing) -> tuple[_WeightsSpec, int, tuple[float, ...]]:
    """The spec, the number of programs, and the scalars that both kernels take."""
    n, block_n = streams.n, next_power_of_2(streams.n)
    # Within one warp, the iteration's sums need no barrier.
    spec = _WeightsSpec(
        n, n * streams.width, streams.weights, block_n, 128 // block_n**2, mixing.tileops, warps=1
    )
    scalars = (*mixing.fixed_alphas, mixing.repeat, mixing.eps, mixing.norm_eps, streams.tokens)
    return spec, cdiv(streams.tokens, spec.block_tokens), scalars


def mixing_weights(
    plan: Planner,
    streams: Streams,
    mixing: Mixing,
    partials: Slot,
    weights: Slot,
    h_post: Slot,
    projected: Slot | None,
) -> None:
    """From `project_streams`' partial sums, fill `h_post` and the other columns of `weights`.

    `projected` [tokens, weights + 1] receives `x @ phi` over the norm, and last the square root in that norm.
    """
    spec, programs, scalars = _describe(streams, mixing)
    tensors = (mixing.bias, *mixing.alphas, partials, weights, h_post, projected)
    _weights_forward_kernel.launch(plan, programs, tensors, (*scalars, partials.shape[0]), spec)


def mixing_weights_backward(
    plan: Planner,
    streams: Streams,
    mixing: Mixing,
    projected: Slot,
    grad_weights: Slot,
    grad_h_post: Slot,
    wanted: list[bool],
) -> tuple[Slot, list[Slot | None]]:
    """The gradient of `x @ phi`, with a last column that times `x` is the gradient through the norm.

    Also returns partial sums for those of the bias and the three alphas that are `wanted`.
    """
    spec, programs, scalars = _describe(streams, mixing)
    history = plan.empty((programs, mixing.repeat - 1, spec.block_tokens * spec.block_n**2), plan.float32)
    grad_projected = plan.empty(projected.shape, plan.float32)
    sums = [
        plan.empty((programs, width), plan.float32) if flag else None
        for width, flag in zip((spec.weights, 1, 1, 1), wanted, strict=True)
    ]
    tensors = (
        mixing.bias,
        *mixing.alphas,
        projected,
        grad_weights,
        grad_h_post,
        history,
        grad_projected,
        *sums,
    )
    _weights_backward_kernel.launch(plan, programs, tensors, scalars, spec)
    return grad_projected, sums
