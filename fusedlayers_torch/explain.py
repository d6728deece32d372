"""Reports which back end serves each layer of a model."""

from typing import Any

from torch import nn

from fusedlayers.adapter.explanation import Explanation, explain_run
from fusedlayers_torch import functional
from fusedlayers_torch.patch import hugging_face

_FUSABLE = (
    nn.TransformerEncoderLayer,
    functional.AdaLayerNormZero,
    functional.FusedCrossEntropyLoss,
    functional.FusedLinearCrossEntropyLoss,
    functional.HyperConnection,
)


def explain(model: nn.Module, /, *example_inputs: Any, **example_kwargs: Any) -> Explanation:
    """Run `model` once, and list the layer, op, back end and reason of each op that ran."""
    hf = hugging_face()
    layers = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, _FUSABLE) or (hf and hf.is_layer(module))
    ]
    return explain_run(
        lambda: model(*example_inputs, **example_kwargs), model, layers, "register_forward_hook"
    )
