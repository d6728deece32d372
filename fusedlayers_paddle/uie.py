"""Keeps PaddleNLP's UIE from finding spans in skipped padding.

Its heads would turn the zeros there into `sigmoid(bias)`, and its decoding reads every position.
"""

from typing import Any

import paddle
from paddle import Tensor, nn

from fusedlayers.encoder.modules import full_name
from fusedlayers_paddle.framework import PADDLE

_MODELS = ("paddlenlp.transformers.ernie.modeling.UIE", "paddlenlp.transformers.ernie_m.modeling.UIEM")
_NEVER = -1e4  # a logit that fp16 can hold, and whose sigmoid is 0


def _rule_out_padding(head: nn.Layer, inputs: Any, logits: Tensor) -> Tensor:
    return PADDLE.fill(logits, paddle.all(inputs[0] == 0, axis=-1, keepdim=True), _NEVER)


def span_heads(model: nn.Layer) -> list[nn.Layer]:
    return [
        head
        for layer in model.sublayers(True)
        if any(full_name(kind) in _MODELS for kind in type(layer).__mro__)
        for name, head in layer.named_children()
        if name in ("linear_start", "linear_end")
    ]


def set_padding_hook(head: nn.Layer, wanted: bool) -> None:
    """The hook is found by its function, since a handle would not follow a copy of the model."""
    hooks = head._forward_post_hooks
    for key in [key for key, hook in hooks.items() if hook is _rule_out_padding]:
        del hooks[key]
    if wanted:
        head.register_forward_post_hook(_rule_out_padding)
