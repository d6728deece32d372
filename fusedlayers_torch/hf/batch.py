"""Reads the masks and options of a call, and says when only the original code understands them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlayers.encoder.batch import Batch
from fusedlayers_torch import compat
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.host import DTYPE_NAMES

MASKED = ("sdpa", "eager")  # the attention implementations whose layers get 4-D masks
FLASH = ("flash_attention_2", "flash_attention_3", "flash_attention_4")  # and those that get 2-D ones
_DECODER_ARGUMENTS = ("cache", "past_key_values", "encoder_hidden_states")
_SCORE_ARGUMENTS = ("position_bias", "softcap")


def decoder_use(config: Any, arguments: dict[str, Any], may_be_causal: bool = False) -> str | None:
    """Why the whole layer must run the original code, if it must."""
    settings = config.__dict__  # a config's attributes take microseconds to read
    if torch.compiler.is_compiling():
        hasattr(config, "is_causal")  # for its guard: a key that `__dict__` lacks gets none
    if settings.get("is_decoder") or (
        not may_be_causal and arguments.get("is_causal", settings.get("is_causal"))
    ):
        return "the model is used as a decoder"
    for name in _DECODER_ARGUMENTS:
        if arguments.get(name) is not None:
            return f"{name} is given, as for a decoder"
    return None


def unknown_attention(
    implementation: str | None, arguments: dict[str, Any], known: Sequence[str] = ()
) -> str | None:
    """Why attention may compute something else than the kernels do."""
    if implementation is not None and implementation not in (*MASKED, *FLASH, "flex_attention"):
        return f"attn_implementation is {implementation}, not sdpa, eager, flash or flex attention"
    for name in _SCORE_ARGUMENTS:
        if arguments.get(name) is not None and name not in known:
            return f"{name} is given"
    return None


def attentions_wanted(config: Any, arguments: dict[str, Any], attention: Any = None) -> str | None:
    wanted = arguments.get("output_attentions", config.__dict__.get("_output_attentions"))
    wanted = wanted or (attention is not None and compat.collects_attentions(attention))
    return "output_attentions is set" if wanted else None


def is_key_only(mask: Tensor) -> bool:
    """Whether a 4-D mask is the same for every head and query."""
    return mask.shape[1] == 1 and (mask.shape[2] == 1 or (mask.stride(2) == 0 and not mask.requires_grad))


def stock_mask(visible: Tensor, additive: torch.dtype | None) -> Tensor:
    """[batch, 1, 1, length] for the original code. Transformers passes a 4-D mask on as it is."""
    mask = visible.bool()[:, None, None, :]
    if additive is None:
        return mask
    return torch.zeros_like(mask, dtype=additive).masked_fill_(~mask, torch.finfo(additive).min)


def from_visible(
    visible: Tensor, additive: torch.dtype | None, skips: bool, reason: str | None = None
) -> Batch:
    """From a tokenizer's [batch, length] mask. `additive` is a dtype if the original code adds masks."""
    if skips:
        visible = visible if visible.dtype in DTYPE_NAMES else visible.bool()
        return Batch(TORCH, visible, skips_padding=True, marks_real=True, reason=reason)
    return Batch(
        TORCH, visible == 0 if additive is None else stock_mask(visible, additive)[:, 0, 0], reason=reason
    )


def from_layer_mask(
    mask: Any, x: Tensor, implementation: str | None, skips: bool, reason: str | None
) -> Batch:
    """From the mask that a layer received: None, 4-D and additive or true where visible, or flash's 2-D."""
    if mask is None or (reason and not skips):
        return Batch(TORCH, reason=reason)
    if not isinstance(mask, Tensor):
        return Batch(TORCH, reason=f"unknown mask form: a {type(mask).__name__}")
    (batch, length), shape = x.shape[:2], mask.shape
    if implementation in FLASH and shape == x.shape[:2] and mask.device == x.device:
        return from_visible(mask, None, skips, reason)
    # The eager code adds booleans to the scores.
    boolean = mask.dtype == torch.bool and implementation == "sdpa"
    if not (
        (boolean or mask.dtype in (x.dtype, torch.float32))
        and (implementation is None or implementation in MASKED)
        and mask.device == x.device
        and len(shape) == 4
        and (shape[0] == 1 or shape[0] == batch)
        and (shape[2] == 1 or shape[2] == length)
        and shape[3] == length
    ):
        return Batch(TORCH, reason=f"unknown mask form: {mask.dim()}-D {mask.dtype} for {implementation}")
    if not is_key_only(mask):
        return Batch(TORCH, None, ~mask if boolean else mask, reason=reason)
    key_mask = ~mask[:, 0, 0] if boolean else mask[:, 0, 0]
    return Batch(TORCH, key_mask.expand(batch, -1) if skips else key_mask, skips_padding=skips, reason=reason)
