"""The framework-neutral core: ops, their kernels, and the choice between back ends."""

from fusedlayers.dispatch import BackendError, Call, trace, use_backend

__version__ = "0.1.0"  # pyproject.toml reads it from here, so it must stay a literal

__all__ = ["BackendError", "Call", "trace", "use_backend"]
