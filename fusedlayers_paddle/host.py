"""The core's `Host` for Paddle."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from fusedlayers.runtime.cuda.cublaslt import Library
from fusedlayers.runtime.host import CPU, ITEM_SIZES, Chip, DType, Host, TensorLayout, contiguous_strides
from fusedlayers_paddle import compat

DTYPES = {name: getattr(paddle, name) for name in ITEM_SIZES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_VIEWS = "FLAGS_use_stride_kernel"


def storage_problem(x: Tensor) -> str | None:
    """Why no kernel can read `x`, as the rest of a sentence about it."""
    if x.is_dist() or not x.is_dense():
        return "is not a dense tensor on one device"
    return None if compat.holds_data(x) or 0 in x.shape else "holds no data"


def _view(whole: Tensor, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
    offset += whole.offset  # `as_strided` counts from the start of the allocation
    if whole.dtype != dtype:
        if whole.offset:  # which a view in another dtype would scale
            whole = paddle.as_strided(whole, [whole.offset // whole.element_size() + int(whole.size)], [1])
        whole = paddle.view(whole, dtype)
    return paddle.as_strided(whole, shape, contiguous_strides(shape), offset)


class PaddleHost(Host):
    """On a GPU, that device must be the current one. On the CPU, the kernels run in an interpreter."""

    def __init__(self, gpu: int | None) -> None:
        chip = CPU
        if gpu is not None:
            card = paddle.device.cuda.get_device_properties(gpu)
            chip = Chip("cuda", 10 * card.major + card.minor, card.multi_processor_count)
        super().__init__(chip, DTYPES, "cpu" if gpu is None else f"gpu:{gpu}", gpu)
        self.place: Any = paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu)

    @functools.cached_property
    def cublaslt(self) -> Library | None:  # type: ignore[override]
        if self.gpu is None:
            return None
        paddle.matmul(*[paddle.ones([1, 1], "float32")] * 2)  # Paddle loads BLAS at its first product
        try:
            return Library(int(paddle.version.cuda().partition(".")[0]))
        except OSError:
            return None

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Tensor]:
        return functools.partial(compat.empty, list(shape), dtype, self.place)

    def view(self, whole: Tensor, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if paddle.get_flags(_VIEWS)[_VIEWS]:
            return _view(whole, offset, shape, dtype)
        paddle.set_flags({_VIEWS: True})  # the result is contiguous, so it is valid without the flag too
        try:
            return _view(whole, offset, shape, dtype)
        finally:
            paddle.set_flags({_VIEWS: False})

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return [address or 0 for address in map(Tensor.data_ptr, tensors)]

    def _device(self, x: Tensor) -> str:
        if problem := storage_problem(x):
            return problem
        # Under `recompute`, an empty tensor comes back with no place.
        return self.device if 0 in x.shape or compat.same_place(x.place, self.place) else str(x.place)

    def layouts(self, tensors: Iterable[Tensor]) -> tuple[TensorLayout, ...]:
        return tuple([(tuple(x.shape), x.dtype, self._device(x), tuple(x.strides)) for x in tensors])

    def zero(self, out: Tensor) -> None:
        out.zero_()

    def copy(self, out: Tensor, source: Tensor) -> None:
        paddle.assign(source, out)

    def matmul(
        self,
        transposed: tuple[bool, bool],
        out: Tensor,
        left: Tensor,
        right: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        if self.gpu is None:  # Paddle has no 16-bit arithmetic on the CPU
            left, right = left.astype("float32"), right.astype("float32")
        total = paddle.matmul(left, right, *transposed)
        for term in (bias, addend):
            if term is not None:
                dtype = total.dtype if term.dtype == total.dtype else paddle.float32
                total = total.astype(dtype).add_(term.astype(dtype))
        self.copy(out, total.astype(out.dtype))

    def stream(self) -> int:
        return 0 if self.gpu is None else paddle.device.current_stream(self.place).__cuda_stream__()[1]

    def allows_tf32(self) -> bool:
        if self.gpu is not None:
            with contextlib.suppress(ValueError):  # a build without the flag
                return bool(*paddle.get_flags("FLAGS_cublas_allow_tf32").values())
        return False


_host = functools.cache(PaddleHost)


def host_for(x: Tensor) -> PaddleHost | None:
    """None on a device that has no kernels."""
    place = x.place
    if place.is_gpu_place() and not paddle.is_compiled_with_rocm():
        return _host(place.gpu_device_id())
    return _host(None) if place.is_cpu_place() else None
