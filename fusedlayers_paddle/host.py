"""The core's `Host` for Paddle."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import paddle
from paddle import Tensor, _C_ops

from fusedlayers.runtime.host import CPU, FLOAT_DTYPES, Chip, DType, Host

DTYPES = {name: getattr(paddle, name) for name in (*FLOAT_DTYPES, "int32", "int64", "bool")}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def contiguous(tensor: Tensor) -> Tensor:
    """`Tensor.contiguous` would change the caller's tensor in place."""
    return tensor if tensor.is_contiguous() else tensor.clone()


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else _C_ops.flatten(tensor, 0, -2)


class PaddleHost(Host):
    """On the CPU, where the kernels run in Triton's interpreter."""

    def __init__(self, chip: Chip, place: paddle.CPUPlace | paddle.CUDAPlace) -> None:
        super().__init__(chip, DTYPES)
        self.place = place

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Tensor]:
        return functools.partial(_C_ops.empty, list(shape), dtype, self.place)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return _C_ops.full(list(shape), 0.0, dtype, self.place)

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.astype(dtype)

    def slice(self, axis: int, start: int, size: int, tensor: Tensor) -> Tensor:
        return paddle.slice(tensor, [axis], [start], [start + size]).clone()

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.strides)

    def _product(self, left: Tensor, right: Tensor, flip_left: bool, flip_right: bool) -> Tensor:
        """In fp32 on the CPU, where Paddle has no 16-bit arithmetic."""
        if self.chip is CPU:
            left, right = left.astype(self.float32), right.astype(self.float32)
        return _C_ops.matmul(_rows(left), _rows(right), flip_left, flip_right)

    def matmul(self, transpose: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = self._product(x, weight, False, transpose)
        return (product if bias is None else product.add_(bias.astype(product.dtype))).astype(x.dtype)

    def matmul_add(self, transpose: bool, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        product = self._product(x, weight, False, transpose).reshape(total.shape)
        dtype = product.dtype if product.dtype == total.dtype else self.float32
        return total.astype(dtype).add_(product.astype(dtype)).astype(total.dtype)

    def matmul_over_rows(self, left: Tensor, right: Tensor) -> Tensor:
        return self._product(left, right, True, False).astype(left.dtype)

    def draw_seed(self) -> Tensor:
        """A tensor from Paddle's generator, so that `paddle.seed` and `recompute` both govern it."""
        return paddle.randint(0, 2**31 - 1, [2], dtype="int32")

    def stream(self) -> int:
        return 0

    def allows_tf32(self) -> bool:
        return False


class PaddleGpuHost(PaddleHost):
    def __init__(self, index: int) -> None:
        card = paddle.device.cuda.get_device_properties(index)
        chip = Chip("cuda", 10 * card.major + card.minor, card.multi_processor_count)
        super().__init__(chip, paddle.CUDAPlace(index))
        self.index = index

    def stream(self) -> int:
        return paddle.device.current_stream(self.place).stream_base.cuda_stream  # type: ignore[union-attr]

    def allows_tf32(self) -> bool:
        flag, flags = "FLAGS_cublas_allow_tf32", paddle.base.core.globals()
        return flag in flags and bool(flags[flag])

    def loading_kernels(self) -> AbstractContextManager[None]:
        from fusedlayers.backends.triton.cuda_driver import loading_on  # Triton may not be installed

        return loading_on(self.index, self.chip)


@functools.cache
def _host(index: int | None) -> PaddleHost:
    return PaddleHost(CPU, paddle.CPUPlace()) if index is None else PaddleGpuHost(index)


def host_for(tensor: Tensor) -> PaddleHost | None:
    """None on a device that has no kernels."""
    place = tensor.place
    if place.is_gpu_place() and not paddle.is_compiled_with_rocm():
        return _host(place.gpu_device_id())
    return _host(None) if place.is_cpu_place() else None
