"""The `forward` of a base model with fused layers: it reads the 2-D mask, which the layers never see."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers_torch import children
from fusedlayers_torch.hf.batch import (
    KEYWORD,
    Batch,
    attentions_wanted,
    decoder_use,
    is_key_only,
    unknown_attention,
)
from fusedlayers_torch.hf.families import Family
from fusedlayers_torch.packing import plan_packing

SKIP_PADDING = "_skip_padding"  # an attribute of the base model


def fused_layers(model: Any, family: Family) -> Sequence[nn.Module] | None:
    """The model's layers, if all are fused. FSDP's and checkpointing's wrappers pass the attribute on."""
    layers = list(model.get_submodule(family.layers))
    for layer in layers:
        # Accelerate replaces `forward` to move a layer's arguments to its device, but cannot move a Batch.
        if not hasattr(layer, "_fused_family") or "forward" in layer.__dict__:
            return None
    return layers or None


def _hidden_dtype(model: Any) -> torch.dtype:
    weight = getattr(model.get_input_embeddings(), "weight", None)  # DataParallel's replicas have no `dtype`
    return weight.dtype if isinstance(weight, Tensor) and weight.is_floating_point() else model.dtype


def padding_mask(model: Any, visible: Tensor, additive: bool) -> Tensor:
    """[batch, 1, 1, length] for the original code. Transformers passes a 4-D mask on as it is."""
    mask = visible[:, None, None, :]
    if not additive:
        return mask
    dtype = _hidden_dtype(model)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def pack_batch(
    model: Any, batch: Batch, key_mask: Tensor, layers: Sequence[nn.Module], states_wanted: Any
) -> None:
    """Make the layers skip padding. Whatever looks between two layers must see padded tensors."""
    # The embeddings do not exist yet; the plan needs only their shape, dtype and device.
    stand_in = key_mask.new_empty((), dtype=_hidden_dtype(model)).expand(
        *key_mask.shape, model.config.hidden_size
    )
    batch.packing, batch.key_mask, batch.shape = plan_packing(stand_in, key_mask), None, key_mask.shape
    if states_wanted or children.global_hooks():
        return
    for layer in layers:
        if children.has_user_hooks(layer) or not hasattr(type(layer), "_fused_family"):
            return
    if len({id(layer) for layer in layers}) == len(layers):  # a shared layer could not tell its turn
        batch.first, batch.last = layers[0], layers[-1]


def model_forward(stock: Any, family: Family) -> Callable[..., Any]:
    stock_forward = stock.forward
    names = tuple(inspect.signature(stock_forward).parameters)[1:]
    mask_index = names.index("attention_mask")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        shared = _read_batch(self, family, arguments, arguments.get(names[0]))
        if shared is not None:
            kwargs[KEYWORD], mask = shared
            if len(args) > mask_index:
                args = (*args[:mask_index], mask, *args[mask_index + 1 :])
            else:
                kwargs["attention_mask"] = mask
        return stock_forward(self, *args, **kwargs)

    return forward


def _read_batch(
    model: Any, family: Family, arguments: dict[str, Any], source: Any
) -> tuple[Batch, Tensor | None] | None:
    """The batch and the original code's mask, or None to leave the mask to transformers and the layers."""
    config, mask = model.config, arguments.get("attention_mask")
    implementation = config._attn_implementation
    source = arguments.get("inputs_embeds") if source is None else source
    layers = fused_layers(model, family)
    if layers is None or decoder_use(config, arguments) or unknown_attention(implementation, arguments):
        return None
    batch = Batch(None, None, attentions_wanted(config, arguments))
    if mask is None:
        # Without a mask, transformers may find several sequences to a row in position_ids.
        return (batch, None) if arguments.get("position_ids") is None else None
    if not isinstance(mask, Tensor) or not isinstance(source, Tensor):
        return None

    skip_padding = model.__dict__.get(SKIP_PADDING) and mask.numel() > 0
    if mask.dim() == 2:
        visible = mask.to(source.device, torch.bool)
        mask = padding_mask(model, visible, implementation != "sdpa")
        batch.shape = visible.shape
        key_mask = ~visible if skip_padding or implementation == "sdpa" else mask[:, 0, 0]
    elif skip_padding and mask.dim() == 4 and is_key_only(mask) and not mask.requires_grad:
        if not (mask.is_floating_point() or (mask.dtype == torch.bool and implementation == "sdpa")):
            return None
        key_mask = mask[:, 0, 0] if mask.is_floating_point() else ~mask[:, 0, 0]
        if len(key_mask) == 1:
            key_mask = key_mask.expand(len(source), -1)
    else:
        return None

    if skip_padding:
        states_wanted = arguments.get("output_hidden_states", config.output_hidden_states)
        # GTE runs no more layers than its config counts.
        whole = len(layers) <= config.num_hidden_layers
        pack_batch(model, batch, key_mask, layers, states_wanted or not whole)
    else:
        batch.key_mask = key_mask
    return batch, mask
