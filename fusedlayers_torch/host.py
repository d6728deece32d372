"""The core's `Host` for torch."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

import torch
from torch import Tensor

from fusedlayers.runtime.cuda.cublaslt import Library
from fusedlayers.runtime.host import CPU, ITEM_SIZES, Chip, Host, Splitter, TensorLayout, contiguous_strides
from fusedlayers_torch import compat

DTYPES = {name: getattr(torch, name) for name in ITEM_SIZES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PLAIN_TYPES = (torch.nn.Parameter, Tensor)  # a subclass need not keep its values at `data_ptr()`


def _chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return CPU if device.type == "cpu" else Chip(device.type, 0, 1)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Chip("hip", card.gcnArchName.split(":")[0], card.multi_processor_count)
    return Chip("cuda", 10 * card.major + card.minor, card.multi_processor_count)


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.view(dtype)


class TorchHost(Host):
    """On a GPU, that device must be the current one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(_chip(device), DTYPES, device, device.index if device.type == "cuda" else None)

    @functools.cached_property
    def cublaslt(self) -> Library | None:  # type: ignore[override]
        if self.chip.vendor != "cuda" or not torch.version.cuda or sys.platform != "linux":
            return None
        try:
            return Library(int(torch.version.cuda.partition(".")[0]))
        except OSError:  # this build of torch links it statically
            return None

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
        if self.gpu is None:
            return functools.partial(torch.empty, shape, dtype=dtype, device=self.device)
        return functools.partial(compat.empty_on_gpu, shape, contiguous_strides(shape), dtype)

    def view(self, whole: Tensor, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return compat.reinterpret(
            _as(whole, dtype), shape, contiguous_strides(shape), offset // dtype.itemsize
        )

    def splitter(
        self, offsets: Sequence[int], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
    ) -> Splitter:
        strides, starts = list(map(contiguous_strides, shapes)), [at // dtype.itemsize for at in offsets]
        return lambda whole: map(compat.reinterpret, repeat(_as(whole, dtype)), shapes, strides, starts)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors))

    def layouts(self, tensors: Iterable[Tensor]) -> tuple[TensorLayout, ...]:
        return tuple(
            [(x.shape, x.dtype, x.device if type(x) in PLAIN_TYPES else type(x), x.stride()) for x in tensors]
        )

    def zero(self, out: Tensor) -> None:
        out.zero_()

    def copy(self, out: Tensor, source: Tensor) -> None:
        out.copy_(source)

    def matmul(
        self,
        transposed: tuple[bool, bool],
        out: Tensor,
        left: Tensor,
        right: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        left, right = left.t() if transposed[0] else left, right.t() if transposed[1] else right
        is_wider = out.dtype != left.dtype
        product = left.new_empty(out.shape) if is_wider else out  # autocast leaves calls with `out` alone
        term, addend = (bias, addend) if is_wider or bias is not None else (addend, None)
        if term is None:
            torch.mm(left, right, out=product)
        else:
            torch.addmm(term, left, right, out=product)
        if addend is not None:
            torch.add(addend, product, out=out)
        elif is_wider:
            out.copy_(product)

    def stream(self) -> int:
        return 0 if self.gpu is None else compat.current_stream(self.gpu)

    def allows_tf32(self) -> bool:
        return compat.float32_precision("cuda", "matmul") == "tf32"


host_for = functools.cache(TorchHost)
