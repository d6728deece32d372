"""Profiles the TileLang kernels of the benchmark's training cells, each against the bandwidth of a copy."""

import statistics
import sys
from typing import Any
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import timing
from benchmarks.markdown import markdown
from benchmarks.op_workloads import ON_TILELANG, OP_CELLS, OpWorkload
from benchmarks.workloads import DTYPE, Variant
from fusedlayers.backends.tilelang.launch import Kernel
from fusedlayers.runtime.planner import Planner

_CALLS = 20
_SMALL = 2**25  # bytes; below this, a kernel's time is mostly latency


def _launched(variant: Variant) -> list[tuple[str, int]]:
    """Each kernel that the variant's first call runs, with the bytes of its tensors.

    They are noted as they run, since an op's backward is planned before the next op's forward.
    """
    found, launch = [], Kernel.launch

    def launch_and_note(kernel: Kernel, plan: Planner, *arguments: Any) -> None:
        launch(kernel, plan, *arguments)
        size = sum(plan.bytes(slot) for slot in plan.steps[-1].slots if slot)
        plan.add(lambda: lambda *_: found.append((kernel.name, size)), ())

    with mock.patch.object(Kernel, "launch", launch_and_note):
        variant()
    return list(found)


def _microseconds(variant: Variant, names: list[str]) -> list[float]:
    """The median time of each kernel, in a loop over the whole op."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_CALLS):
            variant()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    if [event.name.removesuffix("_kernel") for event in events] != names * _CALLS:
        raise RuntimeError(f"the profile does not list the kernels that were launched: {names}")
    times = [event.time_range.elapsed_us() for event in events]
    return [statistics.median(times[index :: len(names)]) for index in range(len(names))]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This profile needs a GPU.")
    bandwidth = timing.limits(DTYPE).bytes_per_second
    rows = []
    for cell in OP_CELLS:
        variant = OpWorkload(cell).variants.get(ON_TILELANG) if cell.training else None
        if variant is None:
            continue
        launched = _launched(variant)
        times, small = _microseconds(variant, [name for name, _ in launched]), []
        for (name, size), time in zip(launched, times, strict=True):
            if size < _SMALL:
                small.append(time)
            else:
                rows.append(
                    [
                        cell.label,
                        name,
                        f"{size / 1e6:.0f}",
                        f"{time:.1f}",
                        f"{size / time * 1e6 / bandwidth:.0%}",
                    ]
                )
        if small:
            rows.append([cell.label, f"{len(small)} small", "", f"{sum(small):.1f}", ""])
    print(f"{torch.cuda.get_device_name()}, copy at {bandwidth / 1e12:.2f} TB/s\n")
    print(markdown(["op", "kernel", "MB", "µs", "of copy"], rows))


if __name__ == "__main__":
    main()
