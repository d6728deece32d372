"""Checks and times cells, one at a time."""

import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks import timing
from benchmarks.workloads import OURS, Cell, Variant, Workload
from fusedlayers import trace, use_backend


def _check(workload: Workload) -> None:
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
    allowed = errors["eager"] * (1.5 if workload.cell.training else 2) + 1e-3
    for name, error in errors.items():
        if not (error <= allowed).all():
            raise RuntimeError(
                f"{workload.cell.name}: {name} has {(error / allowed).max():.2f} times the allowed error"
            )


def _measure(workload: Workload, peak_flops: float) -> dict[str, Any]:
    cell, variants = workload.cell, workload.variants
    with use_backend("triton"):
        with trace() as calls:
            _check(workload)
        if {call.backend for call in calls} != {"triton"}:
            raise RuntimeError(f"{cell.name}: not every op ran on Triton: {calls}")
        kept = {name: variant.kept_bytes() / 2**20 for name, variant in variants.items() if cell.training}
        times = {"wall": timing.wall_times(variants)}
        times["gpu"] = timing.gpu_times(
            {name: variant for name, variant in variants.items() if variant.capturable}
        )
    deciding = times[cell.clock]
    peer = min((name for name in deciding if name != OURS), key=deciding.__getitem__)
    return {
        "cell": cell.name,
        "clock": cell.clock,
        "microseconds": times,
        "fastest_peer": peer,
        "ratio": deciding[peer] / deciding[OURS],
        "share_of_limit": cell.flops / peak_flops / (deciding[OURS] * 1e-6),
        "kept_mib": kept,
    }


def _serve(cell: Cell, parent: Connection) -> None:
    workload = Workload(cell)
    with use_backend("triton"):
        for variant in workload.variants.values():
            variant()
    torch.cuda.empty_cache()
    parent.send("compiled")
    parent.send(_measure(workload, parent.recv()))


def measure(cells: Sequence[Cell], jobs: int, peak_flops: float) -> Iterator[dict[str, Any] | None]:
    """Each cell's result, or None if it failed. `jobs` processes compile together, then time in turn."""
    context = multiprocessing.get_context("spawn")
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
                connection.send(peak_flops)
            result = _receive(connection)
            process.kill()  # its clean-up would otherwise run beside the next cell's timing
            process.join()
            yield result


def _receive(connection: Connection) -> Any:
    try:
        return connection.recv()
    except EOFError:  # the process has printed its error
        return None
