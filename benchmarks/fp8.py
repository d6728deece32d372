"""Times FP8 inference against our 16-bit kernels and two peers: `python -m benchmarks.fp8`, on a GPU.

Six cells are one layer each, replayed as a CUDA graph. The last row is the BERT-base embedding job, in wall
time. A peer is left out if its library is not installed.
"""

import argparse
import copy
import functools
import importlib.util
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from benchmarks import job_runs, profiling, timing, workers
from benchmarks.fp8_accuracy import LEAST_WORST, require_fp8
from benchmarks.fp8_reference import bounded_in_torch, rounded_products
from benchmarks.job_variants import FUSED, Options
from benchmarks.jobs import JOBS, Job
from benchmarks.markdown import markdown
from benchmarks.plain_layer import expert, with_torchao
from benchmarks.workers import Figures, Task
from benchmarks.workloads import DTYPE, EXPERT, EXPERT_SHAPES, HAS_EXPERT, SHAPES, Shape
from fusedlayers_torch import patch_model

FP8, SIXTEEN_BIT, TORCHAO = "FP8", "16-bit", "torchao"
PEERS: dict[str, Callable[..., Callable[[Tensor], Tensor]]] = {TORCHAO: with_torchao, EXPERT: expert}
VARIANTS = (FP8, SIXTEEN_BIT, *PEERS)
JOB = next(job for job in JOBS if job.label == "BERT-base")


class LayerCell:
    """A stock layer and its input. A padded batch is 56% full."""

    def __init__(self, shape: Shape, padded: bool, device: str = "cuda") -> None:
        torch.manual_seed(0)
        batch, length, width, heads, ffn, _ = shape
        with torch.device(device):
            lengths = torch.linspace(length // 8 if padded else length, length, batch).long()
            self.real = torch.arange(length) < lengths[:, None]
            self.x = torch.randn(batch, length, width, dtype=DTYPE)
            self.stock = nn.TransformerEncoderLayer(
                width, heads, ffn, 0.0, "gelu", batch_first=True, dtype=DTYPE
            )
        self.padding = ~self.real if padded else None

    def step(self, variant: str) -> Callable[[], Tensor]:
        """The variant, compiled and checked."""
        if variant in PEERS:
            step = functools.partial(PEERS[variant](self.stock, self.real), self.x)
        else:
            layer = copy.deepcopy(self.stock).eval()
            patch_model(layer, skip_padding=self.padding is not None, fp8=variant == FP8)
            step = functools.partial(layer, self.x, src_key_padding_mask=self.padding)
        self.check(require_fp8(step) if variant == FP8 else step())
        return step

    def check(self, out: Tensor) -> None:
        """The accuracy rule of docs/fp8.md, on the first sequence."""
        length, exact_layer = int(self.real[0].sum()), copy.deepcopy(self.stock).float()
        x = self.x[:1, :length].float()
        exact = exact_layer(x)
        with rounded_products(exact_layer, bounded_in_torch([exact_layer])):
            allowed = 1.5 * (exact_layer(x) - exact).norm()
        error = (out[:1, :length] - exact).norm()
        if not error <= allowed:
            raise RuntimeError(f"it has {error / allowed:.2f} times the allowed error")


@torch.no_grad()
def _measure_layer(shape: Shape, padded: bool, variants: tuple[str, ...], profile: bool) -> Iterator[Figures]:
    torch.set_num_threads(1)
    cell = LayerCell(shape, padded)
    steps = {variant: cell.step(variant) for variant in variants}
    yield {}
    yield timing.gpu_times(steps)
    if profile and FP8 in steps:
        yield {"profile": profiling.kernel_table_of(steps[FP8])}


def _measure_job(job: Job, variant: str, options: Options) -> Iterator[Figures]:
    run, _ = job_runs.prepared(job, FUSED, options)
    if variant == FP8:
        batch = run.batches.for_checking()
        before = run.step(batch)
        patch_model(run.model, skip_padding=True, fp8=True)
        worst = torch.cosine_similarity(require_fp8(lambda: run.step(batch)).float(), before.float()).min()
        if not worst >= LEAST_WORST:
            raise RuntimeError(f"an embedding's cosine to the 16-bit one is {worst:.4f}")
    yield {}
    yield {variant: 1e3 * min(job_runs._sustained_milliseconds(run))}


def tasks(peers: list[str], profile: bool = False) -> list[Task]:
    groups = [(FP8, SIXTEEN_BIT), *((peer,) for peer in peers)]
    found = []
    for name, padded, variants in itertools.product(EXPERT_SHAPES, (False, True), groups):
        work = functools.partial(_measure_layer, SHAPES[name], padded, variants, profile)
        label = f"{name}, {'padded' if padded else 'dense'}"
        found.append(Task(label, " and ".join(variants), work, FP8 not in variants))
    for variant in (FP8, SIXTEEN_BIT):
        found.append(Task(JOB.title, variant, functools.partial(_measure_job, JOB, variant, Options())))
    return found


def table(microseconds: Mapping[str, Figures]) -> str:
    """A ratio is the other variant's time over FP8's."""
    rows = []
    of_layers: dict[str, list[float]] = {other: [] for other in VARIANTS[1:]}
    for name, times in microseconds.items():
        row = [name, *(f"{times[variant]:.0f}" if variant in times else "" for variant in VARIANTS)]
        for other in VARIANTS[1:]:
            ratios = [times[other] / times[FP8]] if {other, FP8} <= times.keys() else []
            row.append(f"{ratios[0]:.2f}" if ratios else "")
            of_layers[other] += ratios * (name != JOB.title)
        rows.append(row)
    means = [f"{statistics.mean(ratios):.2f}" if ratios else "" for ratios in of_layers.values()]
    rows.append(["mean of the layers", *[""] * len(VARIANTS), *means])
    return markdown(["µs", *VARIANTS, *(f"ratio to {other}" for other in VARIANTS[1:])], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deadline", type=float, default=300, help="seconds that a variant has to compile")
    parser.add_argument("--profile", action="store_true", help="print the kernels of each layer in FP8")
    arguments, start = parser.parse_args(), time.monotonic()
    if arguments.deadline <= 0:
        parser.error("--deadline must be positive")
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each cell starts a pool of its own
    peers = [TORCHAO] * bool(importlib.util.find_spec(TORCHAO)) + [EXPERT] * HAS_EXPERT
    everything = tasks(peers, arguments.profile)
    microseconds: dict[str, Figures] = {task.name: {} for task in everything}
    failed = False
    for task, figures in workers.run(everything, 2 * workers.cores(), arguments.deadline):
        if "profile" in figures:
            print(f"{task.name}\n{figures.pop('profile')}\n", flush=True)
        microseconds[task.name] |= figures
        if "error" in figures:
            failed = True
            print(f"{task.name}, {task.variant}: {figures['error']}", flush=True)
    print(table(microseconds))
    host = f"x + x costs {timing.add_microseconds('cuda'):.0f} µs"
    print(f"\n{torch.cuda.get_device_name()}; {host}; the run took {time.monotonic() - start:.0f} s")
    return failed


if __name__ == "__main__":
    sys.exit(main())
