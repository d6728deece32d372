"""The core's `Host` for torch."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlayers.host import CPU, FLOAT_DTYPES, Chip, Host

DTYPES = {name: getattr(torch, name) for name in (*FLOAT_DTYPES, "int32", "int64", "bool")}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return CPU
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Chip("hip", card.gcnArchName.split(":")[0], card.multi_processor_count)
    return Chip("cuda", 10 * card.major + card.minor, card.multi_processor_count)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.flatten(0, -2)


class TorchHost(Host):
    def __init__(self, device: torch.device) -> None:
        super().__init__(_chip(device), DTYPES)
        self.device = device
        self.index = device.index if device.type == "cuda" else None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def split(self, tensor: Tensor, parts: int, axis: int) -> Sequence[Tensor]:
        return torch.split_copy(tensor, tensor.shape[axis] // parts, axis)  # type: ignore[func-returns-value, return-value]

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.stride()

    def matmul(self, x: Tensor, weight: Tensor, transpose: bool, bias: Tensor | None) -> Tensor:
        if transpose:
            return torch.nn.functional.linear(_rows(x), weight, bias)
        return torch.mm(_rows(x), weight) if bias is None else torch.addmm(bias, _rows(x), weight)

    def matmul_add(self, total: Tensor, x: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        if total.dtype == x.dtype:
            _rows(total).addmm_(x, weight.t() if transpose else weight)
        else:
            _rows(total).add_(self.matmul(x, weight, transpose, None))
        return total

    def matmul_over_rows(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.mm(_rows(left).t(), _rows(right))

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.index)  # type: ignore[arg-type]

    def allows_tf32(self) -> bool:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"


host_for = functools.cache(TorchHost)
