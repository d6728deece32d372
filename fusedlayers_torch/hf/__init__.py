"""Fuses Hugging Face encoders in place. Classes are recognised by name, so no model's code is loaded."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from fusedlayers.adapter.subclasses import Subclasses
from fusedlayers.encoder.families import Family
from fusedlayers_torch.hf import families, gte_remote, masked_lm
from fusedlayers_torch.hf.answers import answers_forward
from fusedlayers_torch.hf.layer import RUNNER, LayerRunner, layer_forward
from fusedlayers_torch.hf.model import NEEDS_IDS, SKIP_PADDING, model_forward, outer_forward
from fusedlayers_torch.hf.padding_readers import (
    finds_last_token_by_id,
    why_last_position_is_read,
    why_padding_is_read,
)
from fusedlayers_torch.hf.tables.base_model import ALSO_READ, UNREAD, BaseModel, notes

SUPPORTED = ", ".join(family.name for family in families.FAMILIES)

_OLDEST = 5, 17  # the layers of earlier releases take other arguments, or have other parts
_registered: list[Family] = []


def register(family: Family) -> None:
    """Only a layer can be compared with its code, so each will read the mask that its model gives it."""
    mask = UNREAD if notes(family).mask == UNREAD else ALSO_READ
    model = notes(family)._replace(mask=mask, one_by_one=True, is_registered=True)
    _registered.insert(0, family._replace(model=model))
    _CLASSES.forget()


def patch(
    model: nn.Module,
    skip_padding: bool,
    *,
    fused_loss: bool = False,
    verify: Callable[[nn.Module, Family], None] | None = None,
) -> int:
    """Fuse the supported layers, and return how many were not fused before. If it raises, none is."""
    stock = [
        module for module in model.modules() if not _CLASSES.holds(module) and "forward" not in vars(module)
    ]
    layers = {module: _family_of_layer(module) for module in filter(can_fuse, stock)}
    for module, family in layers.items():
        if verify and any(family is own for own in _registered):
            verify(module, family)
    fused = {*layers, *filter(is_fused_layer, model.modules())}
    holders = [
        module
        for module in stock
        if _wraps_layers(type(module), fused_loss) and not fused.isdisjoint(module.modules())
    ]
    classes = {module: _CLASSES.of(type(module)) for module in (*layers, *holders)}
    _warn_of_limits(model, fused, holders, skip_padding, fused_loss)
    keep_padding = _under_padding_readers(model, fused) if skip_padding else set()
    need_ids = {part for head in filter(finds_last_token_by_id, model.modules()) for part in head.modules()}

    for module, kind in classes.items():
        module.__class__ = kind
    for module in filter(_CLASSES.holds, model.modules()):
        if _model_family(type(module)) or _is_outer(type(module)):
            vars(module)[SKIP_PADDING] = skip_padding and module not in keep_padding
            if module in need_ids:
                vars(module)[NEEDS_IDS] = True
        elif _is_head(type(module), masked_lm.SUFFIX):
            vars(module)[masked_lm.FUSED_LOSS] = fused_loss
    return len(layers)


def _under_padding_readers(model: nn.Module, layers: set[nn.Module]) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for module in model.modules():
        reason = None if module in found else why_padding_is_read(module, _notes_on(module))
        if reason and not layers.isdisjoint(module.modules()):
            found.update(module.modules())
            warnings.warn(
                f"skip_padding has no effect on {type(module).__name__}, which {reason}.",
                stacklevel=4,
            )
    return found


def reads_last_position(model: nn.Module, has_ids: bool) -> bool:
    """Whether more padding at the end would change what a stock head makes of a call."""
    for module in model.modules():
        if why_last_position_is_read(module, _notes_on(module)):
            return True
        if finds_last_token_by_id(module):
            config: Any = module.config
            return not has_ids or config.get_text_config().pad_token_id is None
    return False


def _notes_on(module: nn.Module) -> BaseModel | None:
    family = _model_family(type(module))
    return notes(family) if family else None


def _warn_of_limits(
    model: nn.Module, layers: set[nn.Module], holders: list[nn.Module], skip_padding: bool, fused_loss: bool
) -> None:
    name, padded, has_head = type(model).__name__, set(layers), False
    found = [_family_of_layer(layer) for layer in layers]
    for own, obstacle in {family.name: family.attention.obstacle for family in found}.items():
        if obstacle:
            warnings.warn(
                f"patch_model fused only the MLP of {own}, not attention: {obstacle}.", stacklevel=4
            )
    for module in model.modules():
        if module in holders or _CLASSES.holds(module):
            family = _model_family(type(module))
            padded.difference_update(module.modules() if family else ())
            has_head |= _is_head(type(module), masked_lm.SUFFIX)
    if skip_padding and padded:
        warnings.warn(
            f"skip_padding has no effect on {len(padded)} layers of {name}: padding is read by the base "
            "model, such as BertModel, which is not included, has its own forward, or keeps its attention.",
            stacklevel=4,
        )
    if fused_loss and not has_head:
        warnings.warn(masked_lm.no_head(model), stacklevel=4)


def why_unsupported(model: nn.Module) -> str | None:
    """Why `model`'s layers of transformers' own families stay as they are, if they do."""
    version = getattr(sys.modules.get("transformers"), "__version__", "0")
    found = [_layer_family(type(module)) for module in model.modules()]
    if tuple(map(int, version.split(".")[:2])) >= _OLDEST or not any(kind and kind.module for kind in found):
        return None
    oldest = ".".join(map(str, _OLDEST))
    return f"transformers {version} is not supported; pip install 'transformers>={oldest}'"


def unpatch(model: nn.Module) -> int:
    """Give each module its stock class back, and return how many layers were fused."""
    count = 0
    for module in model.modules():
        if type(module) in _CLASSES.stock:
            count += is_fused_layer(module)
            module.__class__ = _CLASSES.stock[type(module)]
            for name in (SKIP_PADDING, NEEDS_IDS, masked_lm.FUSED_LOSS):
                module.__dict__.pop(name, None)
    return count


def is_layer(module: nn.Module) -> bool:
    """Whether `module` is a layer of a supported family, fused or not."""
    return any(
        family and not _is_excluded(module, family) for family in map(_layer_family, type(module).__mro__)
    )


def can_fuse(module: nn.Module) -> bool:
    family = _layer_family(type(module))
    return family is not None and "forward" not in vars(module) and not _is_excluded(module, family)


def is_fused_layer(module: nn.Module) -> bool:
    return hasattr(type(module), RUNNER)


def _all_families() -> tuple[Family, ...]:
    return *_registered, *families.FAMILIES


def _is_excluded(layer: nn.Module, family: Family) -> bool:
    return bool(vars(layer).get(notes(family).unless))


def _family_of_layer(layer: nn.Module) -> Family:
    return next(filter(None, map(_layer_family, type(layer).__mro__)))


def _layer_family(kind: type) -> Family | None:
    for family in _all_families():
        if _is_named(kind, family, family.layer_class, gte_remote.LAYER_ARGUMENTS):
            return family
    return None


def _model_family(kind: type) -> Family | None:
    owner = _forward_owner(kind)
    for family in _all_families():
        if _is_named(owner, family, family.model_class, gte_remote.MODEL_ARGUMENTS):
            return family
    return None


def _is_outer(kind: type) -> bool:
    owner = _forward_owner(kind)
    return any(_is_named(owner, family, notes(family).outer_class, ()) for family in _all_families())


def _is_head(kind: type, suffix: str) -> bool:
    """Its `forward` may be a generic one of transformers."""
    homes = {family.module for family in families.FAMILIES}
    is_named = any(base.__name__.endswith(suffix) and base.__module__ in homes for base in kind.__mro__)
    return is_named and _forward_owner(kind).__module__.startswith("transformers.")


def _wraps_layers(kind: type, fused_loss: bool) -> bool:
    is_head = _is_head(kind, "ForQuestionAnswering") or (fused_loss and _is_head(kind, masked_lm.SUFFIX))
    return is_head or _is_outer(kind) or _model_family(kind) is not None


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


def _members(stock: Any) -> dict[str, Any]:
    if family := _layer_family(stock):
        runner = (LayerRunner if family.module else gte_remote.Runner)(stock, family)
        return {
            RUNNER: runner,
            "forward": (layer_forward if family.module else gte_remote.layer_forward)(runner),
        }
    if family := _model_family(stock):
        return {"forward": (model_forward if family.module else gte_remote.model_forward)(stock, family)}
    if _is_outer(stock):
        return {"forward": outer_forward(stock)}
    if _is_head(stock, masked_lm.SUFFIX):
        return {"forward": masked_lm.loss_forward(stock)}
    if _is_head(stock, "ForQuestionAnswering"):
        return {"forward": answers_forward(stock)}
    raise LookupError(f"call register_family for {stock.__qualname__} before loading a fused one")


def _new_fused(stock: type) -> nn.Module:
    return _CLASSES.new(stock)


_CLASSES = Subclasses(_members, _new_fused)
