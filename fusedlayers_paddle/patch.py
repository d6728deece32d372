"""Fuses and unfuses a model's layers in place."""

import warnings

from paddle import nn

from fusedlayers_paddle.encoder_layer import FusedTransformerEncoderLayer
from fusedlayers_paddle.layer_inputs import check_model


def _swap_classes(model: nn.Layer, old: type, new: type) -> int:
    check_model(model)
    layers = [layer for layer in model.sublayers(True) if type(layer) is old and "forward" not in vars(layer)]
    for layer in layers:
        layer.__class__ = new
    return len(layers)


def patch_model(model: nn.Layer) -> int:
    """Turn each stock encoder layer in `model` into a fused one, and return how many were turned.

    Only classes change: layers, parameters and hooks stay the same objects. Patch before `to_static`.
    """
    count = _swap_classes(model, nn.TransformerEncoderLayer, FusedTransformerEncoderLayer)
    if not any(isinstance(layer, FusedTransformerEncoderLayer) for layer in model.sublayers(True)):
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            "paddle.nn.TransformerEncoderLayer, but not its subclasses or layers whose forward is replaced.",
            stacklevel=2,
        )
    return count


def unpatch_model(model: nn.Layer) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    return _swap_classes(model, FusedTransformerEncoderLayer, nn.TransformerEncoderLayer)
