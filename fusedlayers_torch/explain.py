"""Reports which back end serves each layer of a model."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from fusedlayers import trace
from fusedlayers.explanation import ExplainedCall, Explanation
from fusedlayers_torch.patch import hugging_face


def explain(model: nn.Module, /, *example_inputs: Any, **example_kwargs: Any) -> Explanation:
    """Run `model` once, and list the layer, op, back end and reason of each block that ran."""
    report, hf = Explanation(), hugging_face()
    with trace() as calls, ExitStack() as hooks:

        def watch(name: str, layer: nn.Module) -> None:
            def note(*_: Any) -> None:
                unfused = [
                    ExplainedCall(name, "layer", "stock", f"{type(layer).__name__} is not a fused layer")
                ]
                report.extend([ExplainedCall(name, *call) for call in calls] or unfused)

            hooks.callback(layer.register_forward_pre_hook(lambda *_: calls.clear()).remove)
            hooks.callback(layer.register_forward_hook(note).remove)

        for name, module in model.named_modules():
            if isinstance(module, nn.TransformerEncoderLayer) or (hf and hf.is_layer(module)):
                watch(name or type(module).__name__, module)
        model(*example_inputs, **example_kwargs)
    return report
