"""Compiles kernels side by side, and says so when that takes a while.

Planning only requests kernels. The first step that needs one starts them all.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

_QUIET_SECONDS = 2
_log = logging.getLogger("fusedlayers")
_requested: list[tuple[Future[Any], Callable[[], Any]]] = []
_one_batch_at_a_time = threading.Lock()


def request(build: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    _requested.append((future, build))
    return future


def result(future: Future[Any]) -> Any:
    if _requested or not future.done():
        with _one_batch_at_a_time:
            _compile([_requested.pop(0) for _ in range(len(_requested))])
    return future.result()


def _fulfil(future: Future[Any], build: Callable[[], Any]) -> None:
    try:
        future.set_result(build())
    except Exception as error:  # it matters only to a plan that needs this kernel
        future.set_exception(error)


def _compile(batch: list[tuple[Future[Any], Callable[[], Any]]]) -> None:
    start, on_terminal, is_shown = time.monotonic(), sys.stderr is not None and sys.stderr.isatty(), False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for done, _ in enumerate(as_completed([pool.submit(_fulfil, *job) for job in batch]), 1):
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
