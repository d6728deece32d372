"""Finds where a step's time goes, on the GPU and on the host."""

import cProfile
import operator
import pstats
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import timing
from benchmarks.jobs import Batch

_CALLS = 20  # of a layer or an op, in one profile
_ROWS = 25


class Kernel(NamedTuple):
    """Or a copy. Times are in nanoseconds."""

    start: int
    end: int
    name: str


def kernels(step: Callable[[Any], object], batches: Sequence[Any], device: str) -> list[Kernel]:
    timing.synchronize()
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with warnings.catch_warnings(action="ignore"), profile(activities=[activity]) as traced:
        for batch in batches:
            step(batch)
        timing.synchronize()
    recorder: Any = traced.profiler
    return [
        Kernel(event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in recorder.kineto_results.events()  # `traced.events()` takes seconds to build its tree
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]


def busy_milliseconds(found: Sequence[Kernel]) -> float:
    """The time in which at least one of them ran."""
    busy = latest = 0
    for start, end, _ in sorted(found):
        busy += max(0, end - max(start, latest))
        latest = max(latest, end)
    return busy / 1e6


def _table(heading: str, rows: list[tuple[float, float, str]], add_up: bool = True) -> str:
    lines = [f"{time:9.1f} {count:7.1f}  {name[:100]}" for time, count, name in sorted(rows)[::-1][:_ROWS]]
    total = f"{sum(row[0] for row in rows):9.1f} {sum(row[1] for row in rows):7.1f}  all"
    return "\n".join([f"  us/step n/step   {heading}", *[total] * add_up, *lines])


def kernel_table(found: Sequence[Kernel], steps: int) -> str:
    times = defaultdict(list)
    for start, end, name in found:
        times[name.removeprefix("void ").replace("at::native::", "")].append((end - start) / 1e3)
    return _table(
        "GPU kernel", [(sum(each) / steps, len(each) / steps, name) for name, each in times.items()]
    )


def kernel_table_of(step: timing.Step) -> str:
    """For a layer or an op, whose input is the same at each call."""
    return kernel_table(kernels(operator.call, [step] * _CALLS, "cuda"), _CALLS)


def host_table(step: Callable[[Batch], object], batches: Sequence[Batch]) -> str:
    """Functions by their own time, and then with their callees'. The profiler slows Python code."""
    # Backward would otherwise run in a thread that the profiler does not see.
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profiler:
        for batch in batches:
            step(batch)
    own, whole, steps = [], [], len(batches)
    statistics: Any = pstats.Stats(profiler)
    for (path, line, function), (_, calls, alone, with_callees, _) in statistics.stats.items():
        name = f"{'/'.join(Path(path).parts[-2:])}:{line} {function}" if line else function
        own.append((1e6 * alone / steps, calls / steps, name))
        whole.append((1e6 * with_callees / steps, calls / steps, name))
    return f"{_table('host function, alone', own)}\n{_table('host function, with callees', whole, False)}"
