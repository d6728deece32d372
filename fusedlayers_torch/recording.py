"""Records CUDA graphs without disturbing other threads, and cleans up after a recording that fails."""

import gc
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_void_p
from typing import Any

import torch

from fusedlayers.runtime.cuda import driver

# torch's generator and allocator allow one recording in a process, and each begins by waiting for the GPU.
one_at_a_time = threading.RLock()

_NON_BLOCKING = 1  # or other threads could not use the default stream during a recording
_THREAD_LOCAL = 1
# Streams are reused, since torch keeps a cuBLAS workspace for each stream that it has seen.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Recorder:
    """Its graphs share their memory, so they must be replayed one at a time.

    It has a stream to itself, because graphs from one stream also share a cuBLAS workspace.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        with one_at_a_time:
            self._stream = _idle_streams[device].pop() if _idle_streams[device] else _new_stream(device)
        self._give_back_stream = weakref.finalize(self, _idle_streams[device].append, self._stream)

    def record(self, call: Callable[[], Any]) -> tuple[Callable[[], object], Any]:
        """The function that replays `call`, and the results that each replay overwrites."""
        with one_at_a_time, _no_collection(), torch.cuda.stream(self._stream):
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()  # the allocator cannot do so during a recording, should it run short
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._graphs[0].pool() if self._graphs else None, "thread_local")
            try:
                outputs = call()
                graph.capture_end()
            except BaseException as error:
                _abandon(graph, self._stream)
                if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                    raise
                raise RuntimeError(
                    "the model could not be recorded as a CUDA graph. Neither it nor its hooks may wait for "
                    "the GPU, as .item(), .cpu() and printing a tensor do, and no other thread may call "
                    f"torch.cuda.synchronize() meanwhile. The recording failed with: {error}"
                ) from error
        self._graphs.append(graph)
        return graph.replay, outputs

    def close(self) -> None:
        """Destroy the graphs, and free their memory as far as the caller has dropped their results."""
        with one_at_a_time:
            torch.cuda.synchronize(self._device)
            while self._graphs:
                self._graphs.pop().reset()
            torch.cuda.empty_cache()
            self._give_back_stream()


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` hands out 32 streams in turn, so another thread may be working on any of them."""
    if torch.version.hip:
        return torch.cuda.Stream(device, priority=-1)  # from a second, less used set
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # gives this thread the device's context
        return torch.cuda.ExternalStream(driver.created("cuStreamCreate", _NON_BLOCKING).value, device)


def _abandon(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """torch restores its generator and allocators only if a capture ends well, so let it end an empty one."""
    if not torch.version.hip:
        _end_capture(stream)
        driver.library().cuStreamBeginCapture_v2(c_void_p(stream.cuda_stream), _THREAD_LOCAL)
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        graph.capture_end()
    if not torch.version.hip:
        _end_capture(stream)  # in case torch refused
    graph.reset()


def _end_capture(stream: torch.cuda.Stream) -> None:
    """The status is ignored: it is an error if the capture was spoilt, or if there is none."""
    captured = c_void_p()
    driver.library().cuStreamEndCapture(c_void_p(stream.cuda_stream), byref(captured))
    if captured:
        driver.library().cuGraphDestroy(captured)


@contextmanager
def _no_collection() -> Iterator[None]:
    """If the garbage collector freed another CUDA graph, that would spoil the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
