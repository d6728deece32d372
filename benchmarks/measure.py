"""Checks and times a cell: one layer, one op, or one setting of the sweep."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from benchmarks import profiling, timing
from benchmarks.op_workloads import ON_TILELANG, OpCell, OpWorkload
from benchmarks.ops import QUACK
from benchmarks.sweep import SweepCell, SweepWorkload
from benchmarks.workloads import EXPERT, OURS, Cell, Variant, Workload
from fusedlayers import trace, use_backend

AnyCell = Cell | OpCell | SweepCell
AnyWorkload = Workload | OpWorkload | SweepWorkload


def _check(workload: AnyWorkload) -> None:
    """Each result must be about as near the reference as eager's: in training, dropout sets that distance."""

    def results(variant: Variant) -> list[torch.Tensor]:
        out, *grads = variant()
        return [out[workload.real], *grads]

    expected = results(workload.reference)
    sizes = torch.stack([exact.norm() for exact in expected])
    sizes = sizes.clamp(min=1e-2 * sizes.median())  # a key bias's gradient is zero
    errors = {
        name: torch.stack(
            [(found - exact).norm() for found, exact in zip(results(variant), expected, strict=True)]
        )
        / sizes
        for name, variant in workload.variants.items()
    }
    allowed = errors["eager"] * (1.5 if workload.cell.training else 2) + workload.slack
    for name, error in errors.items():
        if not (error <= allowed).all():
            raise RuntimeError(
                f"{workload.cell.name}: {name} has {(error / allowed).max():.2f} times the allowed error"
            )


def _timed(workload: AnyWorkload, peers: Collection[str] | None) -> dict[str, Variant]:
    """Ours, and those of `peers` that the cell has; None means all."""
    return {
        name: variant
        for name, variant in workload.variants.items()
        if name == OURS or peers is None or name in peers
    }


def _check_kernels(workload: Workload | OpWorkload) -> None:
    if isinstance(workload, Workload):
        workload.forget_graphs()  # a replay leaves no trace
    with trace() as calls:
        workload.variants[OURS]()
    if {call.backend for call in calls} != {"triton"}:
        raise RuntimeError(f"{workload.cell.name}: not every op ran on Triton: {calls}")
    if isinstance(workload, OpWorkload):
        workload.restore_inputs()
    _check(workload)


def _times(workload: Workload | OpWorkload, peers: Collection[str] | None) -> dict[str, dict[str, float]]:
    _check_kernels(workload)
    variants = _timed(workload, peers)
    capturable = {name: variant for name, variant in variants.items() if variant.capturable}
    return {"wall": timing.wall_times(variants), "gpu": timing.gpu_times(capturable)}


def _against_peers(name: str, times: dict[str, dict[str, float]]) -> dict[str, Any]:
    """A peer is compared in GPU time if it can be captured, and otherwise wall against wall."""
    clocks = {
        peer: "gpu" if peer in times.get("gpu", ()) else "wall" for clock in times.values() for peer in clock
    }
    ratios = [
        (times[clock][peer] / times[clock][OURS], peer)
        for peer, clock in clocks.items()
        if peer not in (OURS, ON_TILELANG)
    ]
    ratio, peer = min(ratios) if ratios else (None, None)
    clock = clocks[peer or OURS]
    return {"cell": name, "clock": clock, "microseconds": times, "fastest_peer": peer, "ratio": ratio}


def _measure_encoder(
    workload: Workload, limits: timing.Limits, peers: Collection[str] | None = None
) -> dict[str, Any]:
    cell = workload.cell
    if cell.against_expert:  # eager only sets the check's limit, and the expert is meant to be captured
        _check_kernels(workload)
        pair = _timed(workload, [EXPERT])
        return _against_peers(cell.name, {"gpu": timing.gpu_times(pair)})
    kept = {
        name: variant.kept_bytes() / 2**20
        for name, variant in _timed(workload, peers).items()
        if cell.training
    }
    times = _times(workload, peers)
    seconds = 1e-6 * (times["gpu"] or times["wall"])[OURS]
    share = cell.flops / limits.flops / seconds
    return _against_peers(cell.name, times) | {"share_of_limit": share, "kept_mib": kept}


def _measure_op(
    workload: OpWorkload, limits: timing.Limits, peers: Collection[str] | None = None
) -> dict[str, Any]:
    cell, problem = workload.cell, workload.problem
    peak = {name: variant.peak_bytes() / 2**20 for name, variant in _timed(workload, peers).items()}
    times = _times(workload, peers)
    floor = max(
        problem.floor_flops / limits.flops, problem.floor_bytes[cell.training] / limits.bytes_per_second
    )
    share = floor / (times["gpu"][OURS] * 1e-6)
    return _against_peers(cell.name, times) | {"share_of_limit": share, "peak_mib": peak}


def _measure_sweep(
    workload: SweepWorkload, limits: timing.Limits, peers: Collection[str] | None = None
) -> dict[str, Any]:
    with trace() as calls:
        workload.variants[OURS]()
    _check(workload)
    times = {"wall": timing.wall_times(_timed(workload, peers))}
    return _against_peers(workload.cell.name, times) | {"back_ends": sorted({call.backend for call in calls})}


_KINDS: dict[type, tuple[Any, Any, str]] = {
    Cell: (Workload, _measure_encoder, "triton"),
    OpCell: (OpWorkload, _measure_op, "triton"),
    SweepCell: (SweepWorkload, _measure_sweep, "auto"),
}


def _profile(workload: AnyWorkload) -> str:
    """The kernels of ours, and of the peers that bring kernels of their own."""
    variants = _timed(workload, [EXPERT, QUACK]).items()
    return "\n".join(f"{name}\n{profiling.kernel_table_of(variant)}" for name, variant in variants)


def measure(
    cell: AnyCell, peers: Collection[str] | None, limits: timing.Limits, profile: bool = False
) -> Iterator[dict[str, Any]]:
    """A task for `workers.run`."""
    make_workload, measure_it, backend = _KINDS[type(cell)]
    workload = make_workload(cell)
    checked = None if peers is None else [*peers, "eager"]  # eager's error sets the check's limit
    workload.variants = _timed(workload, checked)
    with use_backend(backend):
        for variant in workload.variants.values():
            variant()
            torch.cuda.empty_cache()
        yield {}
        yield measure_it(workload, limits, peers)
        if profile:
            yield {"gpu_profile": _profile(workload)}
