"""The products of a low-rank adapter (LoRA), between a wide matrix and an fp32 one of [rows, rank]."""

from typing import NamedTuple, Protocol

from fusedlayers.backends.protocols.attention import Columns
from fusedlayers.backends.protocols.common import NO_DROPOUT, Dropout, Rows
from fusedlayers.runtime.planner import Planner, Slot


class Side(NamedTuple):
    """One of an adapter's two factors, with the wide matrix that it meets."""

    factor: Slot  # in any float dtype
    rank_first: bool  # it is [rank, width], as A is; B is [width, rank]
    wide: Columns
    dropout: Dropout = NO_DROPOUT  # on the wide matrix
    plane: int = 0  # tells apart the adapters that share a dropout site


class LowRankKernels(Protocol):
    """The formulas take the factor as [rank, width]."""

    def to_low_rank(self, plan: Planner, rows: Rows, side: Side, scale: float) -> Slot:
        """`scale * dropout(wide) @ factor.T`."""

    def add_from_low_rank(self, plan: Planner, rows: Rows, side: Side, narrow: Slot) -> None:
        """`wide += dropout(narrow @ factor)`, in place."""

    def factor_gradient(self, plan: Planner, rows: Rows, side: Side, narrow: Slot) -> Slot:
        """`narrow.T @ dropout(wide)`, in the factor's shape and dtype."""
