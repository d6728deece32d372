"""Times a job's first step from an empty kernel cache, and looks for stalls in the steps after it."""

import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator

import torch

from benchmarks import timing
from benchmarks.job_variants import FUSED, JobVariant, Options
from benchmarks.jobs import Batch, Batches, Job
from benchmarks.workers import Figures, cores

_LATER_STEPS = 300


def changing_batches(source: Batches) -> Iterator[Batch]:
    """Every tenth is cut to a random size, as the last of an epoch or a small request is."""
    job, sizes = source.job, random.Random(0)
    for number, batch in enumerate(itertools.chain.from_iterable(source.rounds(0)), 1):
        size = job.batch if number % 10 else sizes.randint(1, job.batch)
        batch = {name: tensor[:size] for name, tensor in batch.items()}
        if job.is_text:
            length = int(batch["attention_mask"].sum(1).max())
            batch |= {name: ids[:, :length].contiguous() for name, ids in batch.items() if ids.dim() == 2}
        yield batch


def _seconds(run: JobVariant, batch: Batch) -> float:
    timing.synchronize()
    start = time.perf_counter()
    run.step(batch)
    timing.synchronize()
    return time.perf_counter() - start


def measure(job: Job, options: Options) -> Iterator[Figures]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        run = JobVariant(job, FUSED, options)
        batches = changing_batches(run.batches)
        first = next(batches)
        yield {"cores": cores()}

        start = time.perf_counter()
        run.convert()
        _seconds(run, first)
        yield {"first_seconds": time.perf_counter() - start}
        later = [1e3 * _seconds(run, batch) for batch in itertools.islice(batches, _LATER_STEPS)]
        yield {
            "worst_ms": max(later),
            "worst_step": 2 + later.index(max(later)),
            "median_ms": statistics.median(later),
            "later_steps": len(later),
        }
