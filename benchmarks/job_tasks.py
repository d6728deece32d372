"""Lists the measurements of whole models: each job, application and cold start, in each variant."""

import functools
from collections.abc import Collection

from benchmarks import cold_start, job_runs
from benchmarks.apps import APPS
from benchmarks.job_variants import COMPILED, EAGER, FUSED, FUSED_COMPILED, GRAPHED, VARIANTS, Options
from benchmarks.jobs import JOBS, Job
from benchmarks.workers import Task

COMPILING = (COMPILED, FUSED_COMPILED, GRAPHED)
# Neighbours are prepared together. A graphed peer keeps its memory while it waits, and a compiled one keeps
# its activations while backward compiles, so the two stand apart.
_ORDER = (FUSED, GRAPHED, EAGER, COMPILED, FUSED_COMPILED)


def _cost(job: Job, variant: str) -> int:
    """Backward and dynamic shapes each lengthen a compilation."""
    return 1 + job.training + (job.is_text and variant != GRAPHED) if variant in COMPILING else 0


def tasks(variants: Collection[str] | None, options: Options, tiny: bool = False) -> list[Task]:
    def sized(job: Job) -> Job:
        return job.tiny() if tiny else job

    found = []
    for job in JOBS:
        for variant in VARIANTS:
            work = functools.partial(job_runs.measure, sized(job), variant, options)
            found.append(Task(f"job {job.name}", variant, work, _cost(job, variant)))
    for app in APPS:
        for variant in (FUSED, EAGER):
            work = functools.partial(app.measure, sized(app.job), variant, options)
            found.append(Task(f"app {app.name}", variant, work))
    for job in JOBS:
        found.append(
            Task(f"cold {job.name}", FUSED, functools.partial(cold_start.measure, sized(job), options))
        )
    found.sort(key=lambda task: _ORDER.index(task.variant))
    return [task for task in found if variants is None or task.variant in variants]
