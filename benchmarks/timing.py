"""The two clocks, and the measured limits of the GPU and the host."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Step = Callable[[], object]
SECONDS = 0.5  # shorter bursts stay under the card's power limit, and so run faster than real work


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _seconds(step: Step, calls: int) -> float:
    step()  # refills the caches that the previous variant emptied
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def _sustained_seconds(step: Step) -> float:
    """Of a call, over at least `SECONDS` that follow as long a warm-up."""
    calls, warm = 3, 0.0
    while True:
        seconds = _seconds(step, calls)
        if warm >= SECONDS and calls * seconds >= SECONDS:
            return seconds
        warm += calls * seconds
        next_seconds = SECONDS if warm >= SECONDS else SECONDS - warm
        calls = max(3, round(1.1 * next_seconds / seconds))


def wall_times(steps: Mapping[str, Step]) -> dict[str, float]:
    """Microseconds of a call in a sustained run between two synchronisations, one variant after another."""
    return {name: 1e6 * _sustained_seconds(step) for name, step in steps.items()}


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
    return wall_times({name: _captured(step) for name, step in steps.items()})


class Limits(NamedTuple):
    flops: float  # of a large matrix product on random data
    bytes_per_second: float  # read and written by a large copy, outside a graph


def _least_seconds(step: Step) -> float:
    return min(_seconds(step, 3) for _ in range(5))


def add_microseconds(device: str) -> float:
    """The host's cost of `x + x`, by which the speeds of hosts can be compared."""
    x = torch.ones(8, device=device)
    return 1e6 * min(_seconds(lambda: x + x, 300) for _ in range(3))


def limits(dtype: torch.dtype) -> Limits:
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=dtype)
    flops = 2 * 8192**3 / _least_seconds(lambda: torch.mm(left, right))
    source, target = torch.randn(2, 2**29, device="cuda", dtype=dtype)
    return Limits(flops, 2 * source.nbytes / _least_seconds(lambda: target.copy_(source)))
