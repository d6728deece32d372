"""Launches consecutive kernels of a plan with one call into `launch.c`.

That code works out each argument from the call's values. From a run's second call on it launches one CUDA
graph, and updates only the nodes whose arguments have changed. A few executable copies of the graph each keep
their arguments, so that a token count that comes again needs few updates. The graph is built node by node,
since a stream capture would make other threads' synchronisations fail.
"""

import ctypes
import functools
import os
import shlex
import struct
import subprocess
import tempfile
import threading
import weakref
from array import array
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from fusedlayers.runtime.cuda import driver

USES_GRAPHS = os.environ.get("FUSEDLAYERS_GRAPHS") != "0"
MOST_EXECUTABLES = 8
_LEAST_GRAPH_NODES = 4

_DRIVER_FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuStreamIsCapturing",
    "cuThreadExchangeStreamCaptureMode",
    "cuTensorMapEncodeTiled",
    "cuLaunchKernel",
    "cuGraphCreate",
    "cuGraphAddKernelNode",
    "cuGraphInstantiateWithFlags",
    "cuGraphExecKernelNodeSetParams",
    "cuGraphLaunch",
    "cuGraphExecDestroy",
    "cuGraphDestroy",
)
MAP_BYTES = 128
# CUtensorMapDataType, and bytes
_MAP_DTYPES = {"float8_e4m3fn": (0, 1), "float16": (6, 2), "float32": (7, 4), "bfloat16": (9, 2)}


class Term(NamedTuple):
    """`values[address] + values[size] + constant`. The first value is zero; addresses count from the end."""

    address: int
    size: int
    constant: int


# A kernel's arguments refer to the slots and the sizes of its step by index.


class Address(NamedTuple):
    slot: int


class Integer(NamedTuple):
    size: int
    bytes: int


class Float(NamedTuple):
    value: float


class TensorMap(NamedTuple):
    """Describes a contiguous matrix to the TMA."""

    slot: int
    rows: int
    columns: int
    dtype: str
    box: tuple[int, int]
    swizzle: int  # a CUtensorMapSwizzle


Argument = Address | Integer | Float | TensorMap


def size_of(argument: Argument) -> int:
    if isinstance(argument, Integer):
        return argument.bytes
    return {Address: 8, Float: 4, TensorMap: MAP_BYTES}[type(argument)]


class KernelLaunch(NamedTuple):
    """Its grid is the first size of its step."""

    gpu: int
    function: int
    threads: int
    shared_bytes: int
    arguments: Sequence[Argument]


@functools.cache
def compiled_launcher() -> ctypes.CDLL:
    """Raises OSError if no C compiler works. Compiling takes a tenth of a second."""
    with tempfile.TemporaryDirectory() as folder:
        target, compiler = Path(folder, "launch.so"), shlex.split(os.environ.get("CC", "cc"))
        flags = ["-O2", "-shared", "-fPIC", "-nostdlib", "-fno-stack-protector", "-o", str(target)]
        source = str(Path(__file__).with_suffix(".c"))
        built = subprocess.run([*compiler, *flags, source], capture_output=True, text=True, check=False)
        if built.returncode:
            raise OSError(f"{compiler[0]} failed: {built.stderr.strip()}")
        launcher = ctypes.CDLL(str(target))
    launcher.replay.argtypes = [c_void_p, c_char_p, c_int64, c_void_p]
    launcher.release.argtypes = [c_void_p]
    return launcher


@functools.cache
def _launcher() -> ctypes.CDLL:
    launcher = compiled_launcher()
    table = (c_void_p * len(_DRIVER_FUNCTIONS)).in_dll(launcher, "driver")
    table[:] = [ctypes.cast(getattr(driver.library(), name), c_void_p).value for name in _DRIVER_FUNCTIONS]
    return launcher


def _start(table: array) -> int:
    return table.buffer_info()[0]


class LaunchRun:
    """An action of a plan. Each launch comes with the terms of its step's slots and sizes."""

    def __init__(self, launches: Sequence[tuple[KernelLaunch, Sequence[Any], Sequence[Term]]]) -> None:
        arguments = [argument for launch, _, _ in launches for argument in launch.arguments]
        map_count = sum(isinstance(argument, TensorMap) for argument in arguments)
        bound = array("q", bytes(8 * (len(launches) + len(arguments) + 2 * map_count)))
        pointers = array("q", bytes(8 * len(arguments)))
        encoded = array("q", bytes(MAP_BYTES * (map_count + 1)))
        first_encoded = -(-_start(encoded) // MAP_BYTES) * MAP_BYTES

        terms: list[Term] = []
        maps: list[tuple[int, ...]] = []
        described, position = array("q"), 0
        for launch, addresses, sizes in launches:
            first_term, first_map, first_pointer = len(terms), len(maps), _start(pointers) + 8 * position
            terms.append(sizes[0])
            for argument in launch.arguments:
                # A narrower argument is read from the low bytes of its value.
                pointers[position] = _start(bound) + 8 * len(terms)
                if isinstance(argument, Address):
                    terms.append(addresses[argument.slot])
                elif isinstance(argument, Integer):
                    terms.append(sizes[argument.size])
                elif isinstance(argument, Float):
                    terms.append(Term(0, 0, struct.unpack("I", struct.pack("f", argument.value))[0]))
                else:
                    pointers[position] = first_encoded + MAP_BYTES * len(maps)
                    layout = (*_MAP_DTYPES[argument.dtype], *argument.box, argument.swizzle)
                    maps.append((pointers[position], *range(len(terms), len(terms) + 3), *layout))
                    terms += [addresses[argument.slot], sizes[argument.rows], sizes[argument.columns]]
                position += 1
            kernel = launch.function, launch.threads, launch.shared_bytes, first_pointer
            described.extend((*kernel, first_term, len(terms), first_map, len(maps), 0))

        term_table, map_table = (
            array("q", [field for row in rows for field in row]) for rows in (terms, maps)
        )
        calls_before_graph = 1 if USES_GRAPHS and len(launches) >= _LEAST_GRAPH_NODES else -1
        tables = described, term_table, bound, map_table
        context = driver.primary_context(launches[0][0].gpu).value or 0
        bound_in = [array("q", bound) for _ in range(MOST_EXECUTABLES)]
        executables = array("q", [field for values in bound_in for field in (0, _start(values), 0)])
        graphs = calls_before_graph, _start(executables), MOST_EXECUTABLES
        run = array("q", [context, len(launches), *map(_start, tables), *graphs, 0, 0, 0, 0])
        self._memory = (*tables, pointers, encoded, bound_in)
        self._fields, self._run, self._lock = run, _start(run), threading.Lock()
        self._replay = _launcher().replay
        weakref.finalize(self, _release, _launcher(), run, executables).atexit = False

    @property
    def executable_count(self) -> int:
        return self._fields[-4]

    def __call__(self, tensors: list[Any], values: list[int], stream: int) -> None:
        packed = struct.pack(f"{len(values)}q", *values)
        with self._lock:
            status = self._replay(self._run, packed, len(values), stream)
        if status:
            driver.check("a kernel launch", status)


def _release(launcher: ctypes.CDLL, run: array, executables: array) -> None:
    """It takes `executables` to keep them alive until now."""
    launcher.release(_start(run))
