"""Follows `import paddlenlp`, which gives the stock layer and stack a `forward` with more arguments.

Nothing here imports PaddleNLP.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor, nn

_HOME = "paddlenlp.transformers.model_outputs"
FORWARDS = (f"{_HOME}._transformer_encoder_layer_fwd", f"{_HOME}._transformer_encoder_fwd")


def is_imported() -> bool:
    return _HOME in sys.modules


class Outputs(NamedTuple):
    """What a stack is asked to return, under PaddleNLP's names."""

    output_attentions: bool = False
    output_hidden_states: bool = False
    return_dict: bool = False

    def arrange(self, last: Tensor, states: list[Tensor], weights: list[Tensor]) -> Any:
        """`states` are the stack's input and each layer's output."""
        asked = {"hidden_states": tuple(states)} if self.output_hidden_states else {}
        asked |= {"attentions": tuple(weights)} if self.output_attentions else {}
        if self.return_dict:
            record = sys.modules[_HOME].BaseModelOutputWithPastAndCrossAttentions
            return record(last_hidden_state=last, **asked)
        return (last, *asked.values()) if asked else last


class Layer:
    """Holds the fused layer's `forward` under PaddleNLP. Paddle finds a method again by its name."""

    def forward(
        self: Any,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Any = None,
        output_attentions: bool = False,
        _packing: Any = None,
    ) -> Any:
        return self._dispatch(src, src_mask, cache, _packing, bool(output_attentions))


class Stack:
    """Holds the fused stack's."""

    def forward(
        self: Any,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Any = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
        return_dict: bool = False,
    ) -> Any:
        return self._dispatch(src, src_mask, cache, output_attentions, output_hidden_states, return_dict)


class Forward:
    """A method with the stock class's present signature, whichever package was imported first.

    One signature cannot serve for both: `recompute` refuses keyword-only parameters. This is not a
    decorator, because `to_static` would apply one again to the translated function.
    """

    def __init__(self, plain: Callable[..., Any], extended: Callable[..., Any]) -> None:
        self.variants = plain, extended

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.variants[is_imported()].__get__(instance, owner)


def ask_for_weights(layer: nn.Layer, wanted: bool) -> None:
    """PaddleNLP's layer sets this flag at each call, so what an earlier call left there must not count."""
    attention = layer.self_attn
    if getattr(attention, "need_weights", None) is not wanted:
        attention.need_weights = wanted
