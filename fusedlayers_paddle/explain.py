"""Reports which back end serves each layer of a model."""

from typing import Any

from paddle import nn
from paddle.incubate import nn as incubate

from fusedlayers.adapter.explanation import Explanation, explain_run
from fusedlayers_paddle import functional
from fusedlayers_paddle.incubate_encoder_layer import PatchedIncubateEncoderLayer
from fusedlayers_paddle.layer_inputs import check_model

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


def explain(model: nn.Layer, /, *example_inputs: Any, **example_kwargs: Any) -> Explanation:
    """Run `model` once, and list the layer, op, back end and reason of each op that ran."""
    check_model(model)
    named: list[tuple[str, Any]] = list(model.named_sublayers(include_self=True))
    patched = [layer for _, layer in named if isinstance(layer, PatchedIncubateEncoderLayer)]
    inner = {id(child) for layer in patched for child in layer.children()}  # a hook would unfuse their layer
    layers = [
        (name, layer) for name, layer in named if issubclass(type(layer), _FUSABLE) and id(layer) not in inner
    ]
    return explain_run(
        lambda: model(*example_inputs, **example_kwargs), model, layers, "register_forward_post_hook"
    )
