"""Fuses and unfuses a model's layers in place."""

import warnings

from paddle import nn

from fusedlayers.encoder.padding import check_skip_padding
from fusedlayers_paddle.encoder import FusedTransformerEncoder
from fusedlayers_paddle.encoder_layer import FusedTransformerEncoderLayer
from fusedlayers_paddle.layer_inputs import check_model


def _swap_classes(model: nn.Layer, old: type, new: type) -> int:
    check_model(model)
    layers = [layer for layer in model.sublayers(True) if type(layer) is old and "forward" not in vars(layer)]
    for layer in layers:
        layer.__class__ = new
    return len(layers)


def patch_model(model: nn.Layer, *, skip_padding: bool = False) -> int:
    """Turn each stock encoder layer in `model` into a fused one, and return how many were turned.

    Only classes change: layers, parameters and hooks stay the same objects. Patch before `to_static`.
    With `skip_padding`, padded tokens cost nothing and come out as zeros.
    """
    check_skip_padding(skip_padding)
    count = _swap_classes(model, nn.TransformerEncoderLayer, FusedTransformerEncoderLayer)
    for layer in model.sublayers(True):
        if (
            type(layer) is nn.TransformerEncoder
            and "forward" not in vars(layer)
            and _holds_fused_layer(layer)
        ):
            layer.__class__ = FusedTransformerEncoder
        if isinstance(layer, FusedTransformerEncoder | FusedTransformerEncoderLayer):
            layer.skip_padding = skip_padding
    if not _holds_fused_layer(model):
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            "paddle.nn.TransformerEncoderLayer, but not its subclasses or layers whose forward is replaced.",
            stacklevel=2,
        )
    return count


def unpatch_model(model: nn.Layer) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    check_model(model)
    for layer in model.sublayers(True):
        if type(layer) in (FusedTransformerEncoder, FusedTransformerEncoderLayer):
            layer.skip_padding = False
            vars(layer).pop("skip_padding", None)
    _swap_classes(model, FusedTransformerEncoder, nn.TransformerEncoder)
    return _swap_classes(model, FusedTransformerEncoderLayer, nn.TransformerEncoderLayer)


def _holds_fused_layer(model: nn.Layer) -> bool:
    return any(isinstance(layer, FusedTransformerEncoderLayer) for layer in model.sublayers(True))
