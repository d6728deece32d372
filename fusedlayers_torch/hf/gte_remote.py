"""GTE as the Hub's remote code defines it: `NewModel` and `NewLayer`.

That code predates transformers 5, which has no `get_extended_attention_mask` and loads non-persistent
buffers uninitialised. So the fused model builds its own mask, positions and rotary tables.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.families import Family
from fusedlayers.encoder.reader import Reader
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.batch import from_visible, stock_mask
from fusedlayers_torch.hf.layer import LayerRunner, own_batch, record_original, unusual_input
from fusedlayers_torch.hf.model import SKIP_PADDING, ModelReader, fused_layers
from fusedlayers_torch.hf.shared import Shared, unusable_terms

LAYER_ARGUMENTS = (
    "hidden_states",
    "attention_bias",
    "rope_embeds",
    "padding_inputs",
    "attention_scale",
    "subset_indices",
    "head_mask",
    "output_attentions",
    "qkv_inputs",
)
MODEL_ARGUMENTS = (
    "input_ids",
    "attention_mask",
    "length",
    "subset_indices",
    "token_type_ids",
    "position_ids",
    "head_mask",
    "inputs_embeds",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "unpad_inputs",
)
_SEPARATE_PROJECTIONS = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
_UNFUSED_ARGUMENTS = ("padding_inputs", "attention_scale", "subset_indices", "head_mask", "qkv_inputs")


def rotary_tables(
    positions: Tensor, head_size: int, theta: float, factor: float = 1.0, mixed_b: float | None = None
) -> tuple[Tensor, Tensor]:
    """cos and sin, [*positions.shape, head_size] in fp32. NTK scaling applies at every length."""
    pairs = torch.arange(head_size // 2, dtype=torch.float32, device=positions.device)
    exponents = 2 * pairs / head_size
    if factor <= 1:
        frequencies = 1 / theta**exponents
    elif mixed_b is None:
        frequencies = 1 / (theta * factor) ** exponents / factor ** (2 / head_size)
    else:
        stretch = torch.exp(math.log(factor) * ((pairs + 1) / (head_size // 2)) ** mixed_b)
        frequencies = 1 / theta**exponents / stretch
    angles = positions[..., None].float() * frequencies.repeat(2)
    return angles.cos(), angles.sin()


class Runner(LayerRunner):
    def read_layer(self, reader: Reader, layer: Any, prefix: str, windows: bool = False) -> None:
        family, attention = self.family, reader.attribute(layer, "attention")
        if attention is not None and reader.setting(attention, "pack_qkv") is False:
            family = family._replace(attention=family.attention._replace(projections=_SEPARATE_PROJECTIONS))
        reader.read_layer(layer, family, self.stock, prefix)

    def stock_layer(self, layer: Any, x: Tensor, mask: Any, kwargs: dict[str, Any]) -> Tensor:
        return self.stock.forward(layer, x, mask, **kwargs)[0]


def layer_forward(runner: LayerRunner) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(LAYER_ARGUMENTS, args, strict=False)) | kwargs
        # The encoder passes its layers no extra arguments, so this travels as `padding_inputs`.
        shared = arguments.pop("padding_inputs") if type(arguments.get("padding_inputs")) is Shared else None
        x: Any = arguments.get(LAYER_ARGUMENTS[0])
        bias, rope = arguments.get(LAYER_ARGUMENTS[1]), arguments.get(LAYER_ARGUMENTS[2])
        reason = "output_attentions is set" if arguments.get("output_attentions") else None
        for name in _UNFUSED_ARGUMENTS:
            if arguments.get(name) is not None:
                reason = f"{name} is given"
        reason = reason or (None if shared and shared.job else unusual_input(x))
        if reason:
            record_original(reason, x)
            return runner.stock.forward(self, **arguments)
        terms = {} if rope is None else {"cos": rope[0][:, :, 0], "sin": rope[1][:, :, 0]}
        shared = shared or Shared(None, "eager", skips=False)
        if shared.job is not None:
            turn = shared.turn_of(self)
            if turn or shared.suits_job(x, bias, terms):
                return (shared.run_turn(turn, x, terms),)
            shared.give_up_job()
        batch = own_batch(shared, x, bias, unusable_terms(terms))
        return (runner.run_alone(self, x, batch, terms, bias, {"rope_embeds": rope}),)

    return forward


def model_forward(stock: Any, family: Family) -> Callable[..., Any]:
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    reader = ModelReader(stock, family)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(MODEL_ARGUMENTS, args, strict=False)) | kwargs
        ids, embeds, mask = (arguments.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
        layers = fused_layers(self, family)
        if (
            layers is None
            or (ids is None) == (embeds is None)
            or (mask is not None and mask.dim() != 2)
            or any(name not in MODEL_ARGUMENTS for name in kwargs)
            or any(arguments.get(name) is not None for name in ("length", "subset_indices", "head_mask"))
        ):
            return stock.forward(self, *args, **kwargs)

        def setting(name: str) -> Any:
            return getattr(self.config, name) if arguments.get(name) is None else arguments[name]

        source: Any = embeds if ids is None else ids
        size, length = source.shape[:2]
        if mask is not None and mask.shape != (size, length):
            raise ValueError(f"attention_mask must have shape {[size, length]}, but has {list(mask.shape)}")
        visible = None if mask is None else mask.to(source.device, torch.bool)
        unpadded = setting("unpad_inputs") and visible is not None
        positions = arguments.get("position_ids")
        if positions is None and unpadded:  # each sequence counts its real tokens only
            positions = (visible.cumsum(1) - 1).clamp(min=0)  # type: ignore[union-attr]
        elif positions is None:
            positions = torch.arange(length, device=source.device)[None]

        x, _, rope, _ = self.embeddings(
            False,
            input_ids=ids,
            attention_mask=mask,
            token_type_ids=arguments.get("token_type_ids"),
            position_ids=positions,
            inputs_embeds=embeds,
        )
        if rope is not None:
            rope = _rope_embeds(self.embeddings.rotary_emb, positions, x.dtype)

        batch, bias = Batch(TORCH), None
        states_wanted, attentions_wanted = setting("output_hidden_states"), setting("output_attentions")
        if visible is not None:
            bias = stock_mask(visible, x.dtype)
            skips = bool(unpadded or self.__dict__.get(SKIP_PADDING)) and not attentions_wanted
            batch = from_visible(visible, x.dtype, skips)
            if self.config.use_memory_efficient_attention:  # xformers does not broadcast
                bias = bias.expand(-1, self.config.num_attention_heads, length, -1)
        job = None if states_wanted or attentions_wanted else reader.job(self, layers, batch, x.shape, False)
        batch.given = (bias,)
        encoded = self.encoder(
            x,
            attention_bias=bias,
            rope_embeds=rope,
            padding_inputs=Shared(batch, "eager", batch.skips_padding, job, layers),
            output_attentions=attentions_wanted,
            output_hidden_states=states_wanted,
        )
        out = BaseModelOutputWithPooling(
            last_hidden_state=encoded[0],
            pooler_output=None if self.pooler is None else self.pooler(encoded[0]),
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )
        if setting("return_dict"):
            return out
        return (encoded[0], out.pooler_output, *encoded[1:])

    return forward


def _rope_embeds(rotary: Any, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[1 or batch, length, 1, head size], from the config's values as the module copied them."""
    factor, mixed_b = getattr(rotary, "scaling_factor", 1.0), getattr(rotary, "mixed_b", None)
    cos, sin = rotary_tables(positions, rotary.dim, rotary.base, factor, mixed_b)
    return cos[:, :, None].to(dtype), sin[:, :, None].to(dtype)
