"""Manifold-constrained hyper-connections."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from fusedlayers.adapter.framework import Framework
from fusedlayers.functional.checks import (
    ArgumentError,
    Checks,
    as_number,
    check_choice,
    check_count,
    check_number,
    same_shape,
)
from fusedlayers.ops.mhc import (
    ALPHAS,
    NORM_EPS,
    MhcPost,
    MhcPostInputs,
    MhcPostOptions,
    MhcPre,
    MhcPreInputs,
    MhcPreOptions,
)
from fusedlayers.runtime.host import Tensor

INITIAL_PHI_DEVIATION = 0.02
_INITIAL_ALPHA = 0.01  # as in the paper


def parameter_shapes(layer: object, width: int, n: int) -> dict[str, list[int]]:
    """Of a `HyperConnection`. The alphas have an axis because FSDP cannot shard a tensor with none."""
    if not callable(layer):
        raise TypeError(f"layer must be callable, not {type(layer).__name__}")
    width, n = check_count("width", width), check_count("n", n)
    return {"phi": [n * width, n * (n + 2)], "b": [n * (n + 2)], **{name: [1] for name in ALPHAS}}


def initial_values(n: int) -> dict[str, list[float]]:
    """Near a plain residual: the sublayer reads the streams' mean, and the streams barely mix."""
    keep = [4.0 * (row == column) for row in range(n) for column in range(n)]
    bias = [-math.log(max(1, n - 1))] * n + [0.0] * n + keep
    return {"b": bias, **{name: [_INITIAL_ALPHA] for name in ALPHAS}}


def checked_settings(repeat: int, eps: float, convention: str) -> tuple[int, float, str]:
    repeat, eps = check_count("sinkhorn_repeat", repeat), check_number("sinkhorn_eps", eps, 0)
    check_choice("convention", convention, tuple(NORM_EPS))
    return repeat, float(eps), str(convention)


def _stream_count(phi: Tensor) -> int:
    if phi.ndim == 2:
        n = 1
        while n * (n + 2) < phi.shape[1]:
            n += 1
        if n * (n + 2) == phi.shape[1] and phi.shape[0] % n == 0:
            return n
    raise ArgumentError(f"phi must have shape [n * C, 2n + n * n] for n streams, but has {list(phi.shape)}")


