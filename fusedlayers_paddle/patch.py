"""Fuses and unfuses a model's layers in place."""

import warnings

from paddle import nn
from paddle.incubate import nn as incubate

from fusedlayers.adapter import fallbacks
from fusedlayers.adapter.modules import warn_if_partly_fused
from fusedlayers.adapter.own_layers import SKIP_PADDING, check_family
from fusedlayers.encoder.checks import require_bool
from fusedlayers.encoder.families import Family
from fusedlayers.encoder.fp8 import set_fp8
from fusedlayers.encoder.prepare import forget_routes
from fusedlayers.ops.program import release_unused_plans
from fusedlayers_paddle import uie
from fusedlayers_paddle.encoder import FusedTransformerEncoder
from fusedlayers_paddle.encoder_layer import FusedTransformerEncoderLayer
from fusedlayers_paddle.incubate_encoder_layer import PatchedIncubateEncoderLayer
from fusedlayers_paddle.layer_inputs import check_model
from fusedlayers_paddle.own_layers import OWN_LAYERS, verify
from fusedlayers_paddle.padding_readers import under_padding_readers

_LAYERS: dict[type, type] = {
    nn.TransformerEncoderLayer: FusedTransformerEncoderLayer,
    incubate.FusedTransformerEncoderLayer: PatchedIncubateEncoderLayer,
}
_FUSED_LAYERS = tuple(_LAYERS.values())
_FUSED = (FusedTransformerEncoder, *_FUSED_LAYERS)


def _is_stock(layer: nn.Layer, *kinds: type) -> bool:
    return type(layer) in kinds and "forward" not in vars(layer)


def _is_or_will_be_fused(layer: nn.Layer) -> bool:
    is_own = OWN_LAYERS.classes.holds(layer) or (
        _is_stock(layer, type(layer)) and OWN_LAYERS.family_of(type(layer))
    )
    return isinstance(layer, _FUSED_LAYERS) or _is_stock(layer, *_LAYERS) or bool(is_own)


def _will_hold_fused_layer(model: nn.Layer) -> bool:
    return any(map(_is_or_will_be_fused, model.sublayers(True)))


def register_family(family: Family) -> None:
    """Let `patch_model` fuse the layers that `family` describes.

    `patch_model` compares each such layer with its own code, and raises `FamilyMismatch` if they differ.

        register_family(Family.of(MyLayer, Attention(...), Mlp(...), norm_first=True))
    """
    check_family(family)
    if family.model_class:
        raise ValueError("family.model_class names a transformers model, which needs fusedlayers_torch")
    OWN_LAYERS.register(family._replace(classes=(*family.classes, nn.Sequential)))


def patch_model(model: nn.Layer, *, skip_padding: bool = False, fp8: bool = False) -> int:
    """Turn each stock encoder layer in `model` into a fused one, and return how many were turned.

    Layers, parameters and hooks stay the same objects, under the same keys. Patch before `to_static`.
    With `skip_padding`, padded tokens cost nothing and come out as zeros. With `fp8`, the layers' products
    take E4M3 operands when gradients are off, which is faster and less exact: see docs/fp8.md.
    """
    check_model(model)
    require_bool("skip_padding", skip_padding)
    require_bool("fp8", fp8)
    everything = model.sublayers(True)
    layers = [layer for layer in everything if _is_stock(layer, *_LAYERS)]
    stacks = [
        layer
        for layer in everything
        if _is_stock(layer, nn.TransformerEncoder) and _will_hold_fused_layer(layer)
    ]
    own = OWN_LAYERS.changes(everything, verify)
    if not _will_hold_fused_layer(model):
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            "paddle.nn.TransformerEncoderLayer and paddle.incubate.nn.FusedTransformerEncoderLayer, "
            "but not their subclasses or layers whose forward is replaced; and PaddleClas's ViT. "
            "register_family adds a layer of your own.",
            stacklevel=2,
        )
    else:
        warn_if_partly_fused(model, _is_or_will_be_fused, stacklevel=2)
    keep_padding = under_padding_readers(model, _will_hold_fused_layer) if skip_padding else set()

    # Nothing has changed so far, and nothing below can raise.
    for layer in stacks:
        layer.__class__ = FusedTransformerEncoder
    for layer in layers:
        layer.__class__ = _LAYERS[type(layer)]
    for layer, kind in own.items():
        layer.__class__ = kind
    uie.set_padding_hooks(model, skip_padding)
    for layer in everything:
        set_fp8(layer, fp8 and _is_or_will_be_fused(layer))
        skips = skip_padding and layer not in keep_padding
        if isinstance(layer, _FUSED):
            layer.skip_padding = skips
        elif OWN_LAYERS.classes.holds(layer):
            vars(layer)[SKIP_PADDING] = skips
    fallbacks.warn_again()
    return len(layers) + len(own)


def unpatch_model(model: nn.Layer) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    check_model(model)
    count = 0
    for layer in model.sublayers(True):
        forget_routes(layer)
        set_fp8(layer, False)
        count += "forward" not in vars(layer) and OWN_LAYERS.unpatch(layer)
        if type(layer) in _FUSED:
            layer.skip_padding = False
            vars(layer).pop("skip_padding", None)
            if "forward" not in vars(layer):  # as `to_static` sets it, bound to the fused class
                count += type(layer) in _FUSED_LAYERS
                layer.__class__ = type(layer).__mro__[1]
    uie.set_padding_hooks(model, False)
    release_unused_plans()
    return count
