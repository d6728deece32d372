"""The `forward` of a fused Hugging Face layer."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusedlayers.encoder.layer import LayerBlock
from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.mlp import MlpBlock
from fusedlayers_torch import bridge, children, shortcut
from fusedlayers_torch.hf.batch import (
    KEYWORD,
    Batch,
    attentions_wanted,
    decoder_use,
    read_mask,
    unknown_attention,
)
from fusedlayers_torch.hf.families import Family
from fusedlayers_torch.hf.parts import AttentionReader, MlpReader


class LayerRunner:
    """Runs the two blocks of any layer of one class."""

    def __init__(self, stock: type, family: Family) -> None:
        self.attention = AttentionReader(family.attention, stock.__module__, family.norm_first)
        self.mlp = MlpReader(family.mlp, stock.__module__, family.norm_first)
        self.original_attention, self.original_mlp = family.attention.original, family.mlp.original

    def run(
        self,
        layer: nn.Module,
        x: Tensor,
        batch: Batch,
        rotary: tuple[Tensor, Tensor] | None,
        stock_mask: Any,
        stock_kwargs: dict[str, Any],
    ) -> Tensor:
        packing: Any = batch.packing
        padded = batch.first is None
        if (padded or batch.first is layer) and batch.shape is not None and batch.shape != x.shape[:2]:
            raise ValueError(
                f"attention_mask must have shape {list(x.shape[:2])}, but has {list(batch.shape)}"
            )
        if batch.first is layer:
            x = packing.pack(x)

        cos, sin = (None, None) if rotary is None else (rotary[0].contiguous(), rotary[1].contiguous())
        given = {"key_mask": batch.key_mask, "mask": batch.mask, "cos": cos, "sin": sin}
        obstacle = batch.obstacle
        if cos is not None and sin is not None and (cos.requires_grad or sin.requires_grad):
            obstacle = obstacle or "the rotary tables need a gradient"

        def describe() -> tuple[LayerBlock, LayerBlock]:
            autocast = children.autocast_dtype(x)
            transform = bridge.transform_in_progress(x) or children.global_hooks()
            attention = transform or obstacle or self.attention.read(layer, x, autocast, **given)
            mlp = transform or self.mlp.read(layer, x, autocast)
            return (
                LayerBlock(
                    AttentionBlock,
                    attention,
                    lambda x: self.original_attention(layer, x, stock_mask, **stock_kwargs),
                ),
                LayerBlock(MlpBlock, mlp, lambda x: self.original_mlp(layer, x)),
            )

        out = shortcut.run(layer, x, describe, given, (self, obstacle), packing, padded)
        return packing.unpack(out) if batch.last is layer else out


def record_original(reason: str) -> None:
    bridge.record_portable(AttentionBlock.name, reason)
    bridge.record_portable(MlpBlock.name, reason)


def unusual_input(x: Any) -> str | None:
    if not isinstance(x, Tensor):
        raise TypeError(f"hidden_states must be a tensor, not {type(x).__name__}")
    return None if x.dim() == 3 else "hidden_states is not [batch, length, width]"


def layer_forward(stock: Any, family: Family) -> Callable[..., Tensor]:
    runner, stock_forward = LayerRunner(stock, family), stock.forward
    later_names = tuple(inspect.signature(stock_forward).parameters)[3:]
    config_path, rotary = (*family.attention.module.split("."), "config"), family.rotary

    def forward(
        self: nn.Module, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        batch = kwargs.pop(KEYWORD, None)
        for name, value in zip(later_names, args, strict=False):
            kwargs[name] = value
        if batch is None:  # the layer is called on its own, or the model did not know the mask
            config: Any = self
            for name in config_path:
                config = getattr(config, name, None)
            reason = unusual_input(hidden_states) or (
                f"{family.attention.module} is replaced" if config is None else decoder_use(config, kwargs)
            )
            if reason:
                record_original(reason)
                return stock_forward(self, hidden_states, attention_mask, **kwargs)
            implementation = config._attn_implementation
            obstacle = unknown_attention(implementation, kwargs) or attentions_wanted(config, kwargs)
            batch = read_mask(attention_mask, hidden_states, implementation, obstacle)
        tables = kwargs.get(rotary) if rotary else None
        if rotary and tables is None:
            raise TypeError(f"{rotary} must be the pair (cos, sin), not None")
        return runner.run(self, hidden_states, batch, tables, attention_mask, kwargs)

    return forward
