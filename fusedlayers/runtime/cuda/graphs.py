"""Launches a run of kernels as one CUDA graph, once it keeps coming with the same addresses.

A caching allocator hands out the same addresses at every step of a loop over equal shapes. A graph is used
only when all of them match, so it does exactly what the single launches would. It is built node by node,
since a stream capture would make other threads' synchronisations fail.
"""

import functools
import operator
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_ulonglong, c_void_p
from typing import Any

from fusedlayers.runtime.cuda import driver
from fusedlayers.runtime.cuda.launch import KernelLaunch

ENABLED = os.environ.get("FUSEDLAYERS_GRAPHS") != "0"
MAX_GRAPHS = 1024  # for each GPU; one takes about 125 KB of its memory
_SIGHTINGS = 3
# Building a graph costs as much as five uses of it save. So after a first batch of them, only one is built
# in this many calls, and shapes that keep changing pay next to nothing.
_CALLS_PER_BUILD, _FIRST_BUILDS = 64, 128
_RELAXED_CAPTURE = 2

_Key = tuple["LaunchRun", tuple[int, ...]]


class LaunchRun:
    """A step of a plan, made of consecutive launches."""

    def __init__(self, launches: Sequence[KernelLaunch]) -> None:
        self.launches, self._graphs = launches, graphs_of(launches[0].kernel.context.value)
        self._pick = operator.itemgetter(*{place for launch in launches for place in launch.places})

    def __call__(self, tensors: list[Any], addresses: list[Any], stream: int) -> None:
        if not self._graphs.launch((self, self._pick(addresses)), addresses, c_void_p(stream)):
            for launch in self.launches:
                launch(tensors, addresses, stream)


class _Graphs:
    def __init__(self) -> None:
        self.built: dict[_Key, c_void_p] = {}  # the oldest first
        self._sightings: dict[_Key, int] = {}
        self._credit, self._lock = _FIRST_BUILDS * _CALLS_PER_BUILD, threading.Lock()

    def launch(self, key: _Key, addresses: list[Any], stream: c_void_p) -> bool:
        """Whether a graph did the work."""
        with self._lock:
            graph = self.built.get(key)
            self._credit = min(self._credit + 1, _FIRST_BUILDS * _CALLS_PER_BUILD)
            if not ((graph or self._is_frequent(key)) and _takes_graphs(stream)):
                return False
            try:
                graph = graph or self._build(key, addresses)
            except RuntimeError:  # most likely for want of memory, which single launches do not need
                return False
            driver.call("cuGraphLaunch", graph, stream, context=key[0].launches[0].kernel.context)
            return True

    def _is_frequent(self, key: _Key) -> bool:
        if len(self._sightings) >= 8 * MAX_GRAPHS:
            self._sightings.clear()
        count = self._sightings[key] = self._sightings.get(key, 0) + 1
        return count >= _SIGHTINGS and self._credit >= _CALLS_PER_BUILD and _has_context()

    def _build(self, key: _Key, addresses: list[Any]) -> c_void_p:
        del self._sightings[key]
        self._credit -= _CALLS_PER_BUILD
        with _beside_captures():
            if len(self.built) >= MAX_GRAPHS:  # one that is still running is freed when it ends
                driver.call("cuGraphExecDestroy", self.built.pop(next(iter(self.built))))
            graph, node = driver.created("cuGraphCreate", 0), None
            try:
                for launch in key[0].launches:
                    node = launch.add_to(graph, node, addresses)
                self.built[key] = driver.created("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
            finally:
                driver.call("cuGraphDestroy", graph)
        return self.built[key]


@functools.cache
def graphs_of(context: int | None) -> _Graphs:
    return _Graphs()


def _takes_graphs(stream: c_void_p) -> bool:
    """Not while it is being captured, or if that cannot be told."""
    capturing = c_int()
    return not driver.library().cuStreamIsCapturing(stream, byref(capturing)) and not capturing.value


def _has_context() -> bool:
    return bool(driver.created("cuCtxGetCurrent"))


@contextmanager
def _beside_captures() -> Iterator[None]:
    """Keeps this thread's calls from spoiling a capture in another."""
    mode = c_int(_RELAXED_CAPTURE)
    driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
