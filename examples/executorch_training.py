"""Exports a small classifier's training step for ExecuTorch, and trains by running the file.

    python examples/executorch_training.py [--backend xnnpack|portable|vulkan] [--output step.pte]

ExecuTorch's Python runtime has no Vulkan back end, so a Vulkan file is written but not run.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from fusedlayers_torch import export_to_executorch
from fusedlayers_torch.functional import cross_entropy_with_grad

ROWS, FEATURES, HIDDEN, CLASSES = 64, 16, 32, 4
STEPS, LEARNING_RATE = 60, 0.5


class TrainingStep(nn.Module):
    """One step of SGD for `tanh(x @ first) @ second`.

    A file has no autograd, and a back end may freeze a module's parameters. So backward is written out, and
    the weights come in as arguments and go out as results.
    """

    def forward(self, x: Tensor, labels: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        hidden = (x @ first).tanh()  # [ROWS, HIDDEN]
        loss, logits_grad = cross_entropy_with_grad(hidden @ second, labels, ROWS)
        hidden_grad = logits_grad @ second.T
        first_grad = x.T @ (hidden_grad - hidden_grad * hidden * hidden)
        second_grad = hidden.T @ logits_grad
        return loss, first - LEARNING_RATE * first_grad, second - LEARNING_RATE * second_grad


def initial_weights() -> list[Tensor]:
    return [torch.randn(FEATURES, HIDDEN) / FEATURES**0.5, torch.randn(HIDDEN, CLASSES) / HIDDEN**0.5]


def batch(centres: Tensor) -> tuple[Tensor, Tensor]:
    """Points scattered around the centre of their class."""
    labels = torch.randint(CLASSES, (ROWS,))
    return centres[labels] + torch.randn(ROWS, FEATURES), labels


def train(file: bytes, centres: Tensor, weights: list[Tensor]) -> list[float]:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(file)
    step, losses = program.load_method("forward"), []
    for _ in range(STEPS):
        loss, *weights = step.execute([*batch(centres), *weights])
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=("xnnpack", "portable", "vulkan"), default="xnnpack")
    parser.add_argument("--output", type=Path, help="where to write the file")
    options = parser.parse_args()
    if options.backend == "vulkan" and options.output is None:
        parser.error("--backend vulkan needs --output")

    torch.manual_seed(0)
    centres, weights = torch.randn(CLASSES, FEATURES), initial_weights()
    file = export_to_executorch(TrainingStep(), (*batch(centres), *weights), backend=options.backend)
    print(f"The training step for {options.backend} takes {len(file)} bytes.")
    if options.output is not None:
        options.output.write_bytes(file)
    if options.backend == "vulkan":
        return 0

    losses = train(file, centres, weights)
    print(f"In {STEPS} runs of the file, the loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    return 0 if losses[-1] < losses[0] / 2 else 1


if __name__ == "__main__":
    sys.exit(main())
