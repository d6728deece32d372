"""Calls the CUDA driver."""

import ctypes
import functools
from typing import Any

_INVALID_CONTEXT = 201


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: Any, context: ctypes.c_void_p | None = None) -> None:
    """A thread that has not used the GPU yet, such as autograd's, is given `context`."""
    status = getattr(library(), function)(*arguments)
    if status == _INVALID_CONTEXT and context is not None:
        call("cuCtxSetCurrent", context)
        call(function, *arguments)
    elif status:
        name = ctypes.c_char_p(b"")
        library().cuGetErrorString(status, ctypes.byref(name))
        raise RuntimeError(f"{function} failed with CUDA error {status}: {(name.value or b'').decode()}")


def created(function: str, *arguments: Any) -> ctypes.c_void_p:
    """The handle that `function` returns through its first parameter."""
    handle = ctypes.c_void_p()
    call(function, ctypes.byref(handle), *arguments)
    return handle


def describes_parameters() -> bool:
    """From CUDA 12.4 on."""
    return hasattr(library(), "cuFuncGetParamInfo")


def parameter_sizes(kernel: ctypes.c_void_p) -> list[int]:
    """In bytes."""
    describe = library().cuFuncGetParamInfo
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    sizes: list[int] = []
    while not describe(kernel, ctypes.c_size_t(len(sizes)), ctypes.byref(offset), ctypes.byref(size)):
        sizes.append(size.value)
    return sizes
