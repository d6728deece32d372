"""Calls the cuBLASLt that a framework has loaded, with the kernel chosen once for each shape.

A framework's own product chooses anew at every call, at several times the cost of the launch, and needs
tensors where a plan has only addresses.
"""

import ctypes
import functools
import os
import threading
import weakref
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

# From cublasLt.h, cublas_api.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_FP32, _COMPUTE_TF32 = 68, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_BIAS_EPILOGUE = 4
_MAX_WORKSPACE = 1
_PREFERENCES = {
    3: c_int32(2),  # a sum that is split is finished in fp32, and in a fixed order
    **dict.fromkeys((5, 6, 7, 8), c_int32(16)),  # the four matrices' alignment
}


class Matrix(NamedTuple):
    """As it is stored: by rows, contiguous, and aligned to 16 bytes."""

    rows: int
    columns: int
    dtype: str
    transposed: bool = False


class _Choice(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int32 * 6))


class Library:
    """For one device, which must be current whenever this or a `Product` is called."""

    def __init__(self, cuda_major: int) -> None:
        """Raises OSError unless the process has already loaded that version."""
        self.functions = ctypes.CDLL(f"libcublasLt.so.{cuda_major}", os.RTLD_NOLOAD)
        self.functions.cublasLtMatmul.argtypes = [c_void_p] * 14 + [c_size_t, c_void_p]
        self.handle = self.create("")

    def call(self, name: str, *arguments: Any) -> None:
        _check(name, getattr(self.functions, f"cublasLt{name}")(*arguments))

    def create(self, kind: str, *arguments: Any, owner: object = None) -> c_void_p:
        """An object that lives as long as `owner`, or else as long as the process."""
        created = c_void_p()
        self.call(f"{kind}Create", byref(created), *arguments)
        if owner is not None:
            weakref.finalize(owner, self.call, f"{kind}Destroy", created).atexit = False
        return created

    def set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"cublasLt{name} failed with status {status}")


class Product:
    """`out = left @ right + bias + addend`. The bias and the addend have the dtype of `out`.

    cuBLAS stores by columns, so it is asked for the transpose of that: `right.T @ left.T`.
    """

    def __init__(
        self, library: Library, matrices: tuple[Matrix, ...], biased: bool, tf32: bool, workspace: int
    ) -> None:
        left, right, out = matrices
        self._library, self._lock = library, threading.Lock()
        compute = _COMPUTE_TF32 if tf32 and left.dtype == "float32" else _COMPUTE_FP32
        self._operation = library.create("MatmulDesc", compute, _DATA_TYPES["float32"], owner=self)
        self._set(_TRANSPOSE_A, c_int32(right.transposed))
        self._set(_TRANSPOSE_B, c_int32(left.transposed))
        if biased:
            self._set(_EPILOGUE, c_int32(_BIAS_EPILOGUE))
            self._set(_BIAS_POINTER, c_void_p(16))  # only its alignment counts in the choice
        self._layouts = [self._layout(matrix) for matrix in (right, left, out)]

        preference = library.create("MatmulPreference", owner=self)
        for attribute, value in (_PREFERENCES | {_MAX_WORKSPACE: c_uint64(workspace)}).items():
            library.set("MatmulPreference", preference, attribute, value)
        self._choice, found = _Choice(), c_int32()
        problem = (library.handle, self._operation, *self._layouts, self._layouts[-1], preference)
        status = library.functions.cublasLtMatmulAlgoGetHeuristic(
            *problem, 1, byref(self._choice), byref(found)
        )
        self.supported = not status and found.value > 0
        self.workspace = self._choice.workspace  # bytes

    def _set(self, attribute: int, value: Any) -> None:
        self._library.set("MatmulDesc", self._operation, attribute, value)

    def _layout(self, matrix: Matrix) -> c_void_p:
        sizes = c_uint64(matrix.columns), c_uint64(matrix.rows), c_int64(matrix.columns)
        return self._library.create("MatrixLayout", _DATA_TYPES[matrix.dtype], *sizes, owner=self)

    def __call__(self, addresses: list[Any], stream: int) -> None:
        left, right, out, bias, addend, workspace = addresses
        library, (right_layout, left_layout, out_layout) = self._library, self._layouts
        with self._lock:  # the bias's address is part of the operation, which threads share
            if bias is not None:
                self._set(_BIAS_POINTER, c_void_p(bias))
            status = library.functions.cublasLtMatmul(
                library.handle,
                self._operation,
                _ONE,
                right,
                right_layout,
                left,
                left_layout,
                _ZERO if addend is None else _ONE,
                addend or out,
                out_layout,
                out,
                out_layout,
                byref(self._choice),
                workspace,
                self.workspace,
                stream,
            )
        _check("Matmul", status)


_ZERO, _ONE = byref(c_float(0)), byref(c_float(1))

_product_for = functools.lru_cache(maxsize=1024)(Product)


class Products:
    """A step of a plan, whose sizes are the rows and columns of `left`, `right` and `out`."""

    def __init__(
        self,
        library: Library,
        dtypes: tuple[str, str],
        transposed: tuple[bool, bool],
        biased: bool,
        tf32: bool,
    ) -> None:
        """`dtypes` are those of the operands and of the result."""
        self._library, self._dtypes, self._transposed = library, dtypes, transposed
        self._options = biased, tf32
        self._latest: tuple[list[int], Any] = [], None
        # A long sum over the rows is split among programs, for which NVIDIA advises 32 MiB on Hopper.
        self.workspace = (32 if transposed[0] else 1) * 2**20

    def _product(self, sizes: list[int]) -> Product:
        operands, result = self._dtypes
        left = Matrix(sizes[0], sizes[1], operands, self._transposed[0])
        right = Matrix(sizes[2], sizes[3], operands, self._transposed[1])
        matrices = left, right, Matrix(sizes[4], sizes[5], result)
        return _product_for(self._library, matrices, *self._options, self.workspace)

    def supports(self, sizes: list[int]) -> bool:
        return self._product(sizes).supported

    def __call__(self, addresses: list[Any], sizes: list[int], stream: int) -> None:
        latest = self._latest
        if latest[0] != sizes:
            latest = self._latest = sizes, self._product(sizes)
        latest[1](addresses, stream)
