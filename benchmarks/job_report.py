"""The tables of whole models: jobs, applications and cold starts."""

from typing import Any

from benchmarks.apps import APPS
from benchmarks.job_variants import EAGER, FUSED, FUSED_COMPILED, GRAPHED, PEERS
from benchmarks.jobs import JOBS
from benchmarks.markdown import markdown

Variants = dict[str, dict[str, Any]]


def _measured(results: dict[str, Any], kind: str) -> dict[str, Variants]:
    """By title."""
    models = results.get("models", {})
    entries = APPS if kind == "app" else JOBS
    return {entry.title: models[name] for entry in entries if (name := f"{kind} {entry.name}") in models}


def _shown(variants: Variants, name: str, key: str = "ms") -> str:
    figure = variants.get(name, {}).get(key)
    if figure is None:
        return "failed" if key == "ms" and "error" in variants.get(name, {}) else "-"
    return f"{figure:.{2 if figure < 10 else 1 if figure < 100 else 0}f}"


def ratio(variants: Variants) -> tuple[float, str] | None:
    """To the fastest peer. There is none without a graphed peer, for a slow host would then flatter us."""
    times = {name: figures["ms"] for name, figures in variants.items() if "ms" in figures}
    if FUSED not in times or GRAPHED not in times or variants[GRAPHED].get("graph_skips"):
        return None
    peer = min((name for name in PEERS if name in times), key=times.__getitem__)
    return times[peer] / times[FUSED], peer


def ratios(results: dict[str, Any]) -> dict[str, tuple[float, str]]:
    return {title: found for title, job in _measured(results, "job").items() if (found := ratio(job))}


def headline(results: dict[str, Any]) -> list[str]:
    jobs = _measured(results, "job")
    rows = [
        [
            title,
            f"{_shown(jobs[title], peer)} ({peer})",
            _shown(jobs[title], FUSED),
            _shown(jobs[title], FUSED, "gpu_busy_ms"),
            f"{speed:.2f}x",
        ]
        for title, (speed, peer) in ratios(results).items()
    ]
    return (
        [markdown(["ms for a step", "fastest peer", "ours", "our GPU busy", "speed"], rows)] if rows else []
    )


def _job_tables(jobs: dict[str, Variants]) -> list[str]:
    names = (*PEERS[::-1], FUSED, FUSED_COMPILED)
    times = [
        [
            title,
            *(_shown(job, name) for name in names),
            _shown(job, FUSED, "gpu_busy_ms"),
            f"{found[0]:.2f}" if (found := ratio(job)) else "-",
        ]
        for title, job in jobs.items()
    ]
    memory = [
        [title, *(f"{_shown(job, name, 'peak_mib')} / {_shown(job, name, 'reserved_mib')}" for name in names)]
        for title, job in jobs.items()
    ]
    return [
        markdown(["job, ms for a step", *names, "our GPU busy", "ratio"], times),
        markdown(["peak MiB, allocated / reserved", *names], memory),
    ]


def _app_table(apps: dict[str, Variants]) -> str:
    rows = [[title, _shown(app, EAGER), _shown(app, FUSED)] for title, app in apps.items()]
    return markdown(["ms for a batch, with tokenising", "stock", "patched"], rows)


def _cold_table(jobs: dict[str, Variants]) -> str:
    keys = ("first_seconds", "worst_ms", "median_ms")
    rows = [
        [title, str(job[FUSED].get("cores", "-")), *(_shown(job, FUSED, key) for key in keys)]
        for title, job in jobs.items()
    ]
    return markdown(["from an empty cache", "cores", "first step, s", "worst later, ms", "median, ms"], rows)


def _caveats(figures: dict[str, Any]) -> list[str]:
    found = [f"failed: {figures['error'].partition('. ')[0]}"] if "error" in figures else []
    if figures.get("graph_skips"):
        found.append("did not run wholly as CUDA graphs")
    if figures.get("back_ends", ["triton"]) != ["triton"]:
        found.append(f"ran on {' and '.join(figures['back_ends'])}")
    if (windows := figures.get("windows_ms")) and max(windows) > 1.15 * min(windows):
        found.append(f"took {max(windows):.2f} ms in its slower window")
    return found


def tables(results: dict[str, Any]) -> list[str]:
    parts = _job_tables(jobs) if (jobs := _measured(results, "job")) else []
    if apps := _measured(results, "app"):
        parts.append(_app_table(apps))
    if cold := _measured(results, "cold"):
        parts.append(_cold_table(cold))
    runs = {
        f"{name}, {variant}": figures
        for name, variants in results.get("models", {}).items()
        for variant, figures in variants.items()
    }
    if costs := [figures["add_microseconds"] for figures in runs.values() if "add_microseconds" in figures]:
        parts.append(f"`x + x` cost the host {min(costs):.0f} to {max(costs):.0f} µs.")
    if caveats := [f"- {run} {caveat}." for run, figures in runs.items() for caveat in _caveats(figures)]:
        parts.append("\n".join(caveats))
    return parts
