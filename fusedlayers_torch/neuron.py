"""Runs the NKI back end on torch tensors. Imported at the first call that it serves.

`wrap_nki` puts each kernel in the graph that `torch.compile(backend="neuron")` compiles, which the bridge's
own custom op would hide it from.
"""

from typing import Any

import torch
from torch import Tensor
from torch_neuronx import wrap_nki
from torch_neuronx.utils import get_logical_neuron_cores

from fusedlayers.backends.nki import forward
from fusedlayers.backends.nki.backend import KERNELS
from fusedlayers_torch.host import DTYPE_NAMES, DTYPES
from fusedlayers_torch.layer_inputs import additive

# Wrapping registers a kernel, so it is done once. The core count must be the one the runtime started with.
_WRAPPED = {name: wrap_nki(kernel)[int(get_logical_neuron_cores())] for name, kernel in KERNELS.items()}


class TorchRuntime(forward.Runtime):
    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def dtype_name(self, tensor: Tensor) -> str:
        return DTYPE_NAMES[tensor.dtype]

    def launch(self, kernel: str, *arguments: Any) -> Any:
        # Detached, since torch-neuronx's eager dispatch takes a plain tensor but not a Parameter.
        return _WRAPPED[kernel](
            *[value.detach().contiguous() if isinstance(value, Tensor) else value for value in arguments]
        )

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(DTYPES[dtype])

    def additive(self, mask: Tensor) -> Tensor | None:
        return additive(mask, torch.float32) if mask.dtype == torch.bool else mask.float()


RUNTIME = TorchRuntime()
