"""Compiles a model's kernels ahead of its first real call."""

from typing import Any

import torch
from torch import nn


def warm_up(model: nn.Module, /, *example_inputs: Any, **kwargs: Any) -> None:
    """Compile what calls like this one will need, forward and backward, at other sizes too.

    Call it as the real calls will be made: in the same mode, and under the same autocast and `no_grad`.
    Give it the same kinds of mask, and a batch of at least two, since a batch of one may be broadcast.
    It runs `model` once, and leaves its buffers, its gradients and the random generators as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng(sorted(gpus)):
            model(*example_inputs, **kwargs)
    finally:
        for buffer, values in buffers:
            buffer.data.copy_(values)
