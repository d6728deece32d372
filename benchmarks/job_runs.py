"""Times one variant of a whole job."""

import gc
import itertools
import math
import time
from collections.abc import Iterator

import torch

from benchmarks import profiling, timing
from benchmarks.job_variants import GRAPHED, OUR_VARIANTS, JobVariant, Options
from benchmarks.jobs import Batch, Job
from benchmarks.workers import Figures

_WINDOWS = 2
# The first round's number in each phase, so that no phase sees another's batches.
_PREPARING, _MEMORY, _PROFILING, _TIMING = 0, 10, 20, 30


def _round_seconds(run: JobVariant, batches: list[Batch]) -> float:
    timing.synchronize()
    start = time.perf_counter()
    for batch in batches:
        out = run.step(batch)
    timing.synchronize()
    seconds = time.perf_counter() - start
    if not out.isfinite().all():
        raise RuntimeError("the output is no longer finite")
    return seconds


def _window_milliseconds(run: JobVariant, rounds: Iterator[list[Batch]]) -> float:
    """Of a step, over as many whole rounds as fill the window."""
    seconds = [_round_seconds(run, next(rounds))]
    while sum(seconds) < run.options.seconds:
        seconds.append(_round_seconds(run, next(rounds)))
    return 1e3 * sum(seconds) / (len(seconds) * run.job.steps)


def _sustained_milliseconds(run: JobVariant) -> list[float]:
    rounds = run.batches.rounds(_TIMING)
    per_window = math.ceil(run.options.seconds / _round_seconds(run, next(rounds)))
    # Made ahead, since the GPU would cool while they are made.
    rounds = itertools.chain(list(itertools.islice(rounds, (1 + _WINDOWS) * (1 + per_window))), rounds)
    return [_window_milliseconds(run, rounds) for _ in range(1 + _WINDOWS)][1:]


def _memory(run: JobVariant) -> Figures:
    """With the weights and the optimiser's state, and without the batches."""
    torch.cuda.empty_cache()
    batches = next(run.batches.rounds(_MEMORY))
    inputs = sum(tensor.nbytes for batch in batches for tensor in batch.values())
    torch.cuda.reset_peak_memory_stats()
    _round_seconds(run, batches)
    return {
        "peak_mib": (torch.cuda.max_memory_allocated() - inputs) / 2**20,
        "reserved_mib": (torch.cuda.max_memory_reserved() - inputs) / 2**20,
    }


def prepared(job: Job, variant: str, options: Options) -> tuple[JobVariant, Figures]:
    """Checked, run on enough shapes to compile what it needs, and with its cached memory given back."""
    torch.set_num_threads(1)
    run = JobVariant(job, variant, options)
    back_ends = run.convert_and_check()
    torch.cuda.empty_cache()
    # A peer needs few steps, and they would disturb the compilers' tuning in the other processes.
    steps = 4 if not job.is_text else 2 * job.steps if variant in OUR_VARIANTS else job.steps
    batches = itertools.chain.from_iterable(run.batches.rounds(_PREPARING))
    _round_seconds(run, list(itertools.islice(batches, steps)))
    del batches
    gc.collect()
    torch.cuda.empty_cache()
    return run, {"back_ends": back_ends} if back_ends else {}


def measure(job: Job, variant: str, options: Options) -> Iterator[Figures]:
    run, figures = prepared(job, variant, options)
    counters = torch._dynamo.utils.counters
    if variant == GRAPHED:
        figures["graph_skips"] = counters["inductor"]["cudagraph_skips"]
    yield figures | {"compiled_graphs": counters["stats"]["unique_graphs"]}

    add_microseconds = timing.add_microseconds(options.device)
    windows = _sustained_milliseconds(run)
    yield {"ms": min(windows), "windows_ms": windows, "add_microseconds": add_microseconds}
    if options.device == "cuda":
        yield _memory(run)
    if variant in OUR_VARIANTS:
        rounds = run.batches.rounds(_PROFILING)
        if options.profile:
            yield {"host_profile": profiling.host_table(run.step, next(rounds))}
        # Last, since the host stays slower once the GPU has been traced.
        kernels = profiling.kernels(run.step, next(rounds), options.device)
        if kernels:
            yield {"gpu_busy_ms": profiling.busy_milliseconds(kernels) / job.steps}
        if options.profile:
            yield {"gpu_profile": profiling.kernel_table(kernels, job.steps)}
