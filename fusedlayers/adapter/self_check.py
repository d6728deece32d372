"""The framework-neutral part of `python -m fusedlayers_torch`: what it measures, and its report."""

import argparse
import os
import platform
import statistics
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from fusedlayers import __version__
from fusedlayers.dispatch import PORTABLE, Call, trace, use_backend
from fusedlayers.runtime.host import Chip

Arrays = dict[str, np.ndarray]


class Size(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    ffn: int
    layers: int = 2
    steps: int = 30


class SelfCheck(ABC):
    """Trains a stock encoder briefly, converts it, and compares the two."""

    package: ClassVar[str]

    def __init__(self, framework: str, chip: Chip, card: str) -> None:
        """`framework` is its name and version."""
        self.framework, self.chip, self.card = framework, chip, card
        self.on_gpu = chip.vendor in ("cuda", "hip")
        self.size = Size(32, 512, 512, 8, 2048) if self.on_gpu else Size(2, 24, 32, 2, 64)
        is_before_ampere = chip.vendor == "cuda" and int(chip.arch) < 80
        self.dtype = "float16" if is_before_ampere else "bfloat16" if self.on_gpu else "float32"

    @abstractmethod
    def train(self) -> list[float]:
        """Train the stock encoder and return its losses."""

    @abstractmethod
    def results(self, fused: bool, dtype: str) -> Arrays:
        """The output and every gradient without dropout, from the trained weights rounded to `self.dtype`."""

    @abstractmethod
    def step(self, fused: bool, training: bool) -> Callable[[], object]:
        """One forward call, and backward too in training."""

    @abstractmethod
    def kept_bytes(self, fused: bool) -> int:
        """What a training forward keeps for backward."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def main(self) -> int:
        argparse.ArgumentParser(f"python -m {self.package}", description=SelfCheck.__doc__).parse_args()
        if not self.on_gpu:
            print(
                "No GPU found: the kernels are checked in Triton's interpreter, which says nothing of speed."
            )
            os.environ["TRITON_INTERPRET"] = "1"
        backends, size = ("triton", PORTABLE), self.size
        losses = self.train()
        print(
            f"Trained a stock encoder ({size.layers} layers, width {size.width}, "
            f"batch {size.batch} x {size.length}) for {size.steps} steps: "
            f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"
        )
        exact, stock = self.results(False, "float64"), self.results(False, self.dtype)
        with use_backend(*backends), trace() as calls:
            fused = self.results(True, self.dtype)
        print("Converted it.")

        print(f"\n{self.dtype:<44}{'stock':>10}{'fused':>10}")
        accurate = True
        for label, names in (
            ("output", ["output"]),
            ("worst gradient", [name for name in exact if name != "output"]),
        ):
            errors = [_worst_error(found, exact, names) for found in (stock, fused)]
            accurate &= errors[1] <= 2 * errors[0] + 1e-6
            print(f"{label + ', relative error to float64':<44}{errors[0]:>10.1e}{errors[1]:>10.1e}")
        with use_backend(*backends):
            self._print_row(
                "memory kept for backward, MiB",
                [self.kept_bytes(flag) / 2**20 for flag in (False, True)],
                "less",
            )
        with use_backend(*backends if self.on_gpu else [PORTABLE]):
            for label, training in (("training step", True), ("inference", False)):
                label += ", ms" if self.on_gpu else " on the portable path, ms"
                self._print_row(
                    label, [self._milliseconds(self.step(flag, training)) for flag in (False, True)], "speed"
                )
        print("\nThe fused encoder " + ("matches stock." if accurate else "DOES NOT match stock."))
        self._print_set_up(calls)
        return 0 if accurate else 1

    def _print_set_up(self, calls: list[Call]) -> None:
        """For bug reports."""
        triton = getattr(sys.modules.get("triton"), "__version__", "missing")
        versions = f"fusedlayers {__version__}", self.framework, f"Triton {triton}"
        print(f"\nVersions: {', '.join(versions)}, Python {platform.python_version()}, {platform.system()}")
        arch = f" (sm_{self.chip.arch})" if self.chip.vendor == "cuda" else ""
        print(f"Chip: {self.card}{arch}")
        print("Kernels:", ", ".join(sorted({f"{call.op} on {call.backend}" for call in calls})))
        for reason in sorted({call.reason for call in calls if call.backend == PORTABLE}):
            print(f"  {reason}")

    def _print_row(self, label: str, values: list[float], gain: str) -> None:
        print(f"{label:<44}{values[0]:>10.3f}{values[1]:>10.3f}   {values[0] / values[1]:.2f}x {gain}")

    def _milliseconds(self, step: Callable[[], object], calls: int = 5) -> float:
        times = []
        for _ in range(8):
            self.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            self.synchronize()
            times.append((time.perf_counter() - start) * 1e3 / calls)
        return statistics.median(times[1:])


def _worst_error(found: Arrays, exact: Arrays, names: list[str]) -> float:
    # A key bias has a gradient of zero, so no tensor is scaled by less than a thousandth of the largest.
    floor = 1e-3 * max(np.linalg.norm(exact[name]) for name in names)
    return float(
        np.max(
            [
                np.linalg.norm(found[name] - exact[name]) / max(np.linalg.norm(exact[name]), floor)
                for name in names
            ]
        )
    )
