"""Times fusedlayers and its peers in one run, and writes results.json and chart.png."""

import argparse
import importlib.util
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import measure, report, timing
from benchmarks.op_workloads import OP_CELLS
from benchmarks.sweep import SWEEP_CELLS
from benchmarks.workloads import CELLS, DTYPE


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the cells with all of these words in their names; a,b means a or b"
    )
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="folder to write to")
    parser.add_argument(
        "--jobs", type=int, default=1, help="cells that compile at once; each holds GPU memory"
    )
    arguments = parser.parse_args()
    wanted = [set(words.split(",")) for words in arguments.words]
    every_cell: list[measure.AnyCell] = [*CELLS, *OP_CELLS, *SWEEP_CELLS]
    cells = [cell for cell in every_cell if all(words & set(cell.name.split()) for words in wanted)]
    if not cells:
        parser.error(
            f"no cell has all of those words. The cells are: {', '.join(cell.name for cell in every_cell)}"
        )
    if not torch.cuda.is_available():
        parser.exit(
            1, "The benchmark needs a GPU. `python -m fusedlayers_torch` checks the kernels without one.\n"
        )
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.jobs > 1:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each job starts a pool of its own
    arguments.output.mkdir(parents=True, exist_ok=True)

    limits = timing.limits(DTYPE)
    torch.cuda.empty_cache()
    optional = [name for name in ("liger_kernel", "tilelang") if importlib.util.find_spec(name)]
    measured: list[dict] = []
    results: dict = {"card": torch.cuda.get_device_name(), "cells": measured}
    results |= {"peak_tflops": limits.flops / 1e12, "peak_terabytes": limits.bytes_per_second / 1e12}
    results |= {package: version(package) for package in ("torch", "triton", *optional)}
    print(f"Compiling and timing {len(cells)} cells, {arguments.jobs} at a time", file=sys.stderr)
    for number, (cell, result) in enumerate(
        zip(cells, measure.measure(cells, arguments.jobs, limits), strict=True), 1
    ):
        outcome = f"{result['ratio']:.2f}x {result['fastest_peer']}" if result else "FAILED"
        print(f"[{number}/{len(cells)}] {cell.name}: {outcome}", file=sys.stderr)
        measured += [result] if result else []
        (arguments.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")

    print("\n{card}, torch {torch}, Triton {triton}".format(**results))
    print("Limits: {peak_tflops:.0f} TFLOP/s, {peak_terabytes:.2f} TB/s\n".format(**results))
    print(report.tables(results))
    if importlib.util.find_spec("matplotlib"):
        report.draw_chart(results, arguments.output / "chart.png")
    else:
        print("\nNo chart was drawn: pip install matplotlib")
    sys.exit(len(measured) < len(cells))


if __name__ == "__main__":
    main()
