"""Calls the CUDA driver."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from typing import Any

_RELAXED_CAPTURE = 2
_MAX_DYNAMIC_SHARED_BYTES, _PREFER_SHARED = 8, 1
_DEFAULT_SHARED_BYTES = 48 * 1024


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(what: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p(b"")
        library().cuGetErrorString(status, byref(name))
        raise RuntimeError(f"{what} failed with CUDA error {status}: {(name.value or b'').decode()}")


def call(function: str, *arguments: Any) -> None:
    check(function, getattr(library(), function)(*arguments))


def cuda_version() -> int:
    """The major version of CUDA up to which the driver loads kernels. This starts nothing on a GPU."""
    version = c_int()
    call("cuDriverGetVersion", byref(version))
    return version.value // 1000


def created(function: str, *arguments: Any) -> c_void_p:
    """The handle that `function` returns through its first parameter."""
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


@functools.cache
def primary_context(gpu: int) -> c_void_p:
    """The context that the CUDA runtime, and so every framework, uses on a device."""
    device = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), gpu)
    return created("cuDevicePrimaryCtxRetain", device)


@contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    """Makes that GPU current, and keeps the calls inside from spoiling a graph capture in any thread."""
    mode = c_int(_RELAXED_CAPTURE)
    call("cuCtxPushCurrent_v2", primary_context(gpu))
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        created("cuCtxPopCurrent_v2")


def load_kernel(gpu: int, cubin: bytes, name: str, shared_bytes: int) -> int:
    """The kernel's handle. It stays loaded for the life of the process."""
    with on_gpu(gpu):
        function = created("cuModuleGetFunction", created("cuModuleLoadData", cubin), name.encode())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function.value or 0
