"""A strict NumPy model of the part of NKI that the kernels use, laid out like the `nki` package.

It follows AWS's API reference. Activations are exact here and piecewise polynomials on the chip, and the
model knows nothing of scheduling, so it checks maths, indexing and legality, and nothing else.
"""

import dataclasses
import os
from collections.abc import Callable

import numpy as np

from tests.neuron.model import isa, language, machine
from tests.neuron.model.machine import IllegalKernel, require
from tests.neuron.model.tensor import BFLOAT16, Buffer, Tensor

__all__ = ["BFLOAT16", "IllegalKernel", "isa", "jit", "language", "simulate"]


@dataclasses.dataclass(frozen=True)
class Kernel:
    func: Callable
    cores: int = 1

    def __getitem__(self, cores):
        return Kernel(self.func, cores)


def jit(func):
    return Kernel(func)


def _is_constant(value):
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)


class Simulation:
    """Runs a kernel on NumPy arrays, one core after the other. `cores` then holds what each one used."""

    def __init__(self, kernel):
        self.kernel, self.cores = kernel, []

    def __call__(self, *arguments):
        target = machine.TARGETS[os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")]
        require(self.kernel.cores in target.core_counts, f"this chip cannot join {self.kernel.cores} cores")
        for value in arguments:
            require(isinstance(value, np.ndarray) or _is_constant(value), f"{value!r} cannot be an argument")
        arguments = [
            Tensor.from_numpy(value) if isinstance(value, np.ndarray) else value for value in arguments
        ]
        shared = []
        self.cores = [
            machine.Core(target, index, self.kernel.cores, shared) for index in range(self.kernel.cores)
        ]
        for core in self.cores:
            with core.running(), np.errstate(all="ignore"):
                returned = self.kernel.func(*arguments)
            core.check_capacity()
        results = returned if isinstance(returned, tuple) else (returned,)
        for result in results:
            require(result.buffer is Buffer.shared_hbm, "a kernel's results must be in shared_hbm")
        arrays = tuple(result.to_numpy() for result in results)
        return arrays if isinstance(returned, tuple) else arrays[0]


simulate = Simulation
