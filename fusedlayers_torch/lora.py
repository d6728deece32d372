"""Reads PEFT's LoRA layers into a projection's adapters. PEFT is known only by its class names."""

from typing import Any

from torch import nn

from fusedlayers.encoder.description import LowRank, Projection
from fusedlayers.encoder.finder import Finder

LINEAR = "peft.tuners.lora.layer.Linear"


def _names(finder: Finder, names: Any) -> list[str]:
    return [names] if isinstance(names, str) else finder.look.keys(names)


def _adapter(finder: Finder, wrapper: Any, path: str, name: str) -> LowRank | None:
    modules, look = finder.modules, finder.look
    for part in ("lora_A", "lora_B", "lora_dropout"):  # dictionaries, which are never called
        finder.found[f"{path}.{part}"] = modules.attribute(wrapper, part)
    if look.entry(look.own(finder.found[f"{path}.lora_A"], "_modules"), name) is None:
        return None
    variant = look.entry(modules.attribute(wrapper, "lora_variant"), name)
    if variant is not None:
        finder.refuse(f"{path} has an adapter of the kind {type(variant).__name__}")
    down, up = (finder.projection(f"{path}.{part}.{name}") for part in ("lora_A", "lora_B"))
    if down.bias or up.bias:
        finder.refuse(f"{path} has an adapter with a bias")
    scale = finder.constant(look.entry(modules.attribute(wrapper, "scaling"), name), f"{path}.scaling")
    dropout = finder.dropout(f"{path}.lora_dropout.{name}")
    return LowRank(down.weight, up.weight, finder.kinds.number(scale), dropout)


def read_projection(finder: Finder, path: str) -> Projection:
    modules, wrapper = finder.modules, finder.module(path, (type(finder.child(path)),))
    if isinstance(finder.found[path.rpartition(".")[0]], nn.MultiheadAttention):
        finder.refuse(f"{path} has an adapter, which nn.MultiheadAttention never calls")
    if modules.has_hook(wrapper):  # as while a call has `adapter_names`
        finder.reason = f"{path} has a hook, or its adapter is chosen by adapter_names"
    base = finder.projection(f"{path}.base_layer")
    is_merged = bool(_names(finder, modules.attribute(wrapper, "merged_adapters")))
    is_disabled = modules.setting(wrapper, "_disable_adapters")
    if is_merged and is_disabled:
        finder.refuse(f"{path} has a merged adapter that is disabled, which its own code takes out again")
    if finder.reason or is_merged or is_disabled:
        return base
    active = _names(finder, modules.attribute(wrapper, "_active_adapter"))
    adapters = [_adapter(finder, wrapper, path, name) for name in active]
    return base._replace(adapters=tuple([adapter for adapter in adapters if adapter is not None]))
