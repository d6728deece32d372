"""Measures the memory of tensors, on a GPU or on the CPU."""

import gc
import itertools
import time

import torch

from tests.support.environment import ON_GPU


def peak_and_leftover(work):
    """The most bytes that `work()` holds at once, and the bytes that it leaves allocated."""
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]  # free of the allocator's rounding
        work()
        time.sleep(0.5)  # autograd's thread lets go of the last gradients only after the caller has resumed
        after = torch.cuda.memory_stats()
        return after["requested_bytes.all.peak"] - before, after["requested_bytes.all.current"] - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    totals = list(
        itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))
    )
    return max(totals), totals[-1]
