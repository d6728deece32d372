"""Reports which back end serves each layer of a model."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fusedlayers.adapter.explanation import NOT_PATCHED, UNSUPPORTED, Explanation, explain_run
from fusedlayers.adapter.modules import unfused_layers
from fusedlayers_torch import functional, hf
from fusedlayers_torch.kinds import KINDS
from fusedlayers_torch.own_layers import OWN_LAYERS
from fusedlayers_torch.patch import check_model

_FUSABLE = (
    nn.TransformerEncoderLayer,
    functional.AdaLayerNormZero,
    functional.FusedCrossEntropyLoss,
    functional.FusedLinearCrossEntropyLoss,
    functional.HyperConnection,
)


def _is_supported(module: nn.Module) -> bool:
    is_own = any(map(OWN_LAYERS.family_of, type(module).__mro__))
    return isinstance(module, _FUSABLE) or is_own or hf.is_layer(module)


def explain(model: nn.Module, /, *example_inputs: Any, **example_kwargs: Any) -> Explanation:
    """Run `model` once, and list the layer, op, back end and reason of each op that ran.

    A transformers model may be given its tokenizer's or processor's output as it is.
    """
    check_model(model)
    match example_inputs:
        case (Mapping() as batch,) if hasattr(model, "main_input_name"):
            example_inputs, example_kwargs = (), {**batch, **example_kwargs}
    others = set(unfused_layers(model, _is_supported))
    layers = [
        (name, module) for name, module in model.named_modules() if module in others or _is_supported(module)
    ]
    return explain_run(
        lambda: model(*example_inputs, **example_kwargs),
        model,
        layers,
        KINDS.children,
        "register_forward_hook",
        lambda layer: UNSUPPORTED if layer in others else NOT_PATCHED,
    )
