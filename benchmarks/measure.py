"""Checks and times one cell."""

from typing import Any

import torch

from benchmarks import timing
from benchmarks.workloads import OURS, Cell, Variant, build
from fusedlayers import trace, use_backend


def warm(cell: Cell) -> None:
    """Fill the compilers' disk caches."""
    with use_backend("triton"):
        for variant in build(cell)[0].values():
            variant()
    torch.cuda.synchronize()


def _errors(variant: Variant, expected: list[torch.Tensor]) -> torch.Tensor:
    pairs = zip(variant(), expected, strict=True)
    return torch.stack([(found - exact).norm() / exact.norm() for found, exact in pairs])


def _check(cell: Cell, variants: dict[str, Variant], reference: Variant) -> None:
    """Each result must be about as near the reference as eager's: in training, dropout sets that distance."""
    expected = reference()
    allowed = _errors(variants["eager"], expected) * (1.5 if cell.training else 2) + 1e-3
    for name, variant in variants.items():
        errors = _errors(variant, expected)
        if not (errors <= allowed).all():
            raise RuntimeError(
                f"{cell.name}: {name} is wrong, with errors {errors.tolist()} against {allowed.tolist()}"
            )


def measure(cell: Cell, peak_flops: float) -> dict[str, Any]:
    with use_backend("triton"):
        variants, reference = build(cell)
        with trace() as calls:
            _check(cell, variants, reference)
        if {call.backend for call in calls} != {"triton"}:
            raise RuntimeError(f"{cell.name}: not every op ran on Triton: {calls}")
        kept = {name: variant.kept_bytes() / 2**20 for name, variant in variants.items() if cell.training}
        times = {"wall": timing.wall_times(variants), "gpu": timing.gpu_times(variants)}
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
