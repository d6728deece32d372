"""Sets our times in two runs side by side, as from two checkouts on one machine."""

import argparse
import json
from pathlib import Path

from benchmarks.job_variants import OUR_VARIANTS
from benchmarks.markdown import markdown
from benchmarks.workloads import OURS


def _microseconds(folder: Path) -> dict[str, float]:
    results = json.loads((folder / "results.json").read_text())
    models = {
        f"{name}, {variant}": 1e3 * figures["ms"]
        for name, variants in results.get("models", {}).items()
        for variant, figures in variants.items()
        if variant in OUR_VARIANTS and "ms" in figures
    }
    return models | {
        f"{cell['cell']}, {clock}": times[OURS]
        for cell in results["cells"]
        for clock, times in cell["microseconds"].items()
        if OURS in times
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path, help="the outputs of the runs before and after")
    before, after = map(_microseconds, parser.parse_args().folders)
    rows = [
        [name, f"{time:.0f}", f"{after[name]:.0f}", f"{time / after[name]:.2f}"]
        for name, time in before.items()
        if name in after
    ]
    print(markdown(["microseconds", "before", "after", "speed"], rows))


if __name__ == "__main__":
    main()
