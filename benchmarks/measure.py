"""Checks and times cells, one at a time."""

import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks import timing
from benchmarks.op_workloads import ON_TILELANG, OpCell, OpWorkload
from benchmarks.sweep import SweepCell, SweepWorkload
from benchmarks.workloads import OURS, Cell, Variant, Workload
from fusedlayers import trace, use_backend

AnyCell = Cell | OpCell | SweepCell


def _check(workload: Workload | OpWorkload | SweepWorkload) -> None:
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


def _times(workload: Workload | OpWorkload) -> dict[str, dict[str, float]]:
    variants = workload.variants
    if isinstance(workload, Workload):
        workload.forget_graphs()  # a replay leaves no trace
    with trace() as calls:
        variants[OURS]()
    if {call.backend for call in calls} != {"triton"}:
        raise RuntimeError(f"{workload.cell.name}: not every op ran on Triton: {calls}")
    if isinstance(workload, OpWorkload):
        workload.restore_inputs()
    _check(workload)
    if isinstance(workload, Workload):
        workload.start_varying()
    capturable = {name: variant for name, variant in variants.items() if variant.capturable}
    return {"wall": timing.wall_times(variants), "gpu": timing.gpu_times(capturable)}


def _measure_encoder(workload: Workload, limits: timing.Limits) -> dict[str, Any]:
    cell = workload.cell
    kept = {
        name: variant.kept_bytes() / 2**20 for name, variant in workload.variants.items() if cell.training
    }
    times = _times(workload)
    deciding = times[cell.clock]
    peer = min((name for name in deciding if name != OURS), key=deciding.__getitem__)
    return {
        "cell": cell.name,
        "clock": cell.clock,
        "microseconds": times,
        "fastest_peer": peer,
        "ratio": deciding[peer] / deciding[OURS],
        "share_of_limit": cell.flops / limits.flops / (deciding[OURS] * 1e-6),
        "kept_mib": kept,
    }


def _measure_op(workload: OpWorkload, limits: timing.Limits) -> dict[str, Any]:
    """A peer is compared in GPU time if it can be captured, and otherwise wall against wall."""
    cell, problem = workload.cell, workload.problem
    peak = {name: variant.peak_bytes() / 2**20 for name, variant in workload.variants.items()}
    times = _times(workload)
    clocks = {
        name: "gpu" if name in times["gpu"] else "wall" for name in peak if name not in (OURS, ON_TILELANG)
    }
    ratio, peer = min((times[clock][name] / times[clock][OURS], name) for name, clock in clocks.items())
    floor = max(
        problem.floor_flops / limits.flops, problem.floor_bytes[cell.training] / limits.bytes_per_second
    )
    return {
        "cell": cell.name,
        "clock": clocks[peer],
        "microseconds": times,
        "fastest_peer": peer,
        "ratio": ratio,
        "share_of_limit": floor / (times["gpu"][OURS] * 1e-6),
        "peak_mib": peak,
    }


def _measure_sweep(workload: SweepWorkload, limits: timing.Limits) -> dict[str, Any]:
    with trace() as calls:
        workload.variants[OURS]()
    _check(workload)
    times = timing.wall_times(workload.variants, 0.03)
    return {
        "cell": workload.cell.name,
        "microseconds": {"wall": times},
        "fastest_peer": "eager",
        "ratio": times["eager"] / times[OURS],
        "back_ends": sorted({call.backend for call in calls}),
    }


_KINDS: dict[type, tuple[Any, Any, str]] = {
    Cell: (Workload, _measure_encoder, "triton"),
    OpCell: (OpWorkload, _measure_op, "triton"),
    SweepCell: (SweepWorkload, _measure_sweep, "auto"),
}


def _serve(cell: AnyCell, parent: Connection) -> None:
    make_workload, measure_it, backend = _KINDS[type(cell)]
    workload = make_workload(cell)
    with use_backend(backend):
        for variant in workload.variants.values():
            variant()
            torch.cuda.empty_cache()
        parent.send("compiled")
        parent.send(measure_it(workload, parent.recv()))


def measure(cells: Sequence[AnyCell], jobs: int, limits: timing.Limits) -> Iterator[dict[str, Any] | None]:
    """Each cell's result, or None if it failed. `jobs` processes compile together, then time in turn."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "fusedlayers.backends.triton.backend", "torch._dynamo"])
    for first in range(0, len(cells), jobs):
        workers = []
        for cell in cells[first : first + jobs]:
            ours, theirs = context.Pipe()
            workers.append((ours, context.Process(target=_serve, args=(cell, theirs))))
            workers[-1][1].start()
            theirs.close()
        ready = [_receive(connection) for connection, _ in workers]
        for compiled, (connection, process) in zip(ready, workers, strict=True):
            if compiled:
                connection.send(limits)
            result = _receive(connection)
            process.kill()  # its clean-up would otherwise run beside the next cell's timing
            process.join()
            yield result


def _receive(connection: Connection) -> Any:
    try:
        return connection.recv()
    except EOFError:  # the process has printed its error
        return None
