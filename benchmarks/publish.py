"""Joins runs' results, and rewrites benchmarks/results and the tables in README.md and docs/benchmarks.md."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import chart, job_report, report

_ROOT = Path(__file__).resolve().parents[1]
_TABLES = re.compile(r"(?<=<!-- results -->\n).*?(?=<!-- end of results -->)", re.DOTALL)


def joined(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A later run replaces a job or cell with all its variants, so that each ratio comes from one run.

    All jobs must come from one card, and all cells from one.
    """
    jobs = {name: run for run in runs for name in run.get("models", {})}
    cells = {cell["cell"]: (cell, run) for run in runs for cell in run["cells"]}
    found = {
        "job_card": {report.job_card(run) for run in jobs.values()},
        "card": {run["card"] for _, run in cells.values()},
        **{package: {run[package] for run in runs} for package in ("torch", "triton")},
    }
    for key, values in found.items():
        if len(values) > 1:
            raise ValueError(f"the runs differ in their {key}: {' and '.join(sorted(values))}")
    return {key: value for run in runs for key, value in run.items()} | {
        **{key: value for key, values in found.items() for value in values},
        "models": {name: run["models"][name] for name, run in jobs.items()},
        "cells": [cell for cell, _ in cells.values()],
    }


def blocks(results: dict[str, Any]) -> dict[str, list[str]]:
    """For each page, the text of its marked blocks: the jobs', and then the layers' and ops'."""
    parts: list[dict[str, Any]] = [results | {"cells": []}, results | {"models": {}}]
    return {
        "README.md": list(map(report.headline, parts)),
        "docs/benchmarks.md": ["\n\n".join(job_report.tables(results)), report.tables(parts[1])],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    folder = _ROOT / "benchmarks/results"
    parser.add_argument("folders", nargs="*", type=Path, default=[folder], help="outputs, the oldest first")
    try:
        results = joined(
            [json.loads((run / "results.json").read_text()) for run in parser.parse_args().folders]
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    for page, (jobs, cells) in blocks(results).items():
        before, between, after = _TABLES.split((_ROOT / page).read_text())
        (_ROOT / page).write_text(f"{before}\n{jobs}\n\n{between}\n{cells}\n\n{after}")
    chart.draw_chart(results, folder / "chart.png")


if __name__ == "__main__":
    main()
