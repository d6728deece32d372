"""PaddleNLP's heads whose answers depend on the states at padded positions, which must then be computed."""

import warnings
from collections.abc import Callable

from paddle import nn

_HEADS = {
    "SkepCrfForTokenClassification": "runs a GRU over the padded positions too",
    "ErnieCtmWordtagModel": "has a loss over all positions",
    "ForCausalLM": "predicts the first token after left padding from a padded position",
    "ForQuestionAnswering": "takes a softmax over all positions",
}


def _why_padding_is_read(layer: nn.Layer) -> str | None:
    names = [kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("paddlenlp.")]
    return next((why for suffix, why in _HEADS.items() for name in names if name.endswith(suffix)), None)


def under_padding_readers(model: nn.Layer, holds_fused_layer: Callable[[nn.Layer], bool]) -> set[nn.Layer]:
    """Warns of each such head."""
    found: set[nn.Layer] = set()
    for layer in model.sublayers(True):
        reason = _why_padding_is_read(layer)
        if reason and holds_fused_layer(layer):
            found.update(layer.sublayers(True))
            message = f"skip_padding has no effect on {type(layer).__name__}, which {reason}."
            warnings.warn(message, stacklevel=3)
    return found
