"""Bias, dropout, residual and norm in one pass, and the sums that finish the gradients of vectors."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.runtime.planner import Planner, Slot


class NormWeights(NamedTuple):
    weight: Slot | None
    bias: Slot | None
    eps: float
    rms: bool
    unit_offset: bool = False  # it scales by 1 + weight


class BranchScales(NamedTuple):
    columns: Slot | None = None  # LayerScale
    rows: Slot | None = None  # fp32, from `drop_path_scales`


class Residual(NamedTuple):
    """Turns a branch into `skip + scales * dropout(branch + bias)`."""

    skip: Slot | None
    bias: Slot | None
    dropout: Dropout
    scales: BranchScales = BranchScales()
    clamps: bool = False  # the result, to just below fp16's largest value


class Sums(NamedTuple):
    """The arguments of `finish_sums`."""

    partials: Slot
    vectors: Sequence[Slot | None]
    widths: Sequence[int]


class SumKernels(Protocol):
    """Backward kernels leave fp32 partial sums, all written, which these add up in a fixed order."""

    def finish_sums(
        self, plan: Planner, partials: Slot, vectors: Sequence[Slot | None], widths: Sequence[int]
    ) -> list[Slot | None]:
        """A gradient for each of up to three vectors, whose sums lie side by side in `partials`' rows."""

    def sum_partials(self, plan: Planner, partials: Slot, like: Slot) -> Slot:
        """A gradient for `like`, from `partials` that hold any number of arrays of its size."""


class NormKernels(SumKernels, Protocol):
    def norm_forward(
        self,
        plan: Planner,
        rows: Rows,
        x: Slot,
        out: Slot,
        norm: NormWeights | None,
        residual: Residual | None = None,
        *,
        summed: Slot | None = None,
        stats: Slot | None = None,
        second_out: Slot | None = None,
    ) -> None:
        """`out = norm(summed)`, where `summed` is `x` after `residual`.

        `stats` [rows, 2] receives each row's mean and inverse deviation, and `second_out` a copy of `out`
        in another dtype.
        """

    def norm_backward(
        self,
        plan: Planner,
        rows: Rows,
        grad_out: Slot,
        norm: NormWeights | None,
        dropout: Dropout,
        want_partials: bool,
        *,
        summed: Slot | None = None,
        stats: Slot | None = None,
        second_grad: Slot | None = None,
        grad_skip: Slot | None = None,
        grad_summed: Slot | None = None,
        grad_branch: Slot | None = None,
        scales: BranchScales | None = None,
        branch: Slot | None = None,
    ) -> Slot | None:
        """Fill `grad_summed` (plus `grad_skip`, which bypassed the norm) and, through dropout, `grad_branch`.

        `second_grad` is that of forward's `second_out`, and is added to `grad_out`.
        Returns partial sums for the gradients of the norm's weight, its bias and the branch's bias.
        Without a norm, `branch` may be given with its bias; the first sums are then for `scales.columns`.
        """


class BlockNormKernels(NormKernels, Protocol):
    """What an encoder's blocks need besides."""

    def normed_linear(
        self,
        plan: Planner,
        rows: Rows,
        x: Slot,
        weight: Slot,
        transposed: bool,
        norm: NormWeights,
        residual: Residual,
        summed: Slot | None,
        stats: Slot | None,
    ) -> Slot | None:
        """`norm_forward` of `x @ weight` in one kernel. Returns `out`, or None if two kernels are better.

        `residual` has a skip, and neither scales nor clamps.
        """

    def finish_two_sums(self, plan: Planner, first: Sums, second: Sums) -> list[Slot | None]:
        """`finish_sums` of the one and then of the other, in one launch."""

    def drop_path_scales(self, plan: Planner, sequences: Sequences, dropout: Dropout) -> Slot:
        """For each row: zero if its whole sequence is dropped, and otherwise `1 / (1 - rate)`."""

    def head_norm_forward(
        self, plan: Planner, rows: Rows, qkv: Slot, layout: HeadLayout, norms: Sequence[NormWeights]
    ) -> Slot:
        """[rows, Q and K]: each head of Q under the first norm, and each of K under the second."""

    def head_norm_backward(
        self,
        plan: Planner,
        rows: Rows,
        qkv: Slot,
        layout: HeadLayout,
        norms: Sequence[NormWeights],
        grad_qkv: Slot,
        want_partials: bool,
    ) -> tuple[list[Slot], Slot | None]:
        """Carry `grad_qkv` back in place.

        Returns partial sums for each norm's weight and bias, and those of the new gradient's columns.
        """
