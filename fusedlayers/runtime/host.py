"""The few things that the core asks of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fusedlayers.runtime.cuda.cublaslt import Library

# A framework's own tensor. The core reads only `shape`, `dtype` and `data_ptr()`.
Tensor = Any
DType = Any

FLOAT_DTYPES = ("float32", "float16", "bfloat16")


class Chip(NamedTuple):
    """What kernels are compiled for and sized to."""

    vendor: str  # "cuda", "hip", "cpu", or another device type of the framework's, such as "neuron"
    arch: int | str  # 90 for sm_90, or "gfx942"
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90


CPU = Chip("cpu", 0, 2)


class Host(ABC):
    """One framework's services on one device."""

    cublaslt: Library | None = None  # if set, plans call it in place of the three products below

    def __init__(self, chip: Chip, dtypes: Mapping[str, DType]) -> None:
        self.chip = chip
        self.dtypes = dict(dtypes)
        self.dtype_names = {dtype: name for name, dtype in dtypes.items()}
        self.float32 = dtypes["float32"]
        self.int32 = dtypes["int32"]

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Tensor]:
        """A function that returns a new, uninitialised, contiguous tensor as cheaply as possible."""

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor: ...

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: DType) -> Tensor: ...

    @abstractmethod
    def slice(self, axis: int, start: int, size: int, tensor: Tensor) -> Tensor:
        """A contiguous range along `axis`, as a view or a copy."""

    def split(self, tensor: Tensor, parts: int, axis: int) -> Sequence[Tensor]:
        """Equal, contiguous parts."""
        size = tensor.shape[axis] // parts
        return [self.slice(axis, part * size, size, tensor) for part in range(parts)]

    def view(self, offset: int, shape: tuple[int, ...], dtype: DType, bundle: Tensor) -> Tensor:
        """A tensor that starts `offset` bytes into `bundle`. Only a bridge that asks for bundles needs it."""
        raise NotImplementedError

    def layouts(self, tensors: Sequence[Tensor]) -> tuple[tuple[Sequence[int], DType], ...]:
        """Each tensor's shape and dtype, in a form that can be hashed."""
        return tuple([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])

    @abstractmethod
    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        """In elements."""

    @abstractmethod
    def matmul(self, transpose: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight + bias`, or with `weight.T`. The leading axes of `x` are flattened to rows."""

    @abstractmethod
    def matmul_add(self, transpose: bool, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """`total + x @ weight` in the shape and dtype of `total`, which it may overwrite."""

    @abstractmethod
    def matmul_over_rows(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right`, with the leading axes of both flattened to rows."""

    @abstractmethod
    def stream(self) -> int:
        """The handle of the framework's current stream on this device."""

    @abstractmethod
    def allows_tf32(self) -> bool: ...

    def loading_kernels(self) -> AbstractContextManager[None]:
        """Encloses the loading of a compiled kernel onto the device."""
        return nullcontext()
