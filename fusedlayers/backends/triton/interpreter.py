"""Runs kernels on CPU memory of any framework, in Triton's interpreter."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl

# TRITON_INTERPRET counts only if it was set when Triton defined its own library functions.
ENABLED = not isinstance(tl.cdiv, triton.JITFunction)

_one_at_a_time = threading.Lock()  # the interpreter keeps the running program's state in globals


class _DTypeName(str):
    @property
    def itemsize(self) -> int:
        return 2 if self == "bfloat16" else np.dtype(str(self)).itemsize


class Buffer:
    """An address and a dtype, with as much of a torch tensor's interface as Triton touches."""

    def __init__(self, address: int, dtype: str) -> None:
        self.address = address
        self.dtype = _DTypeName("uint8" if dtype == "bool" else dtype)

    def data_ptr(self) -> int:
        return self.address

    def _itself(self, *args: Any, **kwargs: Any) -> "Buffer":
        return self

    # The interpreter copies arguments to the CPU and back; ours are there already.
    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself


def run(kernel: Any, programs: int, arguments: Sequence[Any]) -> None:
    # NumPy warns of what a GPU does silently: overflow and NaN in lanes that are masked afterwards.
    with _one_at_a_time, np.errstate(all="ignore"):
        kernel[(programs,)](*arguments)


def _allow_run_time_loop_bounds() -> None:
    """Older interpreters call int() on a one-element array, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


if ENABLED and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
    _allow_run_time_loop_bounds()
