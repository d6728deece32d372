"""The framework-neutral core: ops, their kernels, and the choice between back ends."""

from fusedlayers.adapter.verification import FamilyMismatch
from fusedlayers.dispatch import BackendError, Call, trace, use_backend
from fusedlayers.encoder.families import Attention, Branch, Calls, Family, Mlp, NormKind

__version__ = "0.1.0"  # pyproject.toml reads it from here, so it must stay a literal

__all__ = [
    "Attention",
    "BackendError",
    "Branch",
    "Call",
    "Calls",
    "Family",
    "FamilyMismatch",
    "Mlp",
    "NormKind",
    "trace",
    "use_backend",
]
