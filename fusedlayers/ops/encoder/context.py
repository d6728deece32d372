"""What the parts of one segment share while it is planned."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from fusedlayers.backends.protocols.attention import AttentionKernels, KeyBias, Sequences
from fusedlayers.backends.protocols.common import Dropout
from fusedlayers.backends.protocols.fp8 import Fp8Kernels
from fusedlayers.backends.protocols.low_rank import LowRankKernels
from fusedlayers.backends.protocols.matmul import MatmulKernels
from fusedlayers.backends.protocols.norm import BlockNormKernels, NormWeights, Sums
from fusedlayers.backends.protocols.tokens import TokenKernels
from fusedlayers.encoder.description import Norm, Precision
from fusedlayers.runtime.planner import Planner, Slot


class EncoderKernels(
    AttentionKernels, BlockNormKernels, Fp8Kernels, LowRankKernels, MatmulKernels, TokenKernels, Protocol
):
    pass


class Context:
    def __init__(
        self,
        kernels: EncoderKernels,
        plan: Planner,
        inputs: Mapping[str, Slot],
        sequences: Sequences,
        precision: Precision,
        causal: bool,
        is_flat: bool,
    ) -> None:
        self.kernels, self.plan, self.inputs = kernels, plan, inputs
        self.sequences, self.rows, self.precision, self.causal = sequences, sequences.rows, precision, causal
        self.is_flat = is_flat
        self.key_biases: dict[bool, KeyBias] = {}  # by whether no other mask applies
        # For backward:
        self.wanted: Collection[str] = ()
        self.grads: dict[str, Slot | None] = {}
        self._waiting: tuple[Sums, Sequence[str | None]] | None = None

    def slot(self, name: str | None) -> Slot | None:
        return None if name is None else self.inputs[name]

    def norm(self, norm: Norm) -> NormWeights:
        return NormWeights(self.slot(norm.weight), self.slot(norm.bias), norm.eps, norm.rms, norm.unit_offset)

    def dropout(self, rate: float, site: int) -> Dropout:
        return Dropout(rate, self.inputs["seed"] if rate else None, site)

    def wants_any(self, names: Sequence[str | None]) -> bool:
        return any(name in self.wanted for name in names)

    def finish_sums(self, partials: Slot | None, names: Sequence[str | None], widths: Sequence[int]) -> None:
        """Give each wanted vector its gradient, from partial sums that lie side by side.

        A launch takes longer than the sums, so each matrix waits for the next.
        """
        if partials is None:
            return
        sums = Sums(partials, [self.slot(name) if name in self.wanted else None for name in names], widths)
        if self._waiting is None:
            self._waiting = sums, names
            return
        (earlier, earlier_names), self._waiting = self._waiting, None
        self._note([*earlier_names, *names], self.kernels.finish_two_sums(self.plan, earlier, sums))

    def all_gradients(self) -> dict[str, Slot | None]:
        if self._waiting is not None:
            (sums, names), self._waiting = self._waiting, None
            self._note(names, self.kernels.finish_sums(self.plan, *sums))
        return self.grads

    def _note(self, names: Sequence[str | None], grads: Sequence[Slot | None]) -> None:
        self.grads.update({name: grad for name, grad in zip(names, grads, strict=True) if name and grad})
