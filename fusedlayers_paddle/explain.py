"""Reports which back end serves each layer of a model."""

from contextlib import ExitStack
from typing import Any

from paddle import nn
from paddle.incubate import nn as incubate

from fusedlayers import Call, trace
from fusedlayers.explanation import ExplainedCall, Explanation
from fusedlayers_paddle.layer_inputs import check_model

_FUSABLE = (
    nn.TransformerEncoderLayer,
    incubate.FusedMultiHeadAttention,
    incubate.FusedFeedForward,
    incubate.FusedBiasDropoutResidualLayerNorm,
)


def explain(model: nn.Layer, /, *example_inputs: Any, **example_kwargs: Any) -> Explanation:
    """Run `model` once, and list the layer, op, back end and reason of each block that ran."""
    check_model(model)
    report = Explanation()
    layers: list[tuple[str, Any]] = list(model.named_sublayers(include_self=True))
    names = {id(layer): name or type(layer).__name__ for name, layer in layers}
    with trace() as calls, ExitStack() as hooks:

        def note(layer: nn.Layer, *_: Any) -> None:
            unfused = Call("layer", "stock", f"{type(layer).__name__} is not a fused layer")
            report.extend(ExplainedCall(names[id(layer)], *call) for call in calls or [unfused])

        for layer in [layer for _, layer in layers if issubclass(type(layer), _FUSABLE)]:
            hooks.callback(layer.register_forward_pre_hook(lambda *_: calls.clear()).remove)
            hooks.callback(layer.register_forward_post_hook(note).remove)
        model(*example_inputs, **example_kwargs)
    return report
