"""A finished plan, and running it on real tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedlayers.runtime.cuda import graphs
from fusedlayers.runtime.cuda.launch import KernelLaunch
from fusedlayers.runtime.host import DType, Host, Tensor

# Called with the plan's tensors and their addresses, both indexed by place, and the stream.
Step = Callable[[list[Any], list[Any], int], None]
Allocation = tuple[int, Callable[[], Tensor]]


class Part(NamedTuple):
    """Where a tensor lies within a larger allocation."""

    offset: int  # bytes
    shape: tuple[int, ...]
    dtype: DType


class PlanStage(NamedTuple):
    allocations: list[Allocation]
    parts: list[tuple[int, int, int]]  # a place, the place that it lies within, and its offset there
    step: Step | None
    releases: list[int]


def with_launch_runs(stages: list[PlanStage]) -> list[PlanStage]:
    """Joins consecutive CUDA launches into one step, which can become a graph."""
    joined = []
    for are_launches, group in itertools.groupby(stages, lambda stage: isinstance(stage.step, KernelLaunch)):
        run: list[Any] = list(group)
        if are_launches and len(run) > 1 and graphs.ENABLED:
            allocations = [allocation for stage in run for allocation in stage.allocations]
            releases = [place for stage in run for place in stage.releases]
            run = [PlanStage(allocations, [], graphs.LaunchRun([stage.step for stage in run]), releases)]
        joined += run
    return joined


class Plan(NamedTuple):
    host: Host
    stages: list[PlanStage]
    created: list[None]  # one for each place after the inputs
    results: list[int]
    # For each result that was bundled, and so comes as None: its index, and where it lies in the last one.
    bundled: tuple[tuple[int, Part], ...]

    def run(self, inputs: Sequence[Tensor | None], input_addresses: list[Any]) -> list[Any]:
        """`inputs` must have the layouts that were planned for."""
        tensors = [None, *inputs, *self.created]
        addresses: list[Any] = [None, *input_addresses, *self.created]
        stream = self.host.stream()
        for allocations, parts, step, releases in self.stages:
            for place, allocate in allocations:
                tensors[place] = tensor = allocate()
                addresses[place] = tensor.data_ptr()
            for place, whole, offset in parts:
                addresses[place] = addresses[whole] + offset
            if step is not None:
                step(tensors, addresses, stream)
            for place in releases:
                tensors[place] = None
        return [tensors[place] for place in self.results]
