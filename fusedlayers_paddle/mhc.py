"""Manifold-constrained hyper-connections (arXiv 2512.24880) for Paddle."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from fusedlayers.functional import mhc
from fusedlayers.functional.checks import check_count
from fusedlayers_paddle.framework import call_core


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor | float,
    alpha_post: Tensor | float,
    alpha_res: Tensor | float,
    *,
    sinkhorn_repeat: int = 20,
    sinkhorn_eps: float = 1e-6,
    convention: str = "deepseek",
) -> tuple[Tensor, Tensor, Tensor]:
    """The mixed streams `x_res`, the sublayer's input `x_layer`, and `h_post` for `mhc_post`."""
    alphas = (alpha_pre, alpha_post, alpha_res)
    return call_core(mhc.mhc_pre, x, phi, b, alphas, sinkhorn_repeat, sinkhorn_eps, convention)


def mhc_post(layer_out: Tensor, h_post: Tensor, x_res: Tensor) -> Tensor:
    """Add the sublayer's output to each stream of `x_res`, weighted by `h_post`."""
    return call_core(mhc.mhc_post, layer_out, h_post, x_res)


def expand_streams(x: Tensor, n: int) -> Tensor:
    """`n` copies of [..., C], as [..., n, C]."""
    return call_core(mhc.expand_streams, x, n)


def reduce_streams(x: Tensor) -> Tensor:
    """The sum of the streams [..., n, C]."""
    return call_core(mhc.reduce_streams, x)


class HyperConnection(nn.Layer):
    """Takes the place of `x + layer(x)`, on `n` streams of `width`. Further arguments go to `layer`."""

    def __init__(
        self,
        layer: nn.Layer,
        width: int,
        n: int = 4,
        *,
        sinkhorn_repeat: int = 20,
        sinkhorn_eps: float = 1e-6,
        convention: str = "deepseek",
    ) -> None:
        super().__init__(dtype=paddle.get_default_dtype())
        self.layer, self.n = layer, check_count("n", n)
        self.settings = mhc.checked_settings(sinkhorn_repeat, sinkhorn_eps, convention)
        shapes, values = mhc.parameter_shapes(layer, width, n), mhc.initial_values(self.n)
        random = nn.initializer.Normal(std=mhc.INITIAL_PHI_DEVIATION)
        for name, shape in shapes.items():
            initializer = nn.initializer.Assign(np.array(values[name])) if name in values else random
            self.add_parameter(name, self.create_parameter(shape, default_initializer=initializer))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        x_res, x_layer, h_post, weights = call_core(mhc.enter, self, x)
        return call_core(mhc.leave, self.layer(x_layer, *args, **kwargs), h_post, x_res, weights)
