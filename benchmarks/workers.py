"""Prepares measurements side by side, each in a process of its own, and then takes them one at a time."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

Figures = dict[str, Any]
_MEASURING_SECONDS = 180  # a process that is silent for this long has hung


class Task(NamedTuple):
    """`work` yields once when it is prepared. It then has the machine to itself, and yields its figures."""

    name: str
    variant: str
    work: Callable[[], Iterator[Figures]]
    cost: int = 0  # the rank of its preparation's length


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _serve(work: Callable[[], Iterator[Figures]], niceness: int, parent: Connection) -> None:
    os.setpgid(0, 0)  # so that its compilers' processes end with it
    os.nice(niceness)
    try:
        figures = work()
        parent.send(next(figures))
        parent.recv()
        for found in figures:
            parent.send(found)
        parent.send(None)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        parent.send({"error": f"{type(error).__name__}: {first_line}"[:300]})


class _Worker:
    def __init__(self, task: Task, niceness: int) -> None:
        context = multiprocessing.get_context("forkserver")
        # Only modules that are known to leave CUDA alone: a process that has started it cannot fork.
        context.set_forkserver_preload(["benchmarks.measure", "torch._dynamo"])
        self.task, self.is_ready = task, False
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(task.work, niceness, theirs))
        self._process.start()
        theirs.close()

    def receive(self, seconds: float) -> Figures | None:
        if not self.connection.poll(seconds):
            return {"error": "it missed its deadline"}
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            return {"error": f"its process ended with code {self._process.exitcode}"}

    def measure(self) -> Iterator[Figures]:
        with contextlib.suppress(OSError):  # `receive` reports a process that has died
            self.connection.send("go")
        while (figures := self.receive(_MEASURING_SECONDS)) is not None:
            yield figures
            if "error" in figures:
                break

    def stop(self) -> None:
        """By force: a process's clean-up would run beside the next one's timing."""
        if not self.connection.closed:
            self.connection.close()
            assert self._process.pid
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()


def _prepare(workers: Sequence[_Worker], deadline: float) -> Iterator[tuple[Task, Figures]]:
    start, waiting = time.monotonic(), list(workers)
    while waiting:
        heard = wait([worker.connection for worker in waiting], max(0, start + deadline - time.monotonic()))
        for worker in [worker for worker in waiting if not heard or worker.connection in heard]:
            waiting.remove(worker)
            figures = worker.receive(0) or {}
            worker.is_ready = "error" not in figures
            if worker.is_ready:
                figures["prepared_seconds"] = time.monotonic() - start
            else:
                worker.stop()
            yield worker.task, figures


def run(tasks: Sequence[Task], parallel: int, deadline: float) -> Iterator[tuple[Task, Figures]]:
    """Figures as they come. A task that fails, or takes over `deadline` seconds to prepare, gives an `error`.

    Each `parallel` tasks in the order given are prepared at once, and then measured.
    """
    for first in range(0, len(tasks), parallel):
        group, workers = tasks[first : first + parallel], []
        longest = max(task.cost for task in group)
        try:
            for task in group:  # the longest set the group's time, so the others give way to them
                workers.append(_Worker(task, min(10, 2 * (longest - task.cost))))
            yield from _prepare(workers, deadline)
            for worker in workers:
                if worker.is_ready:
                    yield from ((worker.task, figures) for figures in worker.measure())
                worker.stop()
        finally:
            for worker in workers:
                worker.stop()
