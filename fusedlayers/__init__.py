"""The framework-neutral core: ops, their kernels, and the choice between back ends."""

from fusedlayers.dispatch import BackendError, Call, trace, use_backend

__all__ = ["BackendError", "Call", "trace", "use_backend"]
