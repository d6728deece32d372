"""Refuses `torch.jit.script` where it would compile something other than the module that it was given."""

import inspect
import types
from typing import Any, NoReturn

from torch import nn

_WAY_OUT = "use torch.export or torch.jit.trace"


class Unscriptable(nn.Module):
    """For modules that have no stock twin."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(f"torch.jit.script cannot compile {type(self).__name__}: {_WAY_OUT}")


def renamed(method: Any, name: str) -> Any:
    """A copy of a stock method for a fused class. TorchScript knows a method by its function's name."""
    copy = types.FunctionType(method.__code__, method.__globals__, name, method.__defaults__)
    copy.__annotations__ = method.__annotations__
    return copy


def refuse_overrides(module: nn.Module, ours: type) -> None:
    """Raise if the instance has a method that `ours` lacks: torch reuses what it compiled for a class."""

    def overrides(name: str) -> bool:
        return inspect.isroutine(getattr(ours, name, None))

    lost = {
        name
        for kind in type(module).__mro__
        if kind not in ours.__mro__
        for name, value in vars(kind).items()
        if overrides(name) or inspect.isroutine(value) or isinstance(value, property)
    }
    lost |= {
        name
        for name, value in vars(module).items()
        if overrides(name) or (inspect.ismethod(value) and value.__self__ is module)
    }
    lost -= {"__init__", "__annotate_func__"}  # Python 3.14 makes the second of a class's annotations
    if lost:
        raise RuntimeError(
            f"torch.jit.script would drop {', '.join(sorted(lost))} of this {type(module).__name__}: "
            f"{_WAY_OUT}"
        )
