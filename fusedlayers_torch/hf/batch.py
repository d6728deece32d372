"""What the layers of a stack share in one call: the mask in the kernels' form, and the packing."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers_torch.packing import Packing

KEYWORD = "fusedlayers_batch"  # transformers hands a model's extra keyword arguments on to each layer

_IMPLEMENTATIONS = ("sdpa", "eager")
_DECODER_ARGUMENTS = ("cache", "past_key_values", "encoder_hidden_states")
_SCORE_ARGUMENTS = ("position_bias", "softcap", "cu_seq_lens_q")


class Batch:
    """Never changed once a layer has seen it, so that checkpointing can run a layer again.

    Not a tuple or a dataclass, whose tensors FSDP would cast.
    """

    def __init__(self, key_mask: Tensor | None, mask: Tensor | None, obstacle: str | None) -> None:
        self.key_mask, self.mask = key_mask, mask  # as in BlockInputs
        self.obstacle = obstacle  # why attention must run the original code
        self.shape: tuple[int, ...] | None = None  # of the model's own [batch, length] mask
        self.packing: Packing | None = None
        # If set, tokens stay packed from the first layer to the last. Otherwise each layer packs its own.
        self.first: nn.Module | None = None
        self.last: nn.Module | None = None


def decoder_use(config: Any, arguments: dict[str, Any]) -> str | None:
    """Why the whole layer must run the original code, if it must."""
    settings = config.__dict__  # a config's attributes take microseconds to read
    if settings.get("is_decoder") or arguments.get("is_causal", settings.get("is_causal")):
        return "the model is used as a decoder"
    for name in _DECODER_ARGUMENTS:
        if arguments.get(name) is not None:
            return f"{name} is given, as for a decoder"
    return None


def unknown_attention(implementation: str | None, arguments: dict[str, Any]) -> str | None:
    """Why attention may compute something else than the kernels do, or read masks in another way."""
    if implementation is not None and implementation not in _IMPLEMENTATIONS:
        return f"attn_implementation is {implementation}, not sdpa or eager"
    for name in _SCORE_ARGUMENTS:
        if arguments.get(name) is not None:
            return f"{name} is given"
    return None


def attentions_wanted(config: Any, arguments: dict[str, Any]) -> str | None:
    wanted = arguments.get("output_attentions", config.__dict__.get("_output_attentions"))
    return "output_attentions is set" if wanted else None


def is_key_only(mask: Tensor) -> bool:
    """Whether a 4-D mask is the same for every head and query."""
    return mask.shape[1] == 1 and (mask.shape[2] == 1 or (mask.stride(2) == 0 and not mask.requires_grad))


def read_mask(mask: Any, x: Tensor, implementation: str | None, obstacle: str | None) -> Batch:
    """Translate the mask that a layer received: None, or 4-D and either additive or True where visible."""
    if mask is None or obstacle:
        return Batch(None, None, obstacle)
    if not isinstance(mask, Tensor):
        return Batch(None, None, f"unknown mask form: a {type(mask).__name__}")
    batch, length = x.shape[:2]
    shape = mask.shape
    # Only SDPA reads booleans as visibility; the eager code adds them to the scores.
    boolean = mask.dtype == torch.bool and implementation == "sdpa"
    if not (
        (boolean or mask.dtype in (x.dtype, torch.float32))
        and mask.device == x.device
        and len(shape) == 4
        and (shape[0] == 1 or shape[0] == batch)
        and (shape[2] == 1 or shape[2] == length)
        and shape[3] == length
    ):
        return Batch(None, None, f"unknown mask form: {mask.dim()}-D {mask.dtype} for {implementation}")
    if is_key_only(mask):
        return Batch(~mask[:, 0, 0] if boolean else mask[:, 0, 0], None, None)
    return Batch(None, ~mask if boolean else mask, None)
