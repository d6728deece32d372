"""Which back end serves a call, and why."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fusedlayers.backends.nki import limits as nki_limits
from fusedlayers.backends.protocols.common import Backend
from fusedlayers.backends.tilelang import limits as tilelang_limits
from fusedlayers.runtime.host import Chip

AUTO = "auto"
PORTABLE = "portable"
NKI = "nki"  # its kernels run outside plans, and only on padded batches


class _KernelBackend(NamedTuple):
    install: str
    vendors: tuple[str, ...]
    trains: bool = True
    # Why a call is beyond it, if it covers less than the ops allow. Compilers trace this.
    obstacle: Callable[[str, Any, Any], str | None] | None = None


_KERNEL_BACKENDS = {
    "triton": _KernelBackend("pip install 'triton>=3.6'", ("cuda", "hip", "cpu")),
    "tilelang": _KernelBackend(
        "pip install 'tilelang>=0.1.16,<0.2'", ("cuda", "cpu"), True, tilelang_limits.obstacle
    ),
    NKI: _KernelBackend(
        "it serves only PyTorch: pip install 'nki>=0.6' torch-neuronx, from AWS's Neuron package index",
        ("neuron",),
        False,
        nki_limits.obstacle,
    ),
}
_NAMES = (AUTO, *_KERNEL_BACKENDS, PORTABLE)


class BackendError(RuntimeError):
    """None of the named back ends can serve a call."""


class Call(NamedTuple):
    """One forward call of an op. `reason` says why that back end served it."""

    op: str
    backend: str
    reason: str


def _validated(names: tuple[str, ...], source: str) -> tuple[str, ...]:
    if not names:
        raise ValueError(f"{source} needs at least one of {', '.join(_NAMES)}")
    for name in names:
        if name not in _NAMES:
            raise ValueError(f"{source}: unknown back end {name!r}; choose from {', '.join(_NAMES)}")
    return names


def _names_from_environment() -> tuple[str, ...]:
    names = os.environ.get("FUSEDLAYERS_BACKEND", "").replace(",", " ").split()
    return _validated(tuple(names or [AUTO]), "FUSEDLAYERS_BACKEND")


# Process-wide rather than thread-local, so that autograd's threads see them.
named_backends = _names_from_environment()
_listeners: dict[int, Callable[[tuple[Call, ...]], None]] = {}
machine_refusals: set[str] = set()  # the reasons that `choose` has warned of


@contextmanager
def use_backend(*names: str) -> Iterator[None]:
    """Serve each op with the first named back end that can, and raise `BackendError` if none can."""
    global named_backends
    previous, named_backends = named_backends, _validated(names, "use_backend")
    try:
        yield
    finally:
        named_backends = previous


@contextmanager
def listening(listener: Callable[[tuple[Call, ...]], None]) -> Iterator[None]:
    """Hand `listener` the calls as they are made, on the thread that makes them."""
    _listeners[id(listener)] = listener
    try:
        yield
    finally:
        del _listeners[id(listener)]


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Collect a `Call` for each op that runs forward inside the context."""
    calls: list[Call] = []
    with listening(calls.extend):
        yield calls


def record(call: Call) -> None:
    record_all((call,))


def record_all(made: tuple[Call, ...]) -> None:
    if _listeners:
        for listener in tuple(_listeners.values()):
            listener(made)


@functools.cache
def load_backend(name: str) -> Any:
    return importlib.import_module(f"fusedlayers.backends.{name}.backend")


def fp8_refusal(chip: Chip) -> str | None:
    """Why a chip that runs the Triton kernels cannot run those for FP8, if it cannot."""
    return load_backend("triton").fp8_refusal(chip)


Limits = tuple[tuple[str, str | None], ...]


def limits(op: str, options: Any, inputs: Any, gradients_on: bool) -> Limits:
    """For each named back end with limits of its own: its name, and why this call is beyond them."""
    found: Limits = ()
    for name in named_backends:
        backend = _KERNEL_BACKENDS.get(name)
        if backend is not None and backend.obstacle is not None:
            reason = backend.obstacle(op, options, inputs)
            # The mode decides, not the inputs: a block is chosen before the one ahead has made its input.
            if reason is None and gradients_on and not backend.trains:
                reason = "it serves only inference, but gradients are on; use no_grad()"
            found += ((name, reason),)
    return found


@functools.cache
def choose(
    op: str, names: tuple[str, ...], chip: Chip, dtype: str, obstacle: str | None, limits: Limits = ()
) -> Call:
    """Pick among `names`. `obstacle` says why no kernel covers this call, if none does."""
    refusals: list[str] = []
    for name in names:
        if name == PORTABLE:
            return Call(op, PORTABLE, "; ".join(refusals) or "named")
        if name == AUTO:
            return _choose_automatically(op, chip, dtype, obstacle)
        refusal = obstacle or _refusal(name, chip, dtype) or dict(limits).get(name)
        if refusal is None:
            return Call(op, name, "named")
        refusals.append(f"{name} cannot run {op}: {refusal}")
    raise BackendError(f"{'; '.join(refusals)}. Name 'portable' last to allow a fallback.")


def _choose_automatically(op: str, chip: Chip, dtype: str, obstacle: str | None) -> Call:
    if chip.vendor not in ("cuda", "hip"):
        return Call(op, PORTABLE, "the tensors are not on a GPU")
    refusal = obstacle or _refusal("triton", chip, dtype)
    if refusal and not obstacle:
        machine_refusals.add(refusal)
        _warn_once(refusal)
    return Call(op, PORTABLE, refusal) if refusal else Call(op, "triton", "the tensors are on a GPU")


@functools.cache
def _warn_once(refusal: str) -> None:
    warnings.warn(
        f"fusedlayers runs on the framework's own ops here, not on its kernels: {refusal}. "
        "FUSEDLAYERS_BACKEND=portable chooses that without a warning.",
        stacklevel=1,
    )


def _refusal(name: str, chip: Chip, dtype: str) -> str | None:
    known = _KERNEL_BACKENDS[name]
    try:
        backend: Backend = load_backend(name)
    except ImportError as error:
        return f"{name} does not import ({error}); {known.install}"
    if chip.vendor not in known.vendors:
        return f"it has no kernels for {chip.vendor} devices, only for {', '.join(known.vendors)}"
    return backend.refusal(chip, dtype)
