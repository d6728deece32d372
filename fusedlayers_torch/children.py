"""Reads a layer's submodules, and notices when one is no longer the stock module.

This runs at every call, so it reads `__dict__` directly: `Module.__getattr__` costs a microsecond.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fusedlayers_torch.host import DTYPE_NAMES, PLAIN_TYPES

Parameters = tuple[
    Any, Any, Any, Any, Any, Any
]  # the norm's, the output projection's and the input projection's
LINEAR_TYPES = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)


def global_hooks() -> str | None:
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return "a global module hook is registered"
    return None


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_user_hooks(module: Any) -> bool:
    """Transformers leaves capture hooks for good after `output_hidden_states=True`, but they idle."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    for hook in module._forward_hooks.values():
        if getattr(hook, "__name__", "") != "output_capturing_hook":
            return True
    return False


def changed(child: Any, name: str, stock_types: tuple[type, ...]) -> str | None:
    """Why `child` has to be called rather than fused, if it has to."""
    if type(child) not in stock_types:
        return f"{name} is a {type(child).__name__}"
    if has_hooks(child):
        return f"{name} has a hook"
    if "forward" in child.__dict__:
        return f"{name}.forward is replaced"
    for parameter in child._parameters.values():
        if parameter is not None and type(parameter) not in PLAIN_TYPES:
            return f"{name} holds a {type(parameter).__name__}"
    return None


def weight_and_bias(
    child: Any, weight: str = "weight", bias: str = "bias"
) -> tuple[Tensor | None, Tensor | None]:
    parameters = child._parameters
    if weight in parameters and bias in parameters:
        return parameters[weight], parameters[bias]
    return getattr(child, weight), getattr(child, bias, None)  # DataParallel and FSDP set plain attributes


def dropout_rate(child: Any) -> float:
    return float(child.p) if child.training else 0.0


def activation_name(activation: Callable[[Tensor], Tensor]) -> str:
    """The core's name for `activation`, or "" if it has no kernel."""
    kind = type(activation)
    if activation is F.relu or activation is torch.relu or kind is nn.ReLU:
        return "relu"
    if activation is F.silu or kind is nn.SiLU:
        return "silu"
    if activation is F.gelu:
        return "gelu"
    approximation = None
    if kind is nn.GELU:
        approximation = activation.approximate  # type: ignore[attr-defined]
    elif isinstance(activation, functools.partial) and activation.func is F.gelu and not activation.args:
        approximation = activation.keywords.get("approximate", "none")
    return "gelu" if approximation == "none" else "gelu_tanh" if approximation == "tanh" else ""


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives products of `x`, if it is on."""
    if torch._C._is_any_autocast_enabled() and x.dtype in (torch.float32, torch.float16, torch.bfloat16):
        device_type = x.device.type
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    return None


def block_dtypes(x: Tensor, autocast: torch.dtype | None, norm_first: bool) -> tuple[str, str]:
    """Names of the products' dtype and of the result's, as the stock ops would give them."""
    if autocast is None:
        name = DTYPE_NAMES.get(x.dtype, "")
        return name, name
    # CUDA's autocast runs norms in fp32; the CPU's leaves them alone.
    result = torch.float32 if x.is_cuda and not norm_first else torch.promote_types(x.dtype, autocast)
    return DTYPE_NAMES.get(autocast, ""), DTYPE_NAMES[result]


def checked_parameters(
    parameters: Sequence[Tensor | None],
    names: Sequence[str],
    x: Tensor,
    x_name: str,
    autocast: torch.dtype | None,
) -> Any:
    """Contiguous parameters, given in the order of `BlockInputs`: the norm's two come first."""
    device, dtype = x.device, x.dtype
    result: list[Tensor | None] = []
    for index, parameter in enumerate(parameters):
        if parameter is not None:
            if parameter.device != device:
                raise RuntimeError(f"{x_name} is on {device}, but {names[index]} is on {parameter.device}")
            if parameter.dtype != dtype:
                fp32_norm = index < 2 and parameter.dtype == torch.float32 and dtype.itemsize == 2
                if not (fp32_norm or (autocast is not None and parameter.dtype in DTYPE_NAMES)):
                    raise RuntimeError(
                        f"{x_name} has dtype {dtype}, but {names[index]} has dtype {parameter.dtype}"
                    )
            parameter = parameter.contiguous()
        result.append(parameter)
    return result
