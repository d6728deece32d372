"""Keeps PaddleNLP's UIE from finding spans in skipped padding.

Its heads would turn the zeros there into `sigmoid(bias)`, and its decoding reads every position.
"""

import weakref
from typing import Any

import paddle
from paddle import Tensor, nn

from fusedlayers.encoder.modules import full_name
from fusedlayers_paddle.framework import PADDLE

_MODELS = ("paddlenlp.transformers.ernie.modeling.UIE", "paddlenlp.transformers.ernie_m.modeling.UIEM")
_NEVER = -1e4  # a logit that fp16 can hold, and whose sigmoid is 0


def _rule_out_padding(head: nn.Layer, inputs: Any, logits: Tensor) -> Tensor:
    return PADDLE.fill(logits, paddle.all(inputs[0] == 0, axis=-1, keepdim=True), _NEVER)


class _HookHeads:
    """Hooks the heads that the model has at each call, because LoRA replaces them.

    It is a hook of the base model, since `LoRAModel` calls the outer one's `forward` without its hooks.
    """

    def __init__(self, model: nn.Layer | None) -> None:
        self.model = weakref.ref(model) if model is not None else lambda: None  # a cycle would delay freeing

    def __reduce__(self) -> tuple[Any, ...]:
        return _HookHeads, (self.model(),)

    def __call__(self, *_: Any) -> None:
        for name in ("linear_start", "linear_end"):
            head = getattr(self.model(), name, None)
            if isinstance(head, nn.Layer) and _rule_out_padding not in head._forward_post_hooks.values():
                head.register_forward_post_hook(_rule_out_padding)


def set_padding_hooks(model: nn.Layer, wanted: bool) -> None:
    """The hooks are found by what they are, since a handle would not follow a copy of the model."""
    layers = model.sublayers(True)
    for uie in [layer for layer in layers if any(full_name(kind) in _MODELS for kind in type(layer).__mro__)]:
        for layer in uie.sublayers():
            for hooks in (layer._forward_pre_hooks, layer._forward_post_hooks):
                for key, hook in list(hooks.items()):
                    if hook is _rule_out_padding or isinstance(hook, _HookHeads):
                        del hooks[key]
        if wanted:
            uie.base_model.register_forward_pre_hook(_HookHeads(uie))
