"""Compiles kernels side by side, and says so when that takes a while.

Planning only requests kernels. The first step that needs one starts them all. Much of Triton's compiler is
Python, so threads would wait for each other. Forked processes fill its cache on disk instead; they never use
the GPU, and whatever they fail to compile is compiled here.
"""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

_QUIET_SECONDS = 2
_LONGEST_SECONDS = 120  # a worker that inherited a held lock would wait for ever
_INDEX_BYTES, _MOST_INDICES = 4, 1024  # as many as the smallest pipe holds
_log = logging.getLogger("fusedlayers")
_requested: list["Compilation"] = []
_one_batch_at_a_time = threading.Lock()


class _NotOnDiskError(Exception):
    pass


def _refuse_to_compile(*arguments: Any) -> NoReturn:
    raise _NotOnDiskError


class Compilation:
    """Creating it requests the kernel that `build` makes of `source`."""

    def __init__(self, source: Any, build: Callable[[Any], Any]) -> None:
        self._source, self._build, self._kernel = source, build, None
        _requested.append(self)

    def result(self) -> Any:
        if _requested or self._kernel is None:
            with _one_batch_at_a_time:
                batch = [_requested.pop(0) for _ in range(len(_requested))]
                _compile([compilation for compilation in batch if not compilation.load()])
                self.build()
        return self._kernel

    def build(self) -> None:
        self._kernel = self._kernel or self._build(self._source)

    def load(self) -> bool:
        """Whether the kernel was in the cache."""
        self._source.make_ir = _refuse_to_compile
        with contextlib.suppress(Exception):  # any other error matters only to a plan that needs this kernel
            self.build()
        del self._source.make_ir
        return self._kernel is not None


def _compile(batch: Sequence[Compilation]) -> None:
    start, on_terminal, is_shown = time.monotonic(), sys.stderr is not None and sys.stderr.isatty(), False
    for done, _ in enumerate(_in_processes(batch[:_MOST_INDICES]), 1):
        if time.monotonic() - start < _QUIET_SECONDS:
            continue
        if on_terminal:
            print(f"\rfusedlayers: compiling kernels, {done} of {len(batch)}", end="", file=sys.stderr)
        elif not is_shown:
            _log.info("compiling %d kernels, which Triton keeps on disk for later runs", len(batch))
        is_shown = True
    if is_shown and on_terminal:
        print(file=sys.stderr)
    elif is_shown:
        _log.info("compiled %d kernels in %.1f s", len(batch), time.monotonic() - start)


def _in_processes(batch: Sequence[Compilation]) -> Iterator[None]:
    """Yields as each kernel is finished. A daemonic process, such as a pool's worker, may fork too."""
    if len(batch) < 2 or not hasattr(os, "sched_getaffinity"):  # only Linux forks safely
        return
    (to_do, to_do_end), (finished, finished_end) = os.pipe(), os.pipe()
    os.write(to_do_end, b"".join(index.to_bytes(_INDEX_BYTES) for index in range(len(batch))))
    os.close(to_do_end)
    workers = []
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):  # short of memory
            for _ in range(min(len(batch), len(os.sched_getaffinity(0)))):
                workers.append(os.fork() or _work(batch, to_do, finished_end))
        os.close(finished_end)
        while index := os.read(finished, _INDEX_BYTES):
            batch[int.from_bytes(index)].load()
            yield
    finally:
        os.close(to_do)
        os.close(finished)
        for worker in workers:
            with contextlib.suppress(OSError):
                os.kill(worker, signal.SIGKILL)
                os.waitpid(worker, 0)


def _work(batch: Sequence[Compilation], to_do: int, finished: int) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage may own things on the GPU
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        while index := os.read(to_do, _INDEX_BYTES):
            signal.alarm(_LONGEST_SECONDS)
            with contextlib.suppress(Exception):
                batch[int.from_bytes(index)].build()
            os.write(finished, index)
    finally:
        os._exit(0)
