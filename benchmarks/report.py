"""Turns the benchmark's results into a Markdown table and a chart."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.workloads import OURS

_LARGE_SHAPES = ("base", "large", "long")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _both_clocks(cell: dict[str, Any], name: str) -> str:
    times = [cell["microseconds"][clock].get(name) for clock in ("gpu", "wall")]
    return " / ".join("-" if time is None else f"{time:.0f}" for time in times) if any(times) else ""


def _times_table(cells: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for cell in cells for name in cell["microseconds"]["wall"]))
    rows = [
        [
            cell["cell"],
            *(_both_clocks(cell, name) for name in names),
            cell["clock"],
            f"{cell['ratio']:.2f}",
            f"{cell['share_of_limit']:.0%}",
        ]
        for cell in cells
    ]
    return markdown(["cell", *names, "decided by", "ratio", "of limit"], rows)


def _peak_memory_table(cells: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for cell in cells for name in cell["peak_mib"]))
    rows = [
        [
            cell["cell"],
            *(f"{cell['peak_mib'][name]:.0f}" if name in cell["peak_mib"] else "" for name in names),
        ]
        for cell in cells
    ]
    return markdown(["peak MiB of a call", *names], rows)


def _sweep_table(cells: list[dict[str, Any]]) -> str:
    rows: dict[str, list[str]] = {}
    for cell in cells:
        _, setting, mode = cell["cell"].split()
        times, column = cell["microseconds"]["wall"], 1 if mode == "training" else 3
        note = "" if cell["back_ends"] == ["triton"] else f" ({', '.join(cell['back_ends'])})"
        rows.setdefault(setting, [setting, "", "", "", ""])[column : column + 2] = (
            f"{times[OURS]:.0f} / {times['eager']:.0f}",
            f"{cell['ratio']:.2f}{note}",
        )
    header = ["sweep, wall", "training, ours / eager", "ratio", "inference, ours / eager", "ratio"]
    return markdown(header, list(rows.values()))


def tables(results: dict[str, Any]) -> str:
    cells = [cell for cell in results["cells"] if "kept_mib" in cell]
    op_cells = [cell for cell in results["cells"] if "peak_mib" in cell]
    parts = ["Microseconds, GPU / wall:", *(_times_table(group) for group in (cells, op_cells) if group)]

    groups: dict[str, list[float]] = {}
    for cell in cells:
        shape, group = cell["cell"].split(" ", 1)
        if shape in _LARGE_SHAPES:
            groups.setdefault(group, []).append(cell["ratio"])
    means = [
        [group, f"{statistics.geometric_mean(ratios):.2f}"]
        for group, ratios in groups.items()
        if len(ratios) == len(_LARGE_SHAPES)
    ]
    if means:
        parts.append(markdown(["geometric mean of base, large and long", "ratio"], means))

    memory = [
        [
            cell["cell"],
            *(f"{kept[name]:.0f}" for name in (OURS, "eager", "compiled")),
            f"{kept[OURS] / kept['eager']:.2f}",
        ]
        for cell in cells
        if (kept := cell["kept_mib"])
    ]
    if memory:
        parts.append(markdown(["MiB kept for backward", OURS, "eager", "compiled", "share of eager"], memory))
    if op_cells:
        parts.append(_peak_memory_table(op_cells))
    if sweep_cells := [cell for cell in results["cells"] if "back_ends" in cell]:
        parts.append(_sweep_table(sweep_cells))
    return "\n\n".join(parts)


def draw_chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    cells = [cell for cell in results["cells"] if "back_ends" not in cell][::-1] or results["cells"][::-1]
    figure = Figure(figsize=(7, 1.2 + 0.28 * len(cells)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{cell['cell']} (vs {cell['fastest_peer']})" for cell in cells]
    colours = ["#2a6fb0" if "training" in cell["cell"] else "#e08a1e" for cell in cells]
    axes.bar_label(
        axes.barh(labels, [cell["ratio"] for cell in cells], color=colours), fmt="%.2fx", padding=3
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed relative to the fastest peer")
    figure.suptitle(f"{results['card']}, bf16, torch {results['torch']}", fontsize=11)
    figure.savefig(path, dpi=130)
