"""Times fusedlayers, stock eager and torch.compile in one run, and writes results.json and chart.png."""

import argparse
import importlib.util
import json
import multiprocessing
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import measure, report, timing
from benchmarks.workloads import CELLS, DTYPE


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cells whose names have all of these words")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="folder to write to")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile beforehand; each uses the GPU"
    )
    arguments = parser.parse_args()
    cells = [cell for cell in CELLS if set(arguments.words) <= set(cell.name.split())]
    if not cells:
        parser.error(
            f"no cell has all of those words. The cells are: {', '.join(cell.name for cell in CELLS)}"
        )
    if not torch.cuda.is_available():
        parser.exit(
            1, "The benchmark needs a GPU. `python -m fusedlayers_torch` checks the kernels without one.\n"
        )
    arguments.output.mkdir(parents=True, exist_ok=True)

    if arguments.jobs > 1:
        print(f"Compiling {len(cells)} cells in {arguments.jobs} processes", file=sys.stderr)
        with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
            pool.map(measure.warm, cells, 1)
    peak = timing.peak_flops(DTYPE)
    measured: list[dict] = []
    results = {"card": torch.cuda.get_device_name(), "peak_tflops": peak / 1e12, "cells": measured}
    results |= {package: version(package) for package in ("torch", "triton")}
    for number, cell in enumerate(cells, 1):
        print(f"[{number}/{len(cells)}] {cell.name}: ", end="", file=sys.stderr, flush=True)
        measured.append(measure.measure(cell, peak))
        print(f"{measured[-1]['ratio']:.2f}x {measured[-1]['fastest_peer']}", file=sys.stderr)
        (arguments.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        torch.cuda.empty_cache()

    print("\n{card}, torch {torch}, Triton {triton}, limit {peak_tflops:.0f} TFLOP/s\n".format(**results))
    print(report.tables(results))
    if importlib.util.find_spec("matplotlib"):
        report.draw_chart(results, arguments.output / "chart.png")
    else:
        print("\nNo chart was drawn: pip install matplotlib")


if __name__ == "__main__":
    main()
