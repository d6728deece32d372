"""The stand-alone ops as the benchmark calls them: their inputs, their floors, and each peer's form."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import DTYPE
from fusedlayers.ops.mhc import ALPHAS
from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers_torch import HyperConnection, functional
from fusedlayers_torch.framework import TORCH

Form = Callable[..., Tensor]  # called with the problem's tensors
QUACK = "quack"
_EPS, _SINKHORN_EPS, _SINKHORN_REPEAT = 1e-5, 1e-6, 20


class Problem(NamedTuple):
    tensors: list[Tensor]
    ours: Form
    plain: Form
    uncapturable_peers: dict[str, Form]  # they may wait for the GPU
    floor_bytes: tuple[float, float]  # that must move forward, and forward with backward
    floor_flops: float = 0.0
    for_compiler: Form | None = None  # `plain` rewritten so that it fuses better
    on_tilelang: bool = False
    on_quack: Form | None = None


def _liger(form: Callable[..., Tensor]) -> dict[str, Form]:
    """`form` gets Liger-Kernel's functional module before the tensors."""
    if importlib.util.find_spec("liger_kernel") is None:
        return {}
    return {"liger": functools.partial(form, importlib.import_module("liger_kernel.transformers.functional"))}


def _random(*shape: int, scale: float = 1.0, dtype: torch.dtype = DTYPE) -> Tensor:
    return (scale * torch.randn(shape)).to(dtype)


def ada_norm(rows: int, width: int) -> Problem:
    tensors = [_random(rows, width) for _ in range(4)]
    ones, zeros = torch.ones(width, dtype=DTYPE), torch.zeros(width, dtype=DTYPE)

    def plain(x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor) -> Tensor:
        return gate * (scale * F.layer_norm(x, (width,), eps=_EPS) + shift)

    def liger(library: Any, x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor) -> Tensor:
        return gate * (scale * library.liger_layer_norm(x, ones, zeros, _EPS) + shift)  # it has only the norm

    size = tensors[0].nbytes
    return Problem(
        tensors, functional.ada_layer_norm_zero, plain, _liger(liger), (5 * size, 14 * size), on_tilelang=True
    )


def residual_norm(rows: int, width: int) -> Problem:
    tensors = [_random(rows, width), _random(rows, width), _random(width), _random(width)]
    options = ResidualNormOptions("bfloat16", _EPS, 0.0)

    def ours(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return TORCH.run_op(ResidualNorm, options, ResidualNormInputs(x, residual, weight, bias, None))

    def plain(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x + residual, (width,), weight, bias, _EPS)

    size = tensors[0].nbytes
    return Problem(tensors, ours, plain, {}, (3 * size, 7 * size), on_tilelang=True)


def cross_entropy(rows: int, classes: int) -> Problem:
    logits = _random(rows, classes, scale=2.0)
    peers = _liger(lambda library, *tensors: library.liger_cross_entropy(*tensors))
    floors = (logits.nbytes, 2 * logits.nbytes)
    return Problem(
        [logits, torch.randint(classes, (rows,))], functional.cross_entropy, F.cross_entropy, peers, floors
    )


def linear_cross_entropy(rows: int, width: int, classes: int, labelled: float) -> Problem:
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) >= labelled, -100)
    tensors = [_random(rows, width), _random(classes, width, scale=2 / math.sqrt(width)), labels]
    peers = _liger(lambda library, *tensors: library.liger_fused_linear_cross_entropy(*tensors))
    if hasattr(F, "linear_cross_entropy"):
        peers["chunked"] = functools.partial(
            F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
        )

    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), target)

    flops = 6 * int((labels >= 0).sum()) * width * classes
    on_quack = None
    if classes % 128 == 0 and importlib.util.find_spec(QUACK):  # its fastest form takes no other vocabulary
        on_quack = importlib.import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy
    return Problem(tensors, functional.linear_cross_entropy, plain, peers, (0, 0), flops, on_quack=on_quack)


def _plain_mhc(mix: Form, x: Tensor, phi: Tensor, b: Tensor, *alphas: Tensor) -> Tensor:
    n, streams = x.shape[1], x.float()
    flat = streams.flatten(1)
    projected = (flat @ phi) * torch.rsqrt(flat.square().mean(1, keepdim=True) + 1e-6)
    groups = zip(alphas, projected.split([n, n, n * n], 1), b.split([n, n, n * n]), strict=True)
    pre, post, res = (alpha * values + bias for alpha, values, bias in groups)
    matrix = res.unflatten(1, (n, n)).softmax(2) + _SINKHORN_EPS
    for axis in [1] + [2, 1] * (_SINKHORN_REPEAT - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + _SINKHORN_EPS)
    x_layer = mix(pre.sigmoid()[:, None], streams).to(x.dtype)
    return (mix(matrix, streams).to(x.dtype) + 2 * post.sigmoid()[..., None] * x_layer).to(x.dtype)


def mhc(tokens: int, n: int, width: int) -> Problem:
    """`HyperConnection`, around a sublayer that returns its input."""
    wide = functools.partial(_random, dtype=torch.float32)
    x, phi = _random(tokens, n, width), wide(n * width, n * (n + 2), scale=(n * width) ** -0.5)
    tensors = [x, phi, wide(n * (n + 2)), *(torch.tensor(alpha) for alpha in (0.7, 0.4, 1.1))]

    module = HyperConnection(torch.nn.Identity(), width, n)

    def ours(x: Tensor, *parameters: Tensor) -> Tensor:
        module._parameters.update(zip(("phi", "b", *ALPHAS), parameters, strict=True))  # type: ignore[arg-type]
        return module(x)

    def liger(library: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return library.liger_mhc_forward(x, torch.nn.Identity(), *parameters).to(x.dtype)

    def summed_products(matrix: Tensor, streams: Tensor) -> Tensor:
        return (matrix[..., None] * streams[:, None]).sum(2)

    forward = x.nbytes * (4 + 2 / n)  # less one pass in inference, which stores no mixed streams
    plain, fusable = (functools.partial(_plain_mhc, mix) for mix in (torch.matmul, summed_products))
    return Problem(
        tensors,
        ours,
        plain,
        _liger(liger),
        (forward - x.nbytes, 2 * forward),
        for_compiler=fusable,
        on_tilelang=True,
    )
