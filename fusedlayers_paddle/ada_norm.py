"""AdaLN-Zero for Paddle."""

import paddle.nn.functional as F
from paddle import Tensor, nn

from fusedlayers.functional import ada_norm
from fusedlayers_paddle.framework import call_core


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
    return call_core(ada_norm.ada_layer_norm_zero, x, scale, shift, gate, eps, unit_offset)


class AdaLayerNormZero(nn.Layer):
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
    ) -> None:
        super().__init__()
        self.width, self.conditioning_width, self.eps = ada_norm.checked_settings(
            width, conditioning_width, eps
        )
        self.return_gate = bool(return_gate)
        zeros = nn.initializer.Constant(0.0)
        self.linear = nn.Linear(self.conditioning_width, 3 * self.width, weight_attr=zeros, bias_attr=zeros)

    def forward(self, x: Tensor, conditioning: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return call_core(ada_norm.modulate, self, x, conditioning, F.silu)
