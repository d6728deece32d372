"""Products of E4M3 operands, and the kernels that make those operands. They serve only inference."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.protocols.norm import NormWeights, Residual
from fusedlayers.runtime.host import Chip, DType
from fusedlayers.runtime.planner import Planner, Slot

WIDTH_STEP = 16  # divides both sides of every weight, since TMA needs rows of whole 16-byte units


class Bound(NamedTuple):
    """Limits the size of a product's columns from `first_column` on, whatever the tokens are.

    Its *scale* is the power of two by which they are divided, so that they fit E4M3.
    """

    parts: Slot  # fp32; the limit is the largest of them
    first_column: int


class Fp8Rows(NamedTuple):
    """Stands for `values` times either each row's scale or a bound's."""

    values: Slot
    scales: Slot | None = None  # fp32 [rows]
    bound: Bound | None = None
    norm: NormWeights | None = None  # the norm whose result they are, if one is


class StoredWeights(NamedTuple):
    """Up to three projections of one input."""

    weights: Sequence[Slot]
    biases: Sequence[Slot | None]
    out_first: bool


class Fp8Weight(NamedTuple):
    values: Slot  # [outputs, inputs]
    scales: Slot  # fp32 [outputs]
    bias: Slot | None  # fp32
    bound: Bound | None = None  # on its product


class Fp8Kernels(Protocol):
    def fp8_refusal(self, chip: Chip) -> str | None:
        """Why this chip cannot run them, if it cannot."""

    def weights_to_fp8(
        self,
        plan: Planner,
        first: StoredWeights,
        last: StoredWeights,
        norm: NormWeights | None,
        first_bounded: int,
    ) -> tuple[Fp8Weight, Fp8Weight]:
        """A block's two weights. If `norm` makes the first one's operand, that weight gets a bound."""

    def norm_to_fp8(
        self,
        plan: Planner,
        rows: Rows,
        x: Slot,
        norm: NormWeights | None,
        residual: Residual | None = None,
        out: Slot | None = None,
    ) -> Fp8Rows:
        """What `norm_forward` would write to `out`, which it also does if that is given."""

    def activation_to_fp8(
        self, plan: Planner, rows: Rows, projected: Slot, activation: Activation
    ) -> Fp8Rows: ...

    def fp8_linear(
        self,
        plan: Planner,
        rows: Rows,
        x: Fp8Rows,
        weight: Fp8Weight,
        dtype: DType,
        addend: Slot | None = None,
    ) -> Slot:
        """The product and its bias, plus an aligned `addend` of that dtype.

        Columns that the weight bounds come divided by the bound's scale.
        """

    def fp8_activated_linear(
        self, plan: Planner, rows: Rows, x: Fp8Rows, weight: Fp8Weight, activation: Activation
    ) -> Fp8Rows:
        """The weight has a bound on all its columns, and the activation has no gate."""
