"""AdaLN: `gate * (scale * layer_norm(x) + shift)`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fusedlayers.runtime.planner import Planner, Slot


class Modulation(NamedTuple):
    """One of AdaLN's scale, shift and gate, seen as [samples, tokens, width] with contiguous rows."""

    values: Slot
    per_token: bool  # otherwise a sample's tokens share one row
    sample_stride: int
    token_stride: int


class AdaNorm(NamedTuple):
    samples: int
    tokens: int  # in each sample
    scale: Modulation
    shift: Modulation
    gate: Modulation | None
    eps: float
    scale_offset: float


class AdaNormKernels(Protocol):
    def ada_norm_forward(self, plan: Planner, norm: AdaNorm, x: Slot, out: Slot, stats: Slot | None) -> None:
        """`stats` [rows, 2] receives each row's mean and inverse deviation."""

    def ada_norm_backward(
        self, plan: Planner, norm: AdaNorm, x: Slot, stats: Slot, grad_out: Slot, wanted: Sequence[bool]
    ) -> list[Slot | None]:
        """The `wanted` gradients of `x`, scale, shift and gate.

        For a modulation that tokens share, the result is partial sums [parts, samples, width].
        """
