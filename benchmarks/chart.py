"""Draws the ratios that a slow host cannot flatter: whole jobs first, then layers and ops."""

from pathlib import Path
from typing import Any

from benchmarks import job_report, report


def draw_chart(results: dict[str, Any], path: Path) -> None:
    """Draws nothing if the results hold no such ratio."""
    from matplotlib.figure import Figure

    groups = {
        f"whole jobs, in wall time, on {report.job_card(results)}": job_report.ratios(results),
        f"one layer or op, in GPU time, on {results['card']}": report.gpu_ratios(results),
    }
    sizes = [2 + len(ratios) for ratios in groups.values() if ratios]
    if not sizes:
        return
    figure = Figure(figsize=(7.5, 0.9 + 0.25 * sum(sizes)), layout="constrained")
    panels = figure.subplots(len(sizes), squeeze=False, height_ratios=sizes)[:, 0]
    for axes, title in zip(panels, filter(groups.get, groups), strict=True):
        names, (speeds, peers) = list(groups[title]), zip(*groups[title].values(), strict=True)
        labels = [f"{name} (vs {peer})" for name, peer in zip(names, peers, strict=True)]
        colours = ["#e08a1e" if "inference" in name or "embedding" in name else "#2a6fb0" for name in names]
        bars = axes.barh(labels, speeds, color=colours)
        axes.bar_label(bars, fmt="%.2fx", padding=3, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.12, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(title, fontsize=10, loc="right")
    panels[-1].set_xlabel("speed relative to the fastest peer")
    figure.suptitle(f"torch {results['torch']}", fontsize=11)
    figure.savefig(path, dpi=130)
