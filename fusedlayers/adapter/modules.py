"""Operations on module trees that are the same in both frameworks."""

import collections
import copy
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

_Module = TypeVar("_Module")
_ATTENTION = re.compile("Attention|Attn")


def copy_sharing_tensors(module: Any, kind: type[_Module], children: str) -> _Module:
    """`module` as a `kind`. `children` is the attribute that holds its submodules.

    Those are copied too, so that `eval()` or a hook on one layer leaves the other alone.
    """
    twin = object.__new__(kind)
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    vars(twin).pop("_compiled_call_impl", None)  # torch binds it to the original
    for name, child in vars(module)[children].items():
        if child is not None:
            vars(twin)[children][name] = copy_sharing_tensors(child, type(child), children)
    return twin


def unfused_layers(model: Any, is_fused: Callable[[Any], bool]) -> list[Any]:
    """The modules that look like transformer layers by their names, and are not fused."""

    def search(module: Any) -> tuple[list[Any], bool, bool]:
        """Also whether it holds attention, and whether it holds a layer."""
        if is_fused(module):
            return [], True, True
        name, inside = type(module).__name__, [search(child) for child in module.children()]
        attends, has_layer = any(found[1] for found in inside), any(found[2] for found in inside)
        if attends and not has_layer and re.search("Layer|Block", name) and not _ATTENTION.search(name):
            return [module], True, True
        return (
            [layer for found in inside for layer in found[0]],
            attends or bool(_ATTENTION.search(name)),
            has_layer,
        )

    return search(model)[0]


def warn_if_partly_fused(model: Any, is_fused: Callable[[Any], bool], stacklevel: int) -> None:
    counts = collections.Counter(type(layer).__name__ for layer in unfused_layers(model, is_fused))
    if counts:
        left = ", ".join(f"{count} of class {name}" for name, count in counts.items())
        warnings.warn(
            f"patch_model fused only part of {type(model).__name__}. These layers stay as they are: {left}. "
            "Decoders are not fused; register_family adds an encoder layer of your own.",
            stacklevel=stacklevel + 1,
        )
