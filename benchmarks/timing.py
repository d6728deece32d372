"""The two clocks, and the hardware's measured limits."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Step = Callable[[], object]
_ROUNDS = 7


def _seconds(step: Step, calls: int) -> float:
    step()  # refills the caches that the previous variant emptied
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def wall_times(steps: Mapping[str, Step], round_seconds: float = 0.07) -> dict[str, float]:
    """Median microseconds of a call between two synchronisations, with the variants interleaved."""
    calls = {name: max(3, round(round_seconds / _seconds(step, 3))) for name, step in steps.items()}
    rounds = [{name: _seconds(step, calls[name]) for name, step in steps.items()} for _ in range(_ROUNDS)]
    return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in steps}


def _captured(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def gpu_times(steps: Mapping[str, Step]) -> dict[str, float]:
    """As `wall_times`, for replays of a CUDA graph, which leave the host out."""
    return wall_times({name: _captured(step) for name, step in steps.items()}, 0.02)


class Limits(NamedTuple):
    flops: float  # of a large matrix product on random data
    bytes_per_second: float  # read and written by a large copy, outside a graph


def _least_seconds(step: Step) -> float:
    return min(_seconds(step, 3) for _ in range(5))


def limits(dtype: torch.dtype) -> Limits:
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=dtype)
    flops = 2 * 8192**3 / _least_seconds(lambda: torch.mm(left, right))
    source, target = torch.randn(2, 2**29, device="cuda", dtype=dtype)
    return Limits(flops, 2 * source.nbytes / _least_seconds(lambda: target.copy_(source)))
