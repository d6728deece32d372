"""What plans ask of a framework on one device: memory, a stream and BLAS. None of it is differentiable."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusedlayers.runtime.cuda.cublaslt import Library

# A framework's own tensor and dtype.
Tensor = Any
DType = Any
# A tensor's shape, dtype, device and strides (in elements), in a form that can be hashed.
TensorLayout = tuple[tuple[int, ...], DType, object, tuple[int, ...]]
Splitter = Callable[[Tensor], Iterable[Tensor]]

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
FP8 = "float8_e4m3fn"  # only of buffers inside a plan
ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, FP8: 1, "int8": 1, "int32": 4, "int64": 8, "bool": 1}


class Chip(NamedTuple):
    """What kernels are compiled for and sized to."""

    vendor: str  # "cuda", "hip", "cpu", or another device type of the framework's, such as "neuron"
    arch: int | str  # 90 for sm_90, or "gfx942"
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90


CPU = Chip("cpu", 0, 2)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class Host(ABC):
    cublaslt: Library | None = None  # if set, plans call it in place of `matmul`

    def __init__(self, chip: Chip, dtypes: Mapping[str, DType], device: Any, gpu: int | None) -> None:
        self.chip, self.device, self.gpu = chip, device, gpu  # the last is the GPU's index
        self.dtypes = dict(dtypes)
        self.dtype_names = {dtype: name for name, dtype in dtypes.items()}

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Tensor]:
        """A function that returns a new, uninitialised, contiguous tensor as cheaply as possible."""

    @abstractmethod
    def view(self, whole: Tensor, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """A contiguous tensor that starts `offset` bytes into the contiguous `whole`."""

    def splitter(self, offsets: Sequence[int], shapes: Sequence[tuple[int, ...]], dtype: DType) -> Splitter:
        """A function that makes several such views of one tensor, as cheaply as possible."""
        return lambda whole: [self.view(whole, *part, dtype) for part in zip(offsets, shapes, strict=True)]

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return [tensor.data_ptr() for tensor in tensors]

    @abstractmethod
    def layouts(self, tensors: Iterable[Tensor]) -> tuple[TensorLayout, ...]:
        """The device is `self.device` only for a tensor whose values a kernel here can read."""

    @abstractmethod
    def zero(self, out: Tensor) -> None: ...

    @abstractmethod
    def copy(self, out: Tensor, source: Tensor) -> None: ...

    @abstractmethod
    def matmul(
        self,
        transposed: tuple[bool, bool],
        out: Tensor,
        left: Tensor,
        right: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        """`out = left @ right + bias + addend` for matrices. `out` and `addend` may be of a wider dtype."""

    @abstractmethod
    def stream(self) -> int:
        """The handle of the framework's current stream on this device."""

    @abstractmethod
    def allows_tf32(self) -> bool: ...
