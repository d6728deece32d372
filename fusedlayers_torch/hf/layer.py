"""The `forward` of a fused Hugging Face layer."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusedlayers.dispatch import PORTABLE
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import ATTENTION, MLP
from fusedlayers.encoder.families import Family
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.batch import attentions_wanted, decoder_use, from_layer_mask, unknown_attention
from fusedlayers_torch.hf.families import KINDS
from fusedlayers_torch.hf.shared import KEYWORD, Shared

RUNNER = "_fused_runner"  # an attribute of each fused layer class


def _read(reader: Reader, layer: nn.Module, variant: None) -> Style:
    getattr(type(layer), RUNNER).read_layer(reader, layer, "")
    return Style("hidden_states")


_SOURCE = Source(TORCH, KINDS, _read)


class LayerRunner:
    """Reads and runs any layer of one class."""

    def __init__(self, stock: Any, family: Family) -> None:
        self.stock, self.family = stock, family

    def read_layer(self, reader: Reader, layer: nn.Module, prefix: str) -> None:
        reader.read_layer(layer, self.family, self.stock, prefix)

    def stock_layer(self, layer: nn.Module, x: Tensor, mask: Any, kwargs: dict[str, Any]) -> Tensor:
        return self.stock.forward(layer, x, mask, **kwargs)

    def run(
        self,
        layer: nn.Module,
        x: Tensor,
        shared: Shared,
        tables: tuple[Tensor, Tensor] | None,
        mask: Any,
        kwargs: dict[str, Any],
    ) -> Tensor:
        """`mask` and `kwargs` are for the original code."""
        rotary = {} if tables is None else {"cos": tables[0], "sin": tables[1]}
        out = None if shared.job is None else shared.run_turn(layer, x, rotary)
        if out is not None:
            return out

        def original(index: int, kind: str, x: Tensor) -> Tensor:
            if kind == ATTENTION:
                return self.family.attention.original(layer, x, mask, **kwargs)
            return (
                self.family.mlp.original(layer, x)
                if kind == MLP
                else self.stock_layer(layer, x, mask, kwargs)
            )

        job: Any = prepare(_SOURCE, layer, x, _own_batch(shared, x, mask, rotary), x.shape, None, rotary)
        return job.run(x, original, rotary)


def _own_batch(shared: Shared, x: Tensor, mask: Any, rotary: dict[str, Tensor]) -> Batch:
    batch, reason = shared.batch, shared.reason
    if any([table.requires_grad for table in rotary.values()]):
        batch, reason = None, reason or "the rotary tables need a gradient"
    if batch is None or not batch.stands_for(mask):
        return from_layer_mask(mask, x, shared.implementation, shared.skips, reason)
    if batch.key_mask is not None and batch.key_mask.shape != x.shape[:2]:
        raise ValueError(
            f"attention_mask must have shape {list(x.shape[:2])}, but has {list(batch.key_mask.shape)}"
        )
    return batch


def record_original(reason: str) -> None:
    TORCH.record(ATTENTION, PORTABLE, reason)
    TORCH.record(MLP, PORTABLE, reason)


def unusual_input(x: Any) -> str | None:
    if not isinstance(x, Tensor):
        raise TypeError(f"hidden_states must be a tensor, not {type(x).__name__}")
    return None if x.dim() == 3 else "hidden_states is not [batch, length, width]"


def layer_forward(runner: LayerRunner) -> Callable[..., Tensor]:
    stock, family = runner.stock, runner.family
    later_names = tuple(inspect.signature(stock.forward).parameters)[3:]
    config_path, rotary = (*family.attention.module.split("."), "config"), family.rotary

    def forward(
        self: nn.Module, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        shared = kwargs.pop(KEYWORD, None)
        for name, value in zip(later_names, args, strict=False):
            kwargs[name] = value
        if shared is None or shared.job is None:  # a loop of the user's may pass anything
            config: Any = self
            for name in config_path:
                config = getattr(config, name, None)
            reason = unusual_input(hidden_states) or (
                f"{family.attention.module} is replaced" if config is None else decoder_use(config, kwargs)
            )
            if reason and (shared is None or config is not None):
                record_original(reason)
                return stock.forward(self, hidden_states, attention_mask, **kwargs)
            if config is not None:
                implementation = config._attn_implementation
                reason = unknown_attention(implementation, kwargs) or attentions_wanted(config, kwargs)
                if shared is None or reason != shared.reason:
                    shared = Shared(None, implementation, shared is not None and shared.skips, reason=reason)
        tables = kwargs.get(rotary) if rotary else None
        if rotary and tables is None:
            raise TypeError(f"{rotary} must be the pair (cos, sin), not None")
        return runner.run(self, hidden_states, shared, tables, attention_mask, kwargs)

    return forward
