"""The core's `Host` for torch."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedlayers.runtime.cuda.cublaslt import Library
from fusedlayers.runtime.host import CPU, FLOAT_DTYPES, Chip, Host

DTYPES = {name: getattr(torch, name) for name in (*FLOAT_DTYPES, "int32", "int64", "bool")}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PLAIN_TYPES = (torch.nn.Parameter, Tensor)  # a subclass need not keep its values at `data_ptr()`
_LAYOUT = operator.attrgetter("shape", "dtype")


def _chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return CPU if device.type == "cpu" else Chip(device.type, 0, 1)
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
        self._new_seed = self.allocator((2,), torch.int32)

    @functools.cached_property
    def cublaslt(self) -> Library | None:  # type: ignore[override]
        if self.chip.vendor != "cuda" or not torch.version.cuda or sys.platform != "linux":
            return None
        try:
            return Library(int(torch.version.cuda.partition(".")[0]))
        except OSError:  # this build of torch links it statically
            return None

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
        if self.index is None:
            return functools.partial(torch.empty, shape, dtype=dtype, device=self.device)
        # Inductor's allocator, for the current GPU: a third of the cost of torch.empty.
        strides = tuple(math.prod(max(1, size) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        return functools.partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)

    def slice(self, axis: int, start: int, size: int, tensor: Tensor) -> Tensor:
        return tensor.narrow(axis, start, size).contiguous()

    def split(self, tensor: Tensor, parts: int, axis: int) -> Sequence[Tensor]:
        if axis:
            return super().split(tensor, parts, axis)
        # Inductor's view, which skips the dispatcher. Its offset is relative to the tensor's.
        view, (rows, columns) = torch._C._dynamo.guards._reinterpret_tensor, tensor.shape  # type: ignore[attr-defined]
        rows //= parts
        return [view(tensor, (rows, columns), (columns, 1), part * rows * columns) for part in range(parts)]

    def view(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype, bundle: Tensor) -> Tensor:
        return bundle.view(dtype).narrow(0, offset // dtype.itemsize, math.prod(shape)).view(shape)

    def layouts(self, tensors: Sequence[Tensor]) -> tuple[tuple[Sequence[int], torch.dtype], ...]:
        return tuple(map(_LAYOUT, tensors))

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.stride()

    def matmul(self, transpose: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if transpose:
            return torch.nn.functional.linear(_rows(x), weight, bias)
        return torch.mm(_rows(x), weight) if bias is None else torch.addmm(bias, _rows(x), weight)

    def matmul_add(self, transpose: bool, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if total.dtype == x.dtype:
            _rows(total).addmm_(x, weight.t() if transpose else weight)
        else:
            _rows(total).add_(self.matmul(transpose, x, weight, None))
        return total

    def matmul_over_rows(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.mm(_rows(left).t(), _rows(right))

    def stream(self) -> int:
        return 0 if self.index is None else torch._C._cuda_getCurrentRawStream(self.index)

    def draw_seed(self) -> Tensor:
        return self._new_seed().random_()

    def allows_tf32(self) -> bool:
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"  # type: ignore[attr-defined]


host_for = functools.cache(TorchHost)
