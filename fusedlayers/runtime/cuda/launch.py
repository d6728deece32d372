"""A kernel launch whose arguments are laid out once, so that each call only fills in the addresses."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from fusedlayers.runtime.cuda import driver

_MAP_BYTES = 128
_MAP_DTYPES = {"float16": (6, 2), "float32": (7, 4), "bfloat16": (9, 2)}  # CUtensorMapDataType, and bytes
_L2_PROMOTION_128 = 2


class LoadedKernel(NamedTuple):
    function: c_void_p
    context: c_void_p
    threads: int
    shared_bytes: int


class Address(NamedTuple):
    place: int  # among a plan's addresses


class TensorMap(NamedTuple):
    """Describes a contiguous matrix to the TMA."""

    place: int
    dtype: str
    shape: tuple[int, int]
    box: tuple[int, int]
    swizzle: int  # a CUtensorMapSwizzle


class Scalar(NamedTuple):
    code: str  # of the struct module
    value: float


Argument = Address | TensorMap | Scalar


def size_of(argument: Argument) -> int:
    if isinstance(argument, Scalar):
        return struct.calcsize(argument.code)
    return _MAP_BYTES if isinstance(argument, TensorMap) else 8


class _NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (("function", c_void_p), ("sizes", c_uint32 * 7), ("arguments", c_void_p), ("extra", c_void_p))


class KernelLaunch:
    """A step of a plan."""

    def __init__(self, kernel: LoadedKernel, programs: int, arguments: Sequence[Argument]) -> None:
        self.kernel, self._lock = kernel, threading.Lock()
        self._sizes = (programs, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
        self._addressed = [argument.place for argument in arguments if isinstance(argument, Address)]
        maps = [argument for argument in arguments if isinstance(argument, TensorMap)]
        self.places = self._addressed + [tensor_map.place for tensor_map in maps]

        # The addresses come first, then the scalars at 8 bytes each, then the aligned tensor maps.
        self._values = ctypes.create_string_buffer(8 * len(arguments) + _MAP_BYTES * (len(maps) + 1))
        start = ctypes.addressof(self._values)
        next_address, next_scalar = start, start + 8 * len(self._addressed)
        next_map = -(-(start + 8 * len(arguments)) // _MAP_BYTES) * _MAP_BYTES
        locations, self._maps = [], []
        for argument in arguments:
            if isinstance(argument, Address):
                locations.append(next_address)
                next_address += 8
            elif isinstance(argument, Scalar):
                struct.pack_into(argument.code, self._values, next_scalar - start, argument.value)
                locations.append(next_scalar)
                next_scalar += 8
            else:
                self._maps.append(_EncodedMap(argument, next_map, kernel.context))
                locations.append(next_map)
                next_map += _MAP_BYTES
        self._arguments = (c_void_p * len(locations))(*locations)
        self._pack = struct.Struct(f"{len(self._addressed)}Q").pack_into

    def _bind(self, addresses: list[Any]) -> None:
        self._pack(self._values, 0, *[addresses[place] for place in self._addressed])
        for encoded in self._maps:
            if addresses[encoded.place] != encoded.address:
                encoded.move_to(addresses[encoded.place])

    def __call__(self, tensors: list[Any], addresses: list[Any], stream: int) -> None:
        function, context, _, _ = self.kernel
        with self._lock:
            self._bind(addresses)
            driver.call(
                "cuLaunchKernel",
                function,
                *self._sizes,
                c_void_p(stream),
                self._arguments,
                None,
                context=context,
            )

    def add_to(self, graph: c_void_p, after: c_void_p | None, addresses: list[Any]) -> c_void_p:
        """A new node of `graph`, which keeps its own copy of the arguments."""
        node = _NodeParameters(self.kernel.function, self._sizes, ctypes.addressof(self._arguments), None)
        earlier = (None, ctypes.c_size_t(0)) if after is None else (byref(after), ctypes.c_size_t(1))
        with self._lock:
            self._bind(addresses)
            return driver.created("cuGraphAddKernelNode", graph, *earlier, byref(node))


class _EncodedMap:
    def __init__(self, described: TensorMap, location: int, context: c_void_p) -> None:
        self.place, self.address = described.place, None
        self._described, self._location, self._context = described, c_void_p(location), context
        rows, columns = described.shape
        self._is_small = rows * columns * _MAP_DTYPES[described.dtype][1] < 128 * 1024

    def move_to(self, address: Any) -> None:
        if self.address is None:
            self._encode(c_void_p(address))
        else:
            driver.call("cuTensorMapReplaceAddress", self._location, c_void_p(address), context=self._context)
        if self._is_small:  # drivers up to CUDA 13.1 set a bit that CUTLASS and Triton clear for these
            c_uint64.from_address((self._location.value or 0) + 8).value &= ~(1 << 21)
        self.address = address

    def _encode(self, address: c_void_p) -> None:
        _, dtype, (rows, columns), box, swizzle = self._described
        code, item_bytes = _MAP_DTYPES[dtype]
        sizes, strides = (c_uint64 * 2)(columns, rows), (c_uint64 * 1)(columns * item_bytes)
        layout = (sizes, strides, (c_uint32 * 2)(*box[::-1]), (c_uint32 * 2)(1, 1))
        options = (0, swizzle, _L2_PROMOTION_128, 0)  # not interleaved, and zero outside the matrix
        driver.call(
            "cuTensorMapEncodeTiled",
            self._location,
            code,
            2,
            address,
            *layout,
            *options,
            context=self._context,
        )
