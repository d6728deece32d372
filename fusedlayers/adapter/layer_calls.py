"""Reads the arguments of a layer's own `forward`."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any


def argument_defaults(forward: Callable[..., Any]) -> dict[str, Any]:
    """Without `self`, `*args` and `**kwargs`. None stands for no default too."""
    return {
        one.name: None if one.default is one.empty else one.default
        for one in list(inspect.signature(forward).parameters.values())[1:]
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }


def argument_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(argument_defaults(forward))


def _is_off(value: Any) -> bool:
    return value is None or value is False


def unknown_argument(
    arguments: Mapping[str, Any], names: Iterable[str], defaults: Mapping[str, Any], known: Sequence[str]
) -> str | None:
    """One of `names` that does not have its default, and that the family's table does not account for."""
    for name in names:
        if name in arguments and name not in known:
            value, default = arguments[name], defaults.get(name)
            if value is not default and not (_is_off(value) and _is_off(default)):
                return f"{name} is given"
    return None
