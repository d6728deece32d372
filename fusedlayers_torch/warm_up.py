"""Compiles a model's kernels ahead of its first real call."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers.adapter.buffers import keep_bindings


def warm_up(model: nn.Module, /, *example_inputs: Any, **kwargs: Any) -> None:
    """Compile what calls like this one will need, forward and backward, at other sizes too.

    Call it as the real calls will be made: in the same mode, and under the same autocast and `no_grad`.
    Give it the same kinds of mask, and a batch of at least two, since a batch of one may be broadcast.
    It runs `model` once, and leaves its buffers, its gradients and the random generators as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    with ExitStack() as undo, torch.random.fork_rng(sorted(gpus)):
        for module in model.modules():
            if any(map(nn.parameter.is_lazy, module.buffers(recurse=False))):
                _keep_once_made(module, undo)
            else:
                _keep(module, undo)
        model(*example_inputs, **kwargs)


def _keep(module: nn.Module, undo: ExitStack) -> None:
    undo.callback(keep_bindings(module))
    for buffer in module.buffers(recurse=False):
        if not nn.parameter.is_lazy(buffer):
            undo.callback(_restore, buffer, buffer.detach().clone())


def _keep_once_made(module: nn.Module, undo: ExitStack) -> None:
    """A lazy module makes its buffers in a hook of its own, which runs before this one."""

    def hook(*_: Any) -> None:
        handle.remove()
        _keep(module, undo)

    handle = undo.enter_context(module.register_forward_pre_hook(hook))


def _restore(buffer: Tensor, values: Tensor) -> None:
    if (
        buffer.shape != values.shape or buffer.layout != torch.strided
    ):  # a quantiser's observer resizes its own
        buffer.data = values
        return
    with torch.inference_mode(buffer.is_inference()):
        target = buffer.data
        for axis, stride in enumerate(buffer.stride()):
            if stride == 0 and buffer.numel():  # torch refuses to write one address twice
                target, values = target.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
        target.copy_(values)
