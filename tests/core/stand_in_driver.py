"""A stand-in for the CUDA driver, which `launch.c` can call. It notes what would run."""

import contextlib
import ctypes
import functools
import struct
from ctypes import c_int, c_uint, c_uint64, c_void_p
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from fusedlayers.runtime.cuda import driver, launch
from tests.support.shapes_only import STREAM

CONTEXT = 0x7000_0000_1000
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 1, 2, 201
MAP = "map"  # among `struct`'s codes for a kernel's parameters


class Ran(NamedTuple):
    function: int
    programs: int
    threads: int
    shared_bytes: int
    arguments: tuple


class EncodedMap(NamedTuple):
    """In the driver's order, where the columns come first."""

    address: int
    flags: int  # all set by the driver
    dtype: int
    columns: int
    rows: int
    row_bytes: int
    box_columns: int
    box_rows: int
    swizzle: int


def _read(codes, address):
    return struct.unpack(codes, ctypes.string_at(address, struct.calcsize(codes)))


def _write(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class Driver:
    """Its methods take integers, of 64 bits unless they are annotated."""

    def __init__(self):
        self.version = 99000
        self.parameters = {}  # by function: a code for each parameter
        self.ran, self.graphs, self.graph_launches, self.updated = [], {}, 0, []
        self.contexts, self.capturing, self.capture_mode, self.graph_status = [CONTEXT], 0, 0, 0

    def _decoded(self, function, programs, threads, shared_bytes, arguments):
        codes, values = self.parameters[function], []
        for code, location in zip(codes, _read(f"{len(codes)}Q", arguments), strict=True):
            assert code != MAP or location % 64 == 0
            values.append(EncodedMap(*_read("9q", location)) if code == MAP else _read(code, location)[0])
        return Ran(function, programs, threads, shared_bytes, tuple(values))

    def _node(self, node):
        function, programs, *flat, shared_bytes, arguments, extra = _read("P7IPP", node)
        assert (flat[:2], flat[3:], extra) == ([1, 1], [1, 1], 0)
        return self._decoded(function, programs, flat[2], shared_bytes, arguments)

    def _new_graph(self, handle, nodes):
        assert self.capture_mode == 2, "this would spoil a capture in another thread"
        _write(handle, key := 1 + max(self.graphs, default=0))
        self.graphs[key] = nodes

    def cuLaunchKernel(
        self,
        function,
        programs: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        threads: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream,
        arguments,
        extra,
    ):
        assert (grid_y, grid_z, block_y, block_z, stream, extra) == (1, 1, 1, 1, STREAM, None)
        if self.contexts[-1] != CONTEXT:
            return INVALID_CONTEXT
        if not 0 < programs < 2**31:
            return INVALID_VALUE
        self.ran.append(self._decoded(function, programs, threads, shared_bytes, arguments))

    def cuTensorMapEncodeTiled(
        self,
        out,
        dtype: c_int,
        rank: c_uint,
        address,
        sizes,
        strides,
        box,
        steps,
        interleave: c_int,
        swizzle: c_int,
    ):
        assert (rank, _read("2I", steps), interleave) == (2, (1, 1), 0)
        if address % 16 or _read("q", strides)[0] % 16:
            return INVALID_VALUE
        fields = address, -1, dtype, *_read("2q", sizes), *_read("q", strides), *_read("2I", box), swizzle
        ctypes.memmove(out, struct.pack("9q", *fields), 72)

    def cuGraphCreate(self, handle):
        self._new_graph(handle, [])

    def cuGraphAddKernelNode(self, handle, graph, after, count, node):
        nodes = self.graphs[graph]
        assert (_read("Q", after)[0] if count else 0) == len(nodes), "each node must follow the one before"
        nodes.append(self._node(node))
        _write(handle, len(nodes))

    def cuGraphInstantiateWithFlags(self, handle, graph):
        return self.graph_status or self._new_graph(handle, list(self.graphs[graph]))

    def cuGraphExecKernelNodeSetParams(self, graph, handle, node):
        self.graphs[graph][handle - 1] = self._node(node)
        self.updated.append(handle - 1)

    def cuGraphLaunch(self, graph, stream):
        assert (stream, self.contexts[-1], self.capturing) == (STREAM, CONTEXT, 0)
        self.ran += self.graphs[graph]
        self.graph_launches += 1

    def cuGraphDestroy(self, graph):
        assert self.capture_mode == 2, "this would spoil a capture in another thread"
        del self.graphs[graph]

    cuGraphExecDestroy = cuGraphDestroy

    def cuCtxGetCurrent(self, context):
        _write(context, self.contexts[-1])

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context):
        _write(context, self.contexts.pop())

    def cuStreamIsCapturing(self, stream, status):
        _write(status, self.capturing, c_int)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, (self.capture_mode,) = self.capture_mode, _read("i", mode)
        _write(mode, before, c_int)

    def cuDriverGetVersion(self, version):
        _write(version, self.version, c_int)

    def cuGetErrorString(self, status: c_int, name):
        ctypes.c_char_p.from_address(name).value = b"invalid argument"


def _callback(method, failures):
    def call(*arguments):
        try:
            return method(*arguments) or 0
        except Exception as error:  # ctypes would only print it
            failures.append(error)
            return 999

    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
    return ctypes.CFUNCTYPE(c_int, *[method.__annotations__.get(name, c_void_p) for name in names])(call)


@contextlib.contextmanager
def stand_in_driver():
    """With a copy of `launch.c` of its own, so that plans on a real GPU keep the real driver."""
    stand_in, failures, launcher = Driver(), [], launch.compiled_launcher.__wrapped__()
    functions = {
        name: _callback(getattr(stand_in, name), failures) for name in dir(Driver) if name[:2] == "cu"
    }
    launcher.library = SimpleNamespace(**functions)  # they must live as long as it does
    with (
        mock.patch.multiple(
            driver, library=lambda: launcher.library, primary_context=lambda gpu: c_void_p(CONTEXT)
        ),
        mock.patch.multiple(
            launch,
            compiled_launcher=lambda: launcher,
            _launcher=functools.cache(launch._launcher.__wrapped__),
            USES_GRAPHS=True,
        ),
    ):
        try:
            yield stand_in
        finally:
            if failures:
                raise failures[0]
