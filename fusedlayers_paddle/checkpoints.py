"""Reads and writes a Paddle model's weights in any of the core's checkpoint layouts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import nn

from fusedlayers.checkpoints import LAYOUTS, PADDLE, TORCH, Arrays, convert_checkpoint, refuse_keys
from fusedlayers_paddle import compat
from fusedlayers_paddle.layer_inputs import check_model

_SAVED_NAMES = "StructuredToParameterName@@"  # `paddle.save` adds this entry, which holds no weights


def export_checkpoint(model: nn.Layer, layout: str) -> Arrays:
    """The weights of `model` as NumPy arrays, in the layout "torch", "paddle" or "paddle_incubate"."""
    _check_arguments(model, layout)
    return _convert(model, model.state_dict(), PADDLE, layout)


def load_checkpoint(model: nn.Layer, state: Mapping[str, Any], layout: str) -> None:
    """Set every weight of `model` from arrays or Paddle tensors in `layout`, or raise and set none."""
    _check_arguments(model, layout)
    arrays, parameters = _convert(model, state, layout, PADDLE), model.state_dict()
    refuse_keys("missing keys", parameters.keys() - arrays.keys())
    refuse_keys("unexpected keys", arrays.keys() - parameters.keys())
    for key, parameter in parameters.items():
        shape, dtype = list(arrays[key].shape), arrays[key].dtype
        if shape != list(parameter.shape):
            raise ValueError(f"{key} has shape {list(parameter.shape)}, but the checkpoint gives {shape}")
        if compat.dtype_of(arrays[key]) != parameter.dtype:
            raise ValueError(f"{key} has dtype {parameter.dtype}, but the checkpoint gives {dtype}")
    for key, parameter in parameters.items():
        parameter.set_value(arrays[key])


def _check_arguments(model: nn.Layer, layout: str) -> None:
    check_model(model)
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")


def _convert(model: nn.Layer, state: Mapping[str, Any], source: str, target: str) -> Arrays:
    """The model knows each layer's heads and norm order, and which other matrices are linear layers."""
    remaining = {key: np.array(value) for key, value in state.items() if key != _SAVED_NAMES}
    converted: Arrays = {}
    for name, layer in model.named_sublayers(include_self=True, remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(layer, nn.TransformerEncoderLayer):
            own = {key: remaining.pop(key) for key in list(remaining) if key.startswith(prefix)}
            if own:
                settings = {"heads": layer.self_attn.num_heads, "norm_first": layer.normalize_before}
                converted |= convert_checkpoint(own, source, target, **settings)  # type: ignore[arg-type]
        elif isinstance(layer, nn.Linear) and TORCH in (source, target) and f"{prefix}weight" in remaining:
            converted[f"{prefix}weight"] = remaining.pop(f"{prefix}weight").T.copy()
    return converted | remaining
