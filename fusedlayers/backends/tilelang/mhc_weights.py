"""From each token's projection to mHC's mixing weights, and back.

Thread i of a token holds `size + 2` of its values: row i of the matrix, then entry i of pre and of post.
"""

from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.protocols.mhc import Mixing, Streams
from fusedlayers.backends.tilelang.block import Array, Block, Value, held, when, where
from fusedlayers.backends.tilelang.launch import ExactKernel, Float, Int
from fusedlayers.backends.tilelang.sinkhorn import Iteration, sinkhorn, sinkhorn_backward
from fusedlayers.backends.tilelang.tiles import cdiv, wide
from fusedlayers.runtime.planner import Planner, Slot


class _Spec(NamedTuple):
    size: int  # n, padded to a power of 2
    threads: int = 128


class _Layout:
    """Where a thread's values lie in a token's row of weights. Threads past the last token repeat it."""

    def __init__(self, block: Block, size: int, n: Value, tokens: Value) -> None:
        self.block, self.size, self.count, self.weights = block, size, size + 2, held(n * (n + 2))
        self.pre, self.post = size, size + 1
        self.columns = block.registers(self.count, dtype="int32")  # -1 for padding
        self.tokens = block.registers(2, dtype="int32")  # the token to read, and whether it is this thread's
        for k in block.each(self.count):
            i = block.thread % size
            column = T.Select(k < size, (2 + i) * n + k, (k - size) * n + i)
            self.columns[k] = where(T.And(i < n, T.Or(k >= size, k < n)), column, -1)
        for _ in block.each():
            token = block.program * (block.threads // size) + block.thread // size
            self.tokens[0], self.tokens[1] = T.min(token, tokens - 1), token < tokens

    def each(self) -> Value:
        return self.block.each(self.count)

    @property
    def token(self) -> Value:
        return wide(self.tokens[0])

    def owns(self, k: Value) -> Value:
        return T.And(self.tokens[1] != 0, self.columns[k] >= 0)

    def read(self, memory: Array, start: Value, k: Value) -> Value:
        return where(self.columns[k] >= 0, memory[start + T.max(self.columns[k], 0)])

    def write(self, memory: Array, start: Value, k: Value, value: Value) -> None:
        with when(self.owns(k)):
            memory[start + self.columns[k]] = value

    def alphas(self, learned: list[Array | None], fixed: list[Value]) -> Array:
        pre, post, res = (
            tensor[0] if tensor else number for tensor, number in zip(learned, fixed, strict=True)
        )
        values = self.block.registers(self.count)
        for k in self.each():
            values[k] = T.Select(k < self.size, res, T.Select(k == self.pre, pre, post))
        return values


def _sigmoid(logit: Value) -> Value:
    return 1.0 / (1.0 + T.exp(-logit))


@ExactKernel
def _mixing_weights(
    block: Block,
    spec: _Spec,
    bias: Array,
    alpha_pre: Array | None,
    alpha_post: Array | None,
    alpha_res: Array | None,
    partials: Array,
    weights: Array,
    h_post: Array,
    projected: Array,
    fixed_pre: Float,
    fixed_post: Float,
    fixed_res: Float,
    n: Int,
    repeat: Int,
    eps: Float,
    tileops: Int,
    norm_eps: Float,
    depth: Float,
    tokens: Int,
    parts: Int,
) -> None:
    own = _Layout(block, spec.size, n, tokens)
    alphas = own.alphas([alpha_pre, alpha_post, alpha_res], [fixed_pre, fixed_post, fixed_res])
    logits, root = block.zeros(own.count), block.zeros(1)
    for part in T.serial(parts):
        for _ in block.each():
            start = held((wide(part) * tokens + own.token) * (own.weights + 1))
            root[0] += partials[start + own.weights]
            for k in block.unrolled(own.count):
                logits[k] += own.read(partials, start, k)
    for _ in block.each():
        start = held(own.token * (own.weights + 1))
        root[0] = T.sqrt(root[0] / depth + where(tileops == 0, norm_eps))
        if own.owns(own.pre) and block.thread % spec.size == 0:
            projected[start + own.weights] = root[0]
        for k in block.unrolled(own.count):
            logits[k] /= root[0] + where(tileops != 0, norm_eps)
            own.write(projected, start, k, logits[k])
            logits[k] = alphas[k] * logits[k] + own.read(bias, 0, k)
        own.write(weights, own.token * own.weights, own.pre, _sigmoid(logits[own.pre]))
        # The columns of post start at n.
        own.write(h_post, (own.token - 1) * n, own.post, 2.0 * _sigmoid(logits[own.post]))
    matrix = sinkhorn(Iteration(block, spec.size, n, repeat, eps, tileops), logits)
    for k in block.each(spec.size):
        own.write(weights, own.token * own.weights, k, matrix[k])


@ExactKernel
def _mixing_weights_backward(
    block: Block,
    spec: _Spec,
    bias: Array,
    alpha_pre: Array | None,
    alpha_post: Array | None,
    alpha_res: Array | None,
    projected: Array,
    grad_weights: Array,
    grad_h_post: Array,
    history: Array,
    grad_projected: Array,
    bias_sums: Array,
    pre_sums: Array,
    post_sums: Array,
    res_sums: Array,
    fixed_pre: Float,
    fixed_post: Float,
    fixed_res: Float,
    n: Int,
    repeat: Int,
    eps: Float,
    tileops: Int,
    norm_eps: Float,
    depth: Float,
    tokens: Int,
) -> None:
    own = _Layout(block, spec.size, n, tokens)
    alphas = own.alphas([alpha_pre, alpha_post, alpha_res], [fixed_pre, fixed_post, fixed_res])
    values, logits, grad = block.registers(own.count), block.registers(own.count), block.registers(own.count)
    for k in own.each():
        values[k] = own.read(projected, held(own.token * (own.weights + 1)), k)
        logits[k] = alphas[k] * values[k] + own.read(bias, 0, k)
        grad[k] = own.read(grad_weights, held(own.token * own.weights), k)
    for _ in block.each():
        pre, post = _sigmoid(logits[own.pre]), _sigmoid(logits[own.post])
        grad[own.pre] *= pre * (1.0 - pre)
        upstream = grad_h_post[own.token * n + T.min(block.thread % spec.size, n - 1)]
        grad[own.post] = upstream * (2.0 * post * (1.0 - post))
    sinkhorn_backward(Iteration(block, spec.size, n, repeat, eps, tileops), logits, grad, history)

    of_alphas, of_norm = block.zeros(3), block.zeros(1)
    for k in own.each():
        grad[k] = where(own.owns(k), grad[k])
        of_alphas[T.Select(k < spec.size, 2, k - spec.size)] += grad[k] * values[k]
        of_norm[0] -= grad[k] * values[k] * alphas[k]
    block.sum(of_norm, group=spec.size)
    for _ in block.each():
        start = held(own.token * (own.weights + 1))
        root = projected[start + own.weights]
        norm = root + where(tileops != 0, norm_eps)
        for k in block.unrolled(own.count):
            own.write(grad_projected, start, k, grad[k] * alphas[k] / norm)
        if own.owns(own.pre) and block.thread % spec.size == 0:
            grad_projected[start + own.weights] = where(root > 0, of_norm[0] / norm / (root * depth))

    block.sum(grad, stride=spec.size)
    block.sum(of_alphas)
    for k in own.each():
        if block.thread < spec.size:
            own.write(bias_sums, wide(block.program) * own.weights, k, grad[k])
    for _ in block.each():
        if block.thread == 0:
            for index, sums in enumerate((pre_sums, post_sums, res_sums)):
                sums[block.program] = of_alphas[index]


def _describe(streams: Streams, mixing: Mixing) -> tuple[int, _Spec, list[float]]:
    """The number of programs, the spec, and the scalars that both kernels start with."""
    tokens, n, width = streams
    spec = _Spec(1 << (n - 1).bit_length())
    settings = (mixing.repeat, mixing.eps, mixing.tileops, mixing.norm_eps)
    return (
        cdiv(tokens * spec.size, spec.threads),
        spec,
        [*mixing.fixed_alphas, n, *settings, n * width, tokens],
    )


def mixing_weights(
    plan: Planner,
    streams: Streams,
    mixing: Mixing,
    partials: Slot,
    weights: Slot,
    h_post: Slot,
    projected: Slot,
) -> None:
    programs, spec, scalars = _describe(streams, mixing)
    tensors = (mixing.bias, *mixing.alphas, partials, weights, h_post, projected)
    _mixing_weights.launch(plan, programs, spec, tensors, [*scalars, partials.shape[0]])


def mixing_weights_backward(
    plan: Planner,
    streams: Streams,
    mixing: Mixing,
    projected: Slot,
    grad_weights: Slot,
    grad_h_post: Slot,
    wanted: list[bool],
) -> tuple[Slot, list[Slot | None]]:
    """The projection's gradient, and the `wanted` partial sums for the bias and each alpha.

    The gradient's last column is the factor by which `x` gets a gradient through the norm.
    """
    programs, spec, scalars = _describe(streams, mixing)
    history = plan.empty((programs, mixing.repeat - 1, spec.size, spec.threads), plan.float32)
    grad = plan.empty(projected.shape, plan.float32)
    sums = [plan.empty((programs, count), plan.float32) for count in (streams.weights, 1, 1, 1)]
    tensors = (mixing.bias, *mixing.alphas, projected, grad_weights, grad_h_post, history, grad, *sums)
    _mixing_weights_backward.launch(plan, programs, spec, tensors, scalars)
    return grad, [slot if flag else None for slot, flag in zip(sums, wanted, strict=True)]
