"""Fuses Hugging Face encoders in place. Classes are recognised by name, so no model's code is loaded."""

import functools
import inspect
import warnings
from typing import Any

from torch import nn

from fusedlayers_torch.hf import families, gte_remote
from fusedlayers_torch.hf.families import Family
from fusedlayers_torch.hf.layer import layer_forward
from fusedlayers_torch.hf.model import SKIP_PADDING, model_forward

SUPPORTED = ", ".join(family.name for family in families.FAMILIES)

_STOCK_CLASSES: dict[type, type] = {}  # by fused class


def patch(model: nn.Module, skip_padding: bool) -> int:
    """Fuse the supported layers in `model`, and return how many were not fused before."""
    count = 0
    for module in model.modules():
        if _layer_family(type(module)) and type(module) not in _STOCK_CLASSES and _calls_its_class(module):
            _fuse(module)
            count += 1
    layers = set(filter(is_fused_layer, model.modules()))
    for module in model.modules():
        if _model_family(type(module)) and any(map(is_fused_layer, module.modules())):
            if not _is_fused(module) and _calls_its_class(module):
                _fuse(module)
            if _is_fused(module):
                module.__dict__[SKIP_PADDING] = skip_padding
                layers.difference_update(module.modules())
    if skip_padding and layers:
        warnings.warn(
            f"skip_padding has no effect on {len(layers)} layers of {type(model).__name__}: padding is read "
            "by the base model, such as BertModel, which is not included or has its own forward.",
            stacklevel=3,
        )
    return count


def unpatch(model: nn.Module) -> int:
    """Give each module its stock class back, and return how many layers were fused."""
    count = 0
    for module in model.modules():
        if type(module) in _STOCK_CLASSES:
            count += is_fused_layer(module)
            module.__class__ = _STOCK_CLASSES[type(module)]
            module.__dict__.pop(SKIP_PADDING, None)
    return count


def is_layer(module: nn.Module) -> bool:
    """Whether `module` is a layer of a supported family, fused or not."""
    return any(map(_layer_family, type(module).__mro__))


def is_fused_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "_fused_family")


def _fuse(module: Any) -> None:
    module.__class__ = _fused_class(module.__class__)


def _is_fused(module: nn.Module) -> bool:
    return not _STOCK_CLASSES.keys().isdisjoint(type(module).__mro__)  # FSDP derives a class from ours


def _calls_its_class(module: nn.Module) -> bool:
    return "forward" not in module.__dict__


def _layer_family(kind: type) -> Family | None:
    for family in families.FAMILIES:
        if _is_named(kind, family, family.layer_class, gte_remote.LAYER_ARGUMENTS):
            return family
    return None


def _model_family(kind: type) -> Family | None:
    """A subclass counts as long as it keeps the stock `forward`."""
    owner = next(base for base in kind.__mro__ if "forward" in base.__dict__)
    for family in families.FAMILIES:
        if _is_named(owner, family, family.model_class, gte_remote.MODEL_ARGUMENTS):
            return family
    return None


def _is_named(kind: Any, family: Family, name: str, remote_arguments: tuple[str, ...]) -> bool:
    if kind.__name__ != name:
        return False
    if family.module:
        return bool(kind.__module__ == family.module)
    # Remote code has no fixed module, and each repository holds its own copy.
    return tuple(inspect.signature(kind.forward).parameters)[1:] == remote_arguments


@functools.cache
def _fused_class(stock: Any) -> type[nn.Module]:
    """A subclass under the same name, which `save_pretrained`, output capture and sharding policies read."""
    members: dict[str, Any] = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    forward: Any
    family = _layer_family(stock)
    if family:
        forward = (layer_forward if family.module else gte_remote.layer_forward)(stock, family)
        members["_fused_family"] = family.name
    else:
        family = _model_family(stock)
        assert family is not None
        forward = (model_forward if family.module else gte_remote.model_forward)(stock, family)
    forward.__signature__ = inspect.signature(stock.forward)  # Trainer picks a data set's columns by it
    forward.__doc__ = stock.forward.__doc__

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        if type(self) is not fused:
            return stock.__reduce_ex__(self, protocol)
        return _new_fused, (stock,), self.__getstate__()  # by name, pickle would find the stock class

    fused = type(stock.__name__, (stock,), members | {"forward": forward, "__reduce_ex__": __reduce_ex__})
    _STOCK_CLASSES[fused] = stock
    return fused


def _new_fused(stock: type) -> nn.Module:
    return object.__new__(_fused_class(stock))
