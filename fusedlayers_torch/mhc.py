"""Manifold-constrained hyper-connections (arXiv 2512.24880) for torch."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers.functional import mhc
from fusedlayers.functional.checks import check_count
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.scripting import Unscriptable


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
    return mhc.mhc_pre(TORCH, x, phi, b, alphas, sinkhorn_repeat, sinkhorn_eps, convention)


def mhc_post(layer_out: Tensor, h_post: Tensor, x_res: Tensor) -> Tensor:
    """Add the sublayer's output to each stream of `x_res`, weighted by `h_post`."""
    return mhc.mhc_post(TORCH, layer_out, h_post, x_res)


def expand_streams(x: Tensor, n: int) -> Tensor:
    """`n` copies of [..., C], as [..., n, C]."""
    return mhc.expand_streams(TORCH, x, n)


def reduce_streams(x: Tensor) -> Tensor:
    """The sum of the streams [..., n, C]."""
    return mhc.reduce_streams(TORCH, x)


class HyperConnection(Unscriptable):
    """Takes the place of `x + layer(x)`, on `n` streams of `width`. Further arguments go to `layer`."""

    def __init__(
        self,
        layer: nn.Module,
        width: int,
        n: int = 4,
        *,
        sinkhorn_repeat: int = 20,
        sinkhorn_eps: float = 1e-6,
        convention: str = "deepseek",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.layer, self.n = layer, check_count("n", n)
        self.settings = mhc.checked_settings(sinkhorn_repeat, sinkhorn_eps, convention)
        for name, shape in mhc.parameter_shapes(layer, width, n).items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.get_parameter("phi").normal_(std=mhc.INITIAL_PHI_DEVIATION)
        for name, values in mhc.initial_values(self.n).items():
            self.get_parameter(name).copy_(torch.tensor(values))

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        x_res, x_layer, h_post, weights = mhc.enter(TORCH, self, x)
        return mhc.leave(TORCH, self.layer(x_layer, *args, **kwargs), h_post, x_res, weights)
