"""Reports which back end serves each layer of a model."""

from typing import Any

from paddle import nn
from paddle.incubate import nn as incubate

from fusedlayers.adapter.explanation import NOT_PATCHED, UNSUPPORTED, Explanation, explain_run
from fusedlayers.adapter.modules import unfused_layers
from fusedlayers_paddle import functional
from fusedlayers_paddle.incubate_encoder_layer import PatchedIncubateEncoderLayer
from fusedlayers_paddle.kinds import KINDS
from fusedlayers_paddle.layer_inputs import check_model
from fusedlayers_paddle.own_layers import OWN_LAYERS

_FUSABLE = (
    nn.TransformerEncoderLayer,
    PatchedIncubateEncoderLayer,
    incubate.FusedMultiHeadAttention,
    incubate.FusedFeedForward,
    incubate.FusedBiasDropoutResidualLayerNorm,
    functional.AdaLayerNormZero,
    functional.FusedCrossEntropyLoss,
    functional.FusedLinearCrossEntropyLoss,
    functional.HyperConnection,
)


def _is_supported(layer: nn.Layer) -> bool:
    return issubclass(type(layer), _FUSABLE) or any(map(OWN_LAYERS.family_of, type(layer).__mro__))


def explain(model: nn.Layer, /, *example_inputs: Any, **example_kwargs: Any) -> Explanation:
    """Run `model` once, and list the layer, op, back end and reason of each op that ran."""
    check_model(model)
    named: list[tuple[str, Any]] = list(model.named_sublayers(include_self=True))
    patched = [layer for _, layer in named if isinstance(layer, PatchedIncubateEncoderLayer)]
    inner = {id(child) for layer in patched for child in layer.children()}  # a hook would unfuse their layer
    others = set(unfused_layers(model, _is_supported))
    layers = [
        (name, layer)
        for name, layer in named
        if layer in others or (_is_supported(layer) and id(layer) not in inner)
    ]
    return explain_run(
        lambda: model(*example_inputs, **example_kwargs),
        model,
        layers,
        KINDS.children,
        "register_forward_post_hook",
        lambda layer: UNSUPPORTED if layer in others else NOT_PATCHED,
    )
