"""Loads and launches kernels on an NVIDIA GPU for a framework other than torch.

Triton asks one process-wide driver for the current device, and its own driver asks torch. Our launches
pass their stream, so the device matters only while a kernel loads. Launches still take their C helpers
from the active driver, so one has to stay active without getting in torch's way.
"""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.runtime import driver

from fusedlayers.runtime.cuda.driver import call as call_cuda
from fusedlayers.runtime.host import Chip

_one_at_a_time = threading.Lock()
_utilities = functools.cache(CudaUtils)


class _LaunchingDriver:
    """Has what a launch needs. Any other question goes to Triton's own driver, made only when asked."""

    def __init__(self) -> None:
        self.utils, self.launcher_cls = _utilities(), CudaLauncher

    def __getattr__(self, name: str) -> Any:
        return getattr(driver.default, name)


class _LoadingDriver(_LaunchingDriver):
    def __init__(self, index: int, chip: Chip) -> None:
        super().__init__()
        self._index, self._chip = index, chip

    def get_current_device(self) -> int:
        return self._index

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._chip.arch, 32)


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context that the CUDA runtime, and so every framework, uses on a device."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call_cuda("cuInit", 0)
    call_cuda("cuDeviceGet", ctypes.byref(device), index)
    call_cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextmanager
def loading_on(index: int, chip: Chip) -> Iterator[None]:
    """`Host.loading_kernels` for the GPU `index`, whichever device is current."""
    with _one_at_a_time:
        # Reading `driver.active` would make Triton's own driver, which may need torch.
        afterwards = driver._active or _LaunchingDriver()
        call_cuda("cuCtxPushCurrent_v2", _primary_context(index))
        try:
            driver.set_active(_LoadingDriver(index, chip))
            yield
        finally:
            driver.set_active(afterwards)
            call_cuda("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
