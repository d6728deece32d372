"""A stand-in for `torch_neuronx`, which runs each wrapped kernel on the simulator with CPU tensors.

As with the real `wrap_nki`, a call is one node of a compiled graph, its other arguments are constants, and
the shapes of its results come from the kernel itself.
"""

import ast
import contextlib
import sys
import types
from unittest import mock

import numpy as np
import torch

from fusedlayers.runtime.host import Chip
from fusedlayers_torch.host import host_for
from tests.neuron import model
from tests.neuron.toolchain import replaced_modules, simulator

_kernels = {}


def _simulate(name, cores, tensors, constants):
    nki, remaining = sys.modules["nki"], iter(tensors)
    if nki is model:
        bfloat16 = model.BFLOAT16
    else:
        import ml_dtypes  # which the real package depends on

        bfloat16 = ml_dtypes.bfloat16

    def to_array(tensor):
        return (
            tensor.view(torch.int16).numpy().view(bfloat16)
            if tensor.dtype == torch.bfloat16
            else tensor.numpy()
        )

    def to_tensor(array):
        if array.dtype == bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    arguments = [
        to_array(next(remaining)) if value is ... else value for value in ast.literal_eval(constants)
    ]
    results = nki.simulate(_kernels[name][cores])(*arguments)
    return list(map(to_tensor, results if isinstance(results, tuple) else [results]))


@torch.library.custom_op("nki_stand_in::kernel", mutates_args=())
def kernel_op(name: str, cores: int, tensors: list[torch.Tensor], constants: str) -> list[torch.Tensor]:
    return _simulate(name, cores, tensors, constants)


@kernel_op.register_fake
def _result_shapes(name, cores, tensors, constants):
    with torch.utils._python_dispatch._disable_current_modes():
        zeros = [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
        results = _simulate(name, cores, zeros, constants)
    return [tensors[0].new_empty(result.shape, dtype=result.dtype) for result in results]


class _Wrapped:
    def __init__(self, name, cores=1):
        self.name, self.cores = name, cores

    def __getitem__(self, cores):
        return _Wrapped(self.name, cores)

    def __call__(self, *arguments):
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        constants = ", ".join(
            ["..." if isinstance(value, torch.Tensor) else repr(value) for value in arguments]
        )
        results = kernel_op(self.name, self.cores, tensors, constants)
        return results[0] if len(results) == 1 else tuple(results)


def _wrap_nki(kernel):
    _kernels[kernel.func.__name__] = kernel
    return _Wrapped(kernel.func.__name__)


@contextlib.contextmanager
def simulated_device(cores=1):
    """CPU tensors count as being on a Neuron device with that many cores."""
    package, utils = types.ModuleType("torch_neuronx"), types.ModuleType("torch_neuronx.utils")
    package.wrap_nki, utils.get_logical_neuron_cores = _wrap_nki, lambda: str(cores)
    with (
        simulator(cores),
        replaced_modules({"torch_neuronx": package, "torch_neuronx.utils": utils}),
        mock.patch.object(host_for(torch.device("cpu")), "chip", Chip("neuron", 0, 1)),
    ):
        yield
