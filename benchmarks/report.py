"""Turns the benchmark's results into Markdown, for the docs and for the README."""

import statistics
from typing import Any

from benchmarks import job_report
from benchmarks.markdown import markdown
from benchmarks.op_workloads import ON_TILELANG
from benchmarks.workloads import EXPERT, EXPERT_SHAPES, OURS

_LARGE_SHAPES = ("base", "large", "long")
PACKAGES = {
    "torch": "torch",
    "triton": "Triton",
    "transformers": "transformers",
    "sentence_transformers": "sentence-transformers",
    "liger_kernel": "Liger-Kernel",
    "tilelang": "TileLang",
    "flash_attn_4": "FlashAttention-4",
    "quack_kernels": "quack",
}


def _number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _both_clocks(cell: dict[str, Any], name: str) -> str:
    times = [cell["microseconds"][clock].get(name) for clock in ("gpu", "wall")]
    return " / ".join(_number(time, 0) for time in times) if any(times) else ""


def _times_table(cells: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for cell in cells for name in cell["microseconds"]["wall"]))
    rows = [
        [
            cell["cell"],
            *(_both_clocks(cell, name) for name in names),
            cell["clock"],
            _number(cell["ratio"]),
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
            f"{times[OURS]:.0f} / {_number(times.get('eager'), 0)}",
            _number(cell["ratio"]) + note,
        )
    header = ["sweep, wall", "training, ours / eager", "ratio", "inference, ours / eager", "ratio"]
    return markdown(header, list(rows.values()))


def gpu_ratios(results: dict[str, Any]) -> dict[str, tuple[float, str]]:
    """For each cell with peers that ran as CUDA graphs: our speed relative to the fastest, and its name."""
    found = {}
    for cell in results["cells"]:
        times = cell["microseconds"].get("gpu", {})
        if peers := [name for name in times if name not in (OURS, ON_TILELANG)]:
            peer = min(peers, key=times.__getitem__)
            found[cell["cell"]] = (times[peer] / times[OURS], peer)
    return found


def _layer_means(results: dict[str, Any]) -> list[str]:
    ratios = gpu_ratios(results)

    def mean(group: str) -> float | None:
        names = [f"{shape} {group}" for shape in _LARGE_SHAPES]
        return (
            statistics.geometric_mean(ratios[name][0] for name in names)
            if ratios.keys() >= set(names)
            else None
        )

    means = {
        batch: [mean(f"{batch} {mode}") for mode in ("training", "inference")]
        for batch in ("dense", "padded")
    }
    rows = [[batch, *map(_number, pair)] for batch, pair in means.items() if any(pair)]
    header = ["one layer, ratio in GPU time, mean of three large shapes", "training", "inference"]
    return [markdown(header, rows)] if rows else []


def _expert_table(results: dict[str, Any]) -> list[str]:
    cells = {cell["cell"]: cell for cell in results["cells"] if cell["fastest_peer"] == EXPERT}
    if not cells:
        return []

    def entry(name: str) -> str:
        if name not in cells:
            return "-"
        times = cells[name]["microseconds"]["gpu"]
        return f"{times[EXPERT]:.0f} / {times[OURS]:.0f} = {cells[name]['ratio']:.2f}"

    groups = [f"{batch} {mode}" for mode in ("inference", "training") for batch in ("dense", "padded")]
    rows = [[shape, *(entry(f"{EXPERT} {shape} {group}") for group in groups)] for shape in EXPERT_SHAPES]
    ratios = [cell["ratio"] for cell in cells.values()]
    mean = statistics.geometric_mean(ratios)
    return [
        markdown(["µs, expert / ours = ratio", *groups], rows),
        f"The mean of those ratios is {mean:.2f}, and the worst {min(ratios):.2f}.",
    ]


def job_card(results: dict[str, Any]) -> str:
    """Joined results may have their jobs from another card than their cells."""
    return results.get("job_card", results["card"])


def _machine(results: dict[str, Any]) -> list[str]:
    versions = [f"{name} {results[package]}" for package, name in PACKAGES.items() if package in results]
    return [f"{results['card']}, with {', '.join(versions)}."] if "card" in results else []


def _limits(results: dict[str, Any]) -> str:
    text = "Microseconds, GPU / wall."
    if "peak_tflops" in results:
        text += " The limits were {peak_tflops:.0f} TFLOP/s and {peak_terabytes:.2f} TB/s.".format(**results)
    if "add_microseconds" in results:
        text += " `x + x` cost the host {add_microseconds:.0f} µs.".format(**results)
    return text


def headline(results: dict[str, Any]) -> str:
    """Only ratios that a slow host cannot raise above those to a CUDA graph."""
    return "\n\n".join(job_report.headline(results) + _layer_means(results))


def tables(results: dict[str, Any]) -> str:
    cells = [cell for cell in results["cells"] if "kept_mib" in cell]
    op_cells = [cell for cell in results["cells"] if "peak_mib" in cell]
    parts = _machine(results) + job_report.tables(results)
    if results["cells"]:
        parts += [_limits(results), *(_times_table(group) for group in (cells, op_cells) if group)]
    parts += _layer_means(results) + _expert_table(results)

    memory = [
        [
            cell["cell"],
            *(_number(kept.get(name), 0) for name in (OURS, "eager", "compiled")),
            f"{kept[OURS] / kept['eager']:.2f}",
        ]
        for cell in cells
        if "eager" in (kept := cell["kept_mib"])
    ]
    if memory:
        parts.append(markdown(["MiB kept for backward", OURS, "eager", "compiled", "share of eager"], memory))
    if op_cells:
        parts.append(_peak_memory_table(op_cells))
    if sweep_cells := [cell for cell in results["cells"] if "back_ends" in cell]:
        parts.append(_sweep_table(sweep_cells))
    return "\n\n".join(parts)
