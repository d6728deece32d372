"""Times fusedlayers and its peers in one run, and writes results.json and chart.png."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from benchmarks import chart, job_tasks, measure, report, timing, workers
from benchmarks.job_variants import FUSED, VARIANTS, Options
from benchmarks.op_workloads import OP_CELLS
from benchmarks.sweep import SWEEP_CELLS
from benchmarks.workloads import CELLS, DTYPE, Cell

_STARTED = time.monotonic()

# Names that the first release accepted, and the jobs that they now select.
_REPLACED_CELLS = {
    "BERT-base padded training": "job BERT-long tuning",
    "BERT-varying padded training": "job BERT-long tuning",
    "BERT-base padded inference": "job BERT-base embedding",
}


def _variants(text: str) -> list[str]:
    if unknown := set(text.split(",")).difference(VARIANTS):
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not among {', '.join(VARIANTS)}")
    return text.split(",")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        help="run only what has all of these words in its name; a,b means a or b. "
        "The kinds are job, app, cold, layer, expert, op and sweep",
    )
    add("--output", type=Path, help="folder to write to (default: benchmarks/results)")
    add("--jobs", type=int, help="processes that compile at once; each holds GPU memory")
    add("--variants", type=_variants, help=f"time only these, of {','.join(VARIANTS)}")
    add("--profile", action="store_true", help="write the top kernels and host functions to profile.txt")
    add(
        "--deadline",
        type=float,
        default=400,
        help="seconds that a process may take to compile (default: 400)",
    )
    add("--tiny", action="store_true", help="try job, app and cold on tiny models; this needs no GPU")
    return parser


def _say(name: str, news: str) -> None:
    print(f"[{time.monotonic() - _STARTED:4.0f} s] {name}: {news}", file=sys.stderr, flush=True)


def _save(results: dict[str, Any], folder: Path) -> None:
    """Whole or not at all, since the run may be cut off."""
    draft = folder / "results.tmp"
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(folder / "results.json")


def _move_profiles(name: str, figures: workers.Figures, folder: Path) -> None:
    for key in ("host_profile", "gpu_profile"):
        if key in figures:
            with (folder / "profile.txt").open("a") as profiles:
                profiles.write(f"{name}\n{figures.pop(key)}\n\n")


def _processes_that_fit(device: str) -> int:
    if device == "cpu":
        return workers.cores()
    gibibytes = torch.cuda.get_device_properties().total_memory // 2**30
    return max(1, min(2 * workers.cores(), (gibibytes - 16) // 4))


def _run_models(tasks: list[workers.Task], parallel: int, arguments: Any, results: dict[str, Any]) -> bool:
    """Whether all went well. Cold starts come last, since they take longest to measure."""
    passed = True
    cold = [task for task in tasks if task.name.startswith("cold ")]
    for group in ([task for task in tasks if task not in cold], cold):
        for task, figures in workers.run(group, parallel, arguments.deadline):
            name = f"{task.name}, {task.variant}"
            _move_profiles(name, figures, arguments.output)
            results["models"].setdefault(task.name, {}).setdefault(task.variant, {}).update(figures)
            _save(results, arguments.output)
            passed &= "error" not in figures
            if figures.keys() & {"error", "prepared_seconds", "ms", "first_seconds"}:
                _say(
                    name,
                    json.dumps(json.loads(json.dumps(figures), parse_float=lambda x: round(float(x), 2))),
                )
    return passed


def _run_cells(cells: list[measure.AnyCell], arguments: Any, results: dict[str, Any]) -> bool:
    parallel, passed = arguments.jobs or 1, True
    limits = timing.limits(DTYPE)
    results |= {"peak_tflops": limits.flops / 1e12, "peak_terabytes": limits.bytes_per_second / 1e12}
    results["add_microseconds"] = timing.add_microseconds("cuda")
    torch.cuda.empty_cache()
    work = functools.partial(
        measure.measure, peers=arguments.variants, limits=limits, profile=arguments.profile
    )
    tasks = [workers.Task(cell.name, FUSED, functools.partial(work, cell)) for cell in cells]
    for task, figures in workers.run(tasks, parallel, arguments.deadline):
        _move_profiles(task.name, figures, arguments.output)
        if "error" in figures:
            passed = False
            _say(task.name, f"FAILED: {figures['error']}")
        elif "cell" in figures:
            results["cells"].append(figures)
            _save(results, arguments.output)
            _say(
                task.name,
                f"{figures['ratio']:.2f}x {figures['fastest_peer']}" if figures["ratio"] else "done",
            )
    return passed


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A compilation is mostly one thread of Python, with bursts of kernels: several can share the cores.
    threads = max(1, workers.cores() // 4)
    options = Options(device, 0.02 if arguments.tiny else timing.SECONDS, arguments.profile, threads)

    def is_wanted(name: str) -> bool:
        return all(set(words.split(",")) & set(name.split()) for words in arguments.words)

    def is_layer(cell: measure.AnyCell) -> bool:
        return isinstance(cell, Cell) and not cell.against_expert

    every_cell: list[measure.AnyCell] = [] if arguments.tiny else [*CELLS, *OP_CELLS, *SWEEP_CELLS]
    every_task = job_tasks.tasks(arguments.variants, options, arguments.tiny)
    cells = [cell for cell in every_cell if is_wanted("layer " * is_layer(cell) + cell.name)]
    tasks = [task for task in every_task if is_wanted(task.name)]
    if not cells and not tasks:
        successors = tuple(job for cell, job in _REPLACED_CELLS.items() if is_wanted(cell))
        tasks = [task for task in every_task if task.name.startswith(successors)]
    if not cells and not tasks:
        names = dict.fromkeys([task.name for task in every_task] + [cell.name for cell in every_cell])
        parser.error(f"no cell has all of those words. The cells are: {', '.join(names)}")
    if device == "cpu" and not arguments.tiny:
        parser.exit(
            1, "The benchmark needs a GPU. `python -m fusedlayers_torch` checks the kernels without one.\n"
        )
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.deadline <= 0:
        parser.error("--deadline must be positive")
    if (arguments.jobs or 1) > 1:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each cell starts a pool of its own
    arguments.output = arguments.output or Path(
        tempfile.mkdtemp() if arguments.tiny else "benchmarks/results"
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "profile.txt").unlink(missing_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are stopped

    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    results: dict[str, Any] = {"card": card + ", tiny models" * arguments.tiny, "models": {}, "cells": []}
    for package in report.PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            results[package] = version(package)
    _say("starting", f"{len(tasks)} runs of models and {len(cells)} cells, into {arguments.output}")
    passed = not tasks or _run_models(
        tasks, arguments.jobs or _processes_that_fit(device), arguments, results
    )
    passed &= not cells or _run_cells(cells, arguments, results)

    if (profiles := arguments.output / "profile.txt").exists():
        print(profiles.read_text())
    print(report.tables(results))
    if importlib.util.find_spec("matplotlib"):
        chart.draw_chart(results, arguments.output / "chart.png")
    else:
        print("\nNo chart was drawn: pip install matplotlib")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