def mhc_pre(
    framework: Framework,
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alphas: Sequence[Tensor | float],
    repeat: int,
    eps: float,
    convention: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return _pre(framework, x, phi, b, alphas, (repeat, eps, convention), True)[:3]


def _pre(
    framework: Framework,
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alphas: Sequence[Tensor | float],
    given_settings: tuple[int, float, str],
    mixes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Unless it `mixes`, kernels return `x` as it is, and last the weights that it is to be mixed by."""
    checks = Checks(framework, "x", x)
    checks.main()
    settings = checked_settings(*given_settings)
    checks.floats("phi", phi)
    n, depth = _stream_count(phi), phi.shape[0]
    if x.shape[-1] != depth and not same_shape(x.shape[-2:], (n, depth // n)):
        raise ArgumentError(
            f"x must have shape [..., {n}, {depth // n}] or [..., {depth}] to match phi, "
            f"but has {list(x.shape)}"
        )
    checks.floats("b", b)
    checks.shape("b", b, phi.shape[1:])
    learned, fixed = [], []
    for name, alpha in zip(ALPHAS, alphas, strict=True):
        is_number = not framework.is_tensor(alpha)
        if not is_number:
            checks.floats(name, alpha)
            checks.one_value(name, alpha)
        learned.append(None if is_number else alpha)
        fixed.append(float(as_number(name, alpha)) if is_number else 0.0)

    options = MhcPreOptions._make([framework.dtype_name(x), n, *settings, *fixed, mixes])
    results = framework.run_op(MhcPre, options, MhcPreInputs(x, phi, b, *learned))
    if results is None:
        alphas = [number if tensor is None else tensor for tensor, number in zip(learned, fixed, strict=True)]
        with framework.without_autocast(x):
            return *_portable_pre(framework, options, x, phi, b, alphas), None
    first, x_layer, h_post = results
    return (first, x_layer, h_post, None) if mixes else (x, x_layer, h_post, first)


def _norm(framework: Framework, flat: Tensor, convention: str) -> Tensor:
    mean_square = (flat * flat).mean(-1, keepdim=True)
    if convention == "deepseek":
        return (mean_square + NORM_EPS[convention]).sqrt()
    is_zero = mean_square == 0  # where the root's slope is infinite
    return (
        framework.fill(framework.fill(mean_square, is_zero, 1.0).sqrt(), is_zero, 0.0) + NORM_EPS[convention]
    )


def _sinkhorn(logits: Tensor, options: MhcPreOptions) -> Tensor:
    def balanced(matrix: Tensor, axis: int, eps: float = options.eps) -> Tensor:
        return matrix / (matrix.sum(axis, keepdim=True) + eps)

    matrix = (logits - logits.amax(-1, keepdim=True)).exp()
    matrix = (
        balanced(matrix, -1) if options.convention == "tileops" else balanced(matrix, -1, 0.0) + options.eps
    )
    matrix = balanced(matrix, -2)
    for _ in range(options.repeat - 1):
        matrix = balanced(balanced(matrix, -1), -2)
    return matrix


def _portable_pre(
    framework: Framework,
    options: MhcPreOptions,
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alphas: Sequence[Tensor | float],
) -> tuple[Tensor, Tensor, Tensor]:
    n, depth = options.n, phi.shape[0]
    is_flat = x.shape[-1] == depth
    flat = framework.widened(x if is_flat else x.flatten(-2))
    projected = (flat @ framework.widened(phi)) / _norm(framework, flat, options.convention)
    pre, post, res = (
        projected[..., start:end] * (alpha if isinstance(alpha, Real) else framework.widened(alpha))
        + framework.widened(b[start:end])
        for alpha, start, end in zip(alphas, (0, n, 2 * n), (n, 2 * n, n * (n + 2)), strict=True)
    )
    streams = framework.unflatten(flat, n, depth // n)
    x_res = _sinkhorn(framework.unflatten(res, n, n), options) @ streams
    x_layer = (pre.sigmoid().unsqueeze(-1) * streams).sum(-2)
    x_res = x_res.flatten(-2) if is_flat else x_res
    return framework.cast(x_res, x.dtype), framework.cast(x_layer, x.dtype), 2 * post.sigmoid()


def mhc_post(
    framework: Framework, layer_out: Tensor, h_post: Tensor, x_res: Tensor, weights: Tensor | None = None
) -> Tensor:
    """`weights` are the last result of `enter`."""
    checks = Checks(framework, "x_res", x_res)
    checks.main()
    checks.floats("layer_out", layer_out, allow_float32=False)
    checks.floats("h_post", h_post)
    if h_post.ndim == 0:
        raise ArgumentError("h_post must have shape [..., n], but has no axes")
    *leading, n = h_post.shape
    is_flat = x_res.ndim == h_post.ndim
    width = x_res.shape[-1] // max(1, n) if is_flat else x_res.shape[-1]
    if not same_shape(x_res.shape, (*leading, n * width) if is_flat else (*leading, n, width)):
        raise ArgumentError(
            f"h_post has shape {list(h_post.shape)}, so x_res must have those axes and then C, or n * C in "
            f"place of the last, but has {list(x_res.shape)}"
        )
    checks.shape("layer_out", layer_out, (*leading, width))
    if weights is not None:
        checks.floats("weights", weights)
        checks.shape("weights", weights, (math.prod(leading), n * (n + 2)))

    options = MhcPostOptions(framework.dtype_name(x_res))
    out = framework.run_op(MhcPost, options, MhcPostInputs(x_res, layer_out, h_post, weights))
    if out is not None:
        return out
    with framework.without_autocast(x_res):
        if weights is not None:
            streams = framework.widened(x_res).reshape([-1, n, width])
            mixed = framework.unflatten(weights[:, 2 * n :], n, n) @ streams
            x_res = framework.cast(mixed, x_res.dtype).reshape(x_res.shape)
        added = framework.widened(h_post).unsqueeze(-1) * framework.widened(layer_out).unsqueeze(-2)
        return framework.cast(
            framework.widened(x_res) + (added.flatten(-2) if is_flat else added), x_res.dtype
        )


def enter(framework: Framework, module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`mhc_pre` with a `HyperConnection`'s parameters.

    With gradients off, the mixing is left to `leave`, which saves writing the streams once.
    """
    alphas = (module.alpha_pre, module.alpha_post, module.alpha_res)
    return _pre(framework, x, module.phi, module.b, alphas, module.settings, framework.records_gradients())


def leave(framework: Framework, out: Any, h_post: Tensor, x_res: Tensor, weights: Tensor | None) -> Any:
    """`mhc_post` on what a sublayer returned. Of a tuple, the first item is its output."""
    if isinstance(out, tuple):
        return mhc_post(framework, out[0], h_post, x_res, weights), *out[1:]
    return mhc_post(framework, out, h_post, x_res, weights)


def expand_streams(framework: Framework, x: Tensor, n: int) -> Tensor:
    Checks(framework, "x", x).main()
    return framework.concat([x.unsqueeze(-2)] * check_count("n", n), -2)


def reduce_streams(framework: Framework, x: Tensor) -> Tensor:
    Checks(framework, "x", x).main(least_axes=2)
    return x.sum(-2)
