"""The state of torch that decides how a call may run."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers_torch import compat
from fusedlayers_torch.host import PLAIN_TYPES


@compat.run_while_compiling
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced by torch 2.11's Dynamo, this is true under compile too


@compat.run_while_compiling
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)  # torch 2.11's Dynamo cannot trace this


def transform_in_progress(x: Tensor) -> str | None:
    """Why this call has to be made of torch's own ops, whichever back end is named."""
    if _is_exporting():
        return "the model is being exported"
    if torch.jit.is_tracing():
        return "the model is being traced"
    if x.is_meta:
        return "the tensors are on the meta device"
    if compat.is_in_functorch(x):
        return "a torch.func transform is active"
    if compat.is_in_forward_mode(x):
        return "forward-mode differentiation is active"
    if type(x) not in PLAIN_TYPES:
        return "the input is a tensor subclass"
    return None


def call_in_fx_graph(module: nn.Module, *arguments: Any) -> Any:
    """One node for the module's `_forward`, or None unless `torch.fx` is tracing.

    It traces into all but torch's own modules, so the hooks and a subclass's code are in the graph already.
    """
    for argument in arguments:
        if isinstance(argument, torch.fx.Proxy):
            tracer: Any = argument.tracer
            return tracer.create_proxy("get_attr", tracer.path_of_module(module), (), {})._forward(*arguments)
    return None


def global_hooks() -> str | None:
    return "a global module hook is registered" if compat.has_global_hooks() else None


def is_traced() -> bool:
    """Whether something records torch's ops, and so has to see ours as custom ops."""
    return torch.compiler.is_compiling() or compat.dispatch_mode_count() > 0


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives products of `x`, if it is on."""
    if compat.any_autocast() and x.dtype in (torch.float32, torch.float16, torch.bfloat16):
        device_type = x.device.type
        if _has_autocast(device_type) and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    return None


def constant(value: float) -> float:
    """Dynamo may trace a number as a symbol, but a kernel's options are fixed."""
    if torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value
