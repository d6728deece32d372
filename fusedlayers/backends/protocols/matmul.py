"""Matrix products (GEMMs), their epilogues, and the copies that prepare their operands."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot


class Activation(NamedTuple):
    name: str
    gated: bool  # the product's columns are [up, gate], and the result is up * activation(gate)
    dropout: Dropout
    gate_first: bool = False  # they are [gate, up]


class MatmulKernels(Protocol):
    """With `transposed`, a product takes `weight.T`."""

    def linear(
        self, plan: Planner, rows: Rows, x: Slot, weight: Slot, transposed: bool, bias: Slot | None = None
    ) -> Slot:
        """`x @ weight + bias`."""

    def linear_added_to(
        self,
        plan: Planner,
        rows: Rows,
        total: Slot,
        x: Slot,
        weight: Slot,
        transposed: bool,
        bias: Slot | None = None,
    ) -> Slot:
        """`total + x @ weight + bias`, in the shape and dtype of `total`."""

    def weight_gradient(self, plan: Planner, rows: Rows, left: Slot, right: Slot, dtype: DType) -> Slot:
        """`left.T @ right`."""

    def activated_linear(
        self,
        plan: Planner,
        rows: Rows,
        x: Slot,
        weight: Slot,
        transposed: bool,
        bias: Slot | None,
        activation: Activation,
        keep: bool,
    ) -> tuple[Slot, Slot | None]:
        """`dropout(activation(projected))`, and with `keep` also `projected = x @ weight + bias`."""

    def activated_linear_backward(
        self,
        plan: Planner,
        rows: Rows,
        grad: Slot,
        weight: Slot,
        transposed: bool,
        projected: Slot,
        activation: Activation,
        want_hidden: bool,
        want_partials: bool,
    ) -> tuple[Slot, Slot | None, Slot | None]:
        """Carry `grad @ weight` back through dropout and the activation.

        Returns the gradient of `projected`, the activation's recomputed output, and column partial sums.
        """

    def activation_forward(self, plan: Planner, rows: Rows, projected: Slot, activation: Activation) -> Slot:
        """The second half of `activated_linear`."""

    def activation_backward(
        self,
        plan: Planner,
        rows: Rows,
        grad_hidden: Slot,
        projected: Slot,
        activation: Activation,
        want_hidden: bool,
        want_partials: bool,
    ) -> tuple[Slot, Slot | None, Slot | None]:
        """The second half of `activated_linear_backward`."""

    def join_parts(
        self,
        plan: Planner,
        weights: Sequence[Slot],
        biases: Sequence[Slot | None],
        axis: int,
        dtype: DType,
        last: Slot | None = None,
    ) -> tuple[Slot, Slot | None, Slot | None]:
        """Up to three weights joined along `axis`, and their biases end to end, with zeros for any missing.

        The weights may differ in size along that axis. `biases` may be empty.
        The third result is `last`, cast.
        """

    def cast_rows(self, plan: Planner, rows: Rows, x: Slot, dtype: DType) -> Slot:
        """A copy of the rows in use, even if `x` has that dtype already."""

    def copy_columns(self, plan: Planner, matrix: Slot, first: int, count: int) -> Slot: ...

    def resized(
        self,
        plan: Planner,
        source: Slot,
        shape: Sequence[int],
        dtype: DType,
        factor: Slot | None = None,
        divisor: Slot | None = None,
    ) -> Slot:
        """`source * factor / divisor`, cropped or padded with zeros; `source` itself if nothing changes."""
