"""Makes `nki` importable for the length of a test: the real package if there is one, or else the model."""

import contextlib
import importlib
import os
import sys
from unittest import mock

from fusedlayers import dispatch
from tests.neuron import model

CHIPS = {1: "trn1", 2: "trn2"}  # for each core count, the oldest chip that has it, which is the strictest
# Modules that keep what they imported from the toolchain.
_DEPENDENTS = (
    "fusedlayers.backends.nki.backend",
    "fusedlayers.backends.nki.kernels",
    "fusedlayers_torch.neuron",
)


def imports(name):
    """PyPI's placeholders for the Neuron packages can be found, but raise ImportError."""
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True


HAS_NKI = imports("nki")
MODEL_MODULES = {"nki": model, "nki.language": model.language, "nki.isa": model.isa}


@contextlib.contextmanager
def replaced_modules(replacements):
    """Afterwards nothing remembers them. `mock.patch.dict` would also forget every module first imported."""

    def take_out():
        dispatch.load_backend.cache_clear()
        dispatch.choose.cache_clear()
        names = [name for name in list(sys.modules) if name in replacements or name.startswith(_DEPENDENTS)]
        return {name: sys.modules.pop(name) for name in names}

    originals = take_out()
    sys.modules.update(replacements)
    try:
        yield
    finally:
        take_out()
        sys.modules.update(originals)


@contextlib.contextmanager
def simulator(cores=1, always_the_model=False):
    """Yields the `nki` module, set up for a chip with that many cores."""
    with (
        replaced_modules(MODEL_MODULES if always_the_model or not HAS_NKI else {}),
        mock.patch.dict(os.environ, NEURON_PLATFORM_TARGET_OVERRIDE=CHIPS[cores]),
    ):
        yield importlib.import_module("nki")
