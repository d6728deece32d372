"""Question answering takes a softmax over positions, in which skipped padding must have no share."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusedlayers_torch.hf.batch import from_layer_mask, is_key_only
from fusedlayers_torch.hf.model import SKIP_PADDING

_NO_SHARE = -1e4  # finite in every dtype


def _padding(model: Any, mask: Any, logits: Tensor) -> Tensor | None:
    if mask.dim() == 2:
        return mask.to(logits.device) == 0
    like = logits.to(mask.dtype) if mask.is_floating_point() else logits
    batch = from_layer_mask(mask, like, model.config._attn_implementation, True, None)
    return batch.padding() if batch.skips_padding else None


def answers_forward(stock: Any) -> Callable[..., Any]:
    names = tuple(inspect.signature(stock.forward).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        mask = arguments.get("attention_mask")
        skips = self.base_model.__dict__.get(SKIP_PADDING) and isinstance(mask, Tensor)
        if not skips or not (mask.dim() == 2 or (mask.dim() == 4 and is_key_only(mask))):  # type: ignore[union-attr, arg-type]
            return stock.forward(self, *args, **kwargs)
        targets = [arguments.pop(name, None) for name in ("start_positions", "end_positions")]
        return_dict = arguments.pop("return_dict", None)
        out = stock.forward(self, **arguments, return_dict=True)
        logits, padding = [out.start_logits, out.end_logits], _padding(self, mask, out.start_logits)
        if padding is not None:
            logits = [scores.masked_fill(padding, _NO_SHARE) for scores in logits]
        loss = None
        if targets[0] is not None and targets[1] is not None:
            loss = (_loss(logits[0], targets[0]) + _loss(logits[1], targets[1])) / 2
        out = type(out)(loss, *logits, out.hidden_states, out.attentions)
        return out if (self.config.return_dict if return_dict is None else return_dict) else out.to_tuple()

    return forward


def _loss(logits: Tensor, positions: Tensor) -> Tensor:
    """An answer that lies beyond the text is ignored."""
    length = logits.shape[1]
    return F.cross_entropy(logits, positions.reshape(-1).clamp(0, length), ignore_index=length)
