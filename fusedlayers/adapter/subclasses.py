"""Fused classes that are made on demand, one for each stock class."""

import inspect
from collections.abc import Callable
from typing import Any


class Subclasses:
    """Each has its stock class's name, which `save_pretrained`, output capture and sharding policies read.

    `members_of` gives a stock class's new members, among them `forward`. `rebuild` is a function that
    pickle can find, and that returns `new(stock)`.
    """

    def __init__(self, members_of: Callable[[Any], dict[str, Any]], rebuild: Callable[[type], Any]) -> None:
        self._members_of, self._rebuild = members_of, rebuild
        self._fused: dict[type, type] = {}
        self.stock: dict[type, type] = {}  # by fused class

    def of(self, stock: Any) -> type:
        if stock not in self._fused:
            members = self._members_of(stock) | {
                "__module__": stock.__module__,
                "__qualname__": stock.__qualname__,
            }
            forward = members["forward"]
            forward.__signature__ = inspect.signature(
                stock.forward
            )  # Trainer picks a data set's columns by it
            forward.__doc__ = stock.forward.__doc__

            def __reduce_ex__(module: Any, protocol: int) -> Any:
                if type(module) is not fused:
                    return stock.__reduce_ex__(module, protocol)
                return self._rebuild, (stock,), module.__getstate__()  # by name, pickle would find `stock`

            fused = type(stock)(stock.__name__, (stock,), members | {"__reduce_ex__": __reduce_ex__})
            self._fused[stock], self.stock[fused] = fused, stock
        return self._fused[stock]

    def new(self, stock: type) -> Any:
        return object.__new__(self.of(stock))

    def holds(self, module: Any) -> bool:
        return not self.stock.keys().isdisjoint(type(module).__mro__)  # FSDP derives a class from ours

    def forget(self) -> None:
        """After a family has changed. Modules that are fused keep their classes."""
        self._fused.clear()
