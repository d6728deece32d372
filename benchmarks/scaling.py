"""Checks the first call's time from a cold cache, and how time grows with the batch and the length.

Run `python -m benchmarks.scaling` on a GPU. It exits with 1 if a figure is past its limit.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.timing import Step, gpu_times
from benchmarks.workloads import SHAPES, Shape
from fusedlayers import use_backend
from fusedlayers_torch import FusedTransformerEncoderLayer

USUAL = SHAPES["base"]
COLD_SECONDS = 15.0
SLACK = 1.5  # attention reaches a lower share of the peak rate than products do, and dominates when long


def training_step(shape: Shape, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Step:
    layer = FusedTransformerEncoderLayer(
        shape.width, shape.heads, shape.ffn, 0.1, "gelu", batch_first=True, device=device, dtype=dtype
    )
    x = torch.randn(shape.batch, shape.length, shape.width, device=device, dtype=dtype, requires_grad=True)
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())


def multiply_adds(shape: Shape) -> int:
    """Of one forward pass: four attention projections, the MLP's two, and attention's two products."""
    return shape.batch * shape.length * shape.width * (4 * shape.width + 2 * shape.ffn + 2 * shape.length)


def _first_call_seconds() -> float:
    step = training_step(USUAL)
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _cold_seconds() -> float:
    """In a new process whose Triton cache is empty."""
    command = [sys.executable, "-m", "benchmarks.scaling", "--first-call"]
    with tempfile.TemporaryDirectory() as cache:
        return float(subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}))


def _within(name: str, figure: float, limit: float) -> bool:
    print(f"{name}: {figure:.1f}, limit {limit:.1f}{'' if figure <= limit else ', EXCEEDED'}", flush=True)
    return figure <= limit


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    if sys.argv[1:] == ["--first-call"]:
        print(_first_call_seconds())
        return 0
    print(f"One training step of a BERT-base layer in bf16, on {torch.cuda.get_device_name()}")
    passed = _within("seconds from a cold cache", _cold_seconds(), COLD_SECONDS)
    larger = {
        "batch": USUAL._replace(batch=10 * USUAL.batch),
        "length": USUAL._replace(length=10 * USUAL.length),
    }
    steps = {name: training_step(shape) for name, shape in ({"usual": USUAL} | larger).items()}
    times = gpu_times(steps)
    for name, shape in larger.items():
        growth = multiply_adds(shape) / multiply_adds(USUAL)
        label = f"growth in time at ten times the {name} (the arithmetic grows {growth:.1f}-fold)"
        passed &= _within(label, times[name] / times["usual"], SLACK * growth)
    return 0 if passed else 1


if __name__ == "__main__":
    with use_backend("triton"):
        sys.exit(main())
