"""AdaLN-Zero for torch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedlayers.functional import ada_norm
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.scripting import Unscriptable


def ada_layer_norm_zero(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    gate: Tensor | None = None,
    *,
    eps: float = 1e-5,
    unit_offset: bool = False,
) -> Tensor:
    """`gate * (scale * layer_norm(x) + shift)`; with `unit_offset`, `1 + scale` replaces `scale`."""
    return ada_norm.ada_layer_norm_zero(TORCH, x, scale, shift, gate, eps, unit_offset)


class AdaLayerNormZero(Unscriptable):
    """Modulates `x` by a projection of `silu(conditioning)` that starts at zero.

    With `return_gate`, returns the ungated result and the gate, for a sublayer to go between them.
    """

    def __init__(
        self,
        width: int,
        conditioning_width: int | None = None,
        *,
        eps: float = 1e-5,
        return_gate: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.width, self.conditioning_width, self.eps = ada_norm.checked_settings(
            width, conditioning_width, eps
        )
        self.return_gate = bool(return_gate)
        self.linear = nn.Linear(self.conditioning_width, 3 * self.width, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x: Tensor, conditioning: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return ada_norm.modulate(TORCH, self, x, conditioning, F.silu)
