"""Fuses and unfuses a model's layers in place."""

import warnings

from paddle import nn

from fusedlayers.encoder.batch import check_skip_padding
from fusedlayers.encoder.prepare import forget_routes
from fusedlayers.ops.program import release_unused_plans
from fusedlayers_paddle.encoder import FusedTransformerEncoder
from fusedlayers_paddle.encoder_layer import FusedTransformerEncoderLayer
from fusedlayers_paddle.layer_inputs import check_model

_FUSED = (FusedTransformerEncoder, FusedTransformerEncoderLayer)


def _is_stock(layer: nn.Layer, kind: type) -> bool:
    return type(layer) is kind and "forward" not in vars(layer)


def _will_hold_fused_layer(model: nn.Layer) -> bool:
    return any(
        isinstance(layer, FusedTransformerEncoderLayer) or _is_stock(layer, nn.TransformerEncoderLayer)
        for layer in model.sublayers(True)
    )


def patch_model(model: nn.Layer, *, skip_padding: bool = False) -> int:
    """Turn each stock encoder layer in `model` into a fused one, and return how many were turned.

    Only classes change: layers, parameters and hooks stay the same objects. Patch before `to_static`.
    With `skip_padding`, padded tokens cost nothing and come out as zeros.
    """
    check_model(model)
    check_skip_padding(skip_padding)
    everything = model.sublayers(True)
    layers = [layer for layer in everything if _is_stock(layer, nn.TransformerEncoderLayer)]
    stacks = [
        layer
        for layer in everything
        if _is_stock(layer, nn.TransformerEncoder) and _will_hold_fused_layer(layer)
    ]
    if not _will_hold_fused_layer(model):
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            "paddle.nn.TransformerEncoderLayer, but not its subclasses or layers whose forward is replaced.",
            stacklevel=2,
        )

    # Nothing has changed so far, and nothing below can raise.
    for found, kind in zip((stacks, layers), _FUSED, strict=True):
        for layer in found:
            layer.__class__ = kind
    for layer in everything:
        if isinstance(layer, _FUSED):
            layer.skip_padding = skip_padding
    return len(layers)


def unpatch_model(model: nn.Layer) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    check_model(model)
    count = 0
    for layer in model.sublayers(True):
        forget_routes(layer)
        if type(layer) in _FUSED:
            layer.skip_padding = False
            vars(layer).pop("skip_padding", None)
            if "forward" not in vars(layer):  # as `to_static` sets it, bound to the fused class
                count += type(layer) is FusedTransformerEncoderLayer
                layer.__class__ = type(layer).__mro__[1]
    release_unused_plans()
    return count
