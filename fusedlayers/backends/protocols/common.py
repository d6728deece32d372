"""What every back end provides, and records that several kernel families take."""

from typing import NamedTuple, Protocol

from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Slot

ROW_TILE = 128  # no kernel takes more rows at a time


class Backend(Protocol):
    def refusal(self, chip: Chip, dtype: str) -> str | None:
        """Why none of its kernels can run on this chip in this dtype, if none can."""


class Rows(NamedTuple):
    """The rows of the matrices in one call: a row for each token."""

    total: int  # how many are allocated
    packed: bool = False
    # If set, each row's result must not depend on `total`: tiles are chosen for this many rows, and BLAS,
    # which reorders its sums as the row count changes, is not used.
    tiled_for: int | None = None
    # With `tiled_for`: one int32 on the device that says how many rows are in use. The others may hold
    # anything, and reach no result. In backward it is a multiple of ROW_TILE, or equals `total`.
    live: Slot | None = None


class Dropout(NamedTuple):
    rate: float
    seed: Slot | None  # two int32 values; None if the rate is zero
    site: int  # dropouts that share a seed draw independent masks only if their sites differ

    @property
    def scalars(self) -> tuple[int, float, int]:
        """The `threshold`, `keep_scale` and `site` arguments of a kernel."""
        threshold = min(round(self.rate * 2**32), 2**32 - 1)
        return threshold, 0.0 if self.rate == 1 else 1 / (1 - self.rate), self.site


NO_DROPOUT = Dropout(0.0, None, 0)
