"""Fuses Hugging Face encoders in place. Classes are recognised by name, so no model's code is loaded."""

import functools
import inspect
import sys
import warnings
from typing import Any

from torch import nn

from fusedlayers.encoder.families import Family
from fusedlayers_torch.hf import families, gte_remote
from fusedlayers_torch.hf.answers import answers_forward
from fusedlayers_torch.hf.layer import RUNNER, LayerRunner, layer_forward
from fusedlayers_torch.hf.model import SKIP_PADDING, model_forward

SUPPORTED = ", ".join(family.name for family in families.FAMILIES)

_OLDEST = 5, 17  # the layers of earlier releases take other arguments, or have other parts
_STOCK_CLASSES: dict[type, type] = {}  # by fused class


def patch(model: nn.Module, skip_padding: bool) -> int:
    """Fuse the supported layers, and return how many were not fused before. If it raises, none is."""
    classes = _fused_classes(model, skip_padding)
    for module, kind in classes.items():
        module.__class__ = kind
    for module in model.modules():
        if _is_fused(module) and _model_family(type(module)):
            vars(module)[SKIP_PADDING] = skip_padding
    return sum(map(is_fused_layer, classes))


def why_unsupported(model: nn.Module) -> str | None:
    """Why `model`'s layers of transformers' own families stay as they are, if they do."""
    version = sys.modules["transformers"].__version__
    found = [_layer_family(type(module)) for module in model.modules()]
    if tuple(map(int, version.split(".")[:2])) >= _OLDEST or not any(kind and kind.module for kind in found):
        return None
    oldest = ".".join(map(str, _OLDEST))
    return f"transformers {version} is not supported; pip install 'transformers>={oldest}'"


def _fused_classes(model: nn.Module, skip_padding: bool) -> dict[nn.Module, type]:
    stock = [module for module in model.modules() if not _is_fused(module) and "forward" not in vars(module)]
    changed = [module for module in stock if _layer_family(type(module))]
    layers = {*changed, *filter(is_fused_layer, model.modules())}
    for module in stock:
        kind = type(module)
        if (_model_family(kind) or _answers_questions(kind)) and not layers.isdisjoint(module.modules()):
            changed.append(module)
    for module in model.modules():
        if _model_family(type(module)) and (_is_fused(module) or module in changed):
            layers.difference_update(module.modules())
    if skip_padding and layers:
        warnings.warn(
            f"skip_padding has no effect on {len(layers)} layers of {type(model).__name__}: padding is read "
            "by the base model, such as BertModel, which is not included or has its own forward.",
            stacklevel=4,
        )
    return {module: _fused_class(module.__class__) for module in changed}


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
    return hasattr(type(module), RUNNER)


def _is_fused(module: nn.Module) -> bool:
    return not _STOCK_CLASSES.keys().isdisjoint(type(module).__mro__)  # FSDP derives a class from ours


def _layer_family(kind: type) -> Family | None:
    for family in families.FAMILIES:
        if _is_named(kind, family, family.layer_class, gte_remote.LAYER_ARGUMENTS):
            return family
    return None


def _model_family(kind: type) -> Family | None:
    owner = _forward_owner(kind)
    for family in families.FAMILIES:
        if _is_named(owner, family, family.model_class, gte_remote.MODEL_ARGUMENTS):
            return family
    return None


def _answers_questions(kind: type) -> bool:
    owner = _forward_owner(kind)
    is_head = owner.__name__.endswith("ForQuestionAnswering")
    return is_head and any(family.module == owner.__module__ for family in families.FAMILIES)


def _forward_owner(kind: type) -> type:
    """A subclass counts as long as it keeps the stock `forward`."""
    return next(base for base in kind.__mro__ if "forward" in base.__dict__)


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
    if family := _layer_family(stock):
        runner = members[RUNNER] = (LayerRunner if family.module else gte_remote.Runner)(stock, family)
        forward = (layer_forward if family.module else gte_remote.layer_forward)(runner)
    elif family := _model_family(stock):
        forward = (model_forward if family.module else gte_remote.model_forward)(stock, family)
    else:
        forward = answers_forward(stock)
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
