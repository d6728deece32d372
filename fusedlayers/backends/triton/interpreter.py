"""Runs kernels on CPU memory of any framework, in Triton's interpreter."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl

from fusedlayers.runtime.host import ITEM_SIZES

# TRITON_INTERPRET counts only if it was set when Triton defined its own library functions.
ENABLED = not isinstance(tl.cdiv, triton.JITFunction)

_one_at_a_time = threading.Lock()  # the interpreter keeps the running program's state in globals


class _DTypeName(str):
    @property
    def itemsize(self) -> int:
        return ITEM_SIZES.get(self, 1)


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


def _e4m3_values() -> Any:
    """The value of each of the 256 codes."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    positive = np.where(exponent > 0, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float32)


def _e4m3_codes(x: Any) -> Any:
    """As a GPU rounds: to the nearest, ties to even, and to 448 from above."""
    size = np.minimum(np.abs(x.astype(np.float32)), 448)
    exponent = np.frexp(np.maximum(size, 2.0**-6))[1]
    codes = np.where(np.isnan(size), 127, np.rint(np.ldexp(size, 4 - exponent)) + 8 * (exponent + 5))
    return (codes + 128 * np.signbit(x)).astype(np.uint8)


def _convert_e4m3_exactly() -> None:
    """The interpreter's own conversion drops the carry when it rounds up, and reads NaN as 480."""
    from triton.runtime import interpreter

    convert, values = interpreter._convert_float, _e4m3_values()
    floats = {tl.float32.name: np.float32, tl.float16.name: np.float16}

    def convert_exactly(data: Any, source: Any, target: Any, *rest: Any, **options: Any) -> Any:
        if source.scalar.name in floats and target.scalar.is_fp8e4nv():
            return _e4m3_codes(data)
        if source.scalar.is_fp8e4nv() and target.scalar.name in floats:
            return values.astype(floats[target.scalar.name])[data.view(np.uint8)]
        return convert(data, source, target, *rest, **options)

    interpreter._convert_float = convert_exactly


if ENABLED:
    _convert_e4m3_exactly()
if ENABLED and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
    _allow_run_time_loop_bounds()
