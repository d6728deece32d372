"""Reads a layer's sublayers, and notices when one is no longer the stock layer."""

import functools
from typing import Any

import paddle.nn.functional as F
from paddle import nn

_ACTIVATIONS = ((F.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"), (F.swish, "silu"))


def changed(parent: nn.Layer, name: str, stock_type: Any, path: str = "") -> str | None:
    """Why the sublayer `name` has to be called rather than fused, if it has to."""
    child: Any = parent._sub_layers.get(name)
    if type(child) is not stock_type:
        return f"{path}{name} is a {type(getattr(parent, name)).__name__}"
    if child._forward_pre_hooks or child._forward_post_hooks:
        return f"{path}{name} has a hook"
    if "forward" in child.__dict__:
        return f"{path}{name}.forward is replaced"
    if stock_type is nn.Dropout and (child.axis is not None or child.mode != "upscale_in_train"):
        return f"{path}{name} has its own axis or mode"
    return None


def first_change(parent: nn.Layer, stock_types: dict[str, type], path: str = "") -> str | None:
    for name, stock_type in stock_types.items():
        if change := changed(parent, name, stock_type, path):
            return change
    return None


def dropout_rate(layer: nn.Layer, rate: float) -> float:
    return float(rate) if layer.training else 0.0


def activation_name(activation: Any) -> str:
    """The core's name for `activation`, or "" if it has no kernel."""
    if isinstance(activation, functools.partial) and activation.func is F.gelu and not activation.args:
        approximate = activation.keywords.get("approximate", False)
        return (
            "gelu" if approximate in (False, "none") else "gelu_tanh" if approximate in (True, "tanh") else ""
        )
    return next((name for function, name in _ACTIVATIONS if function is activation), "")
