"""Puts back the buffers that a module's `forward` assigns, for both adapters' `warm_up`."""

from collections.abc import Callable
from typing import Any


def keep_bindings(module: Any) -> Callable[[], None]:
    """Returns a function that gives `module` its present buffers again. Their values are not kept."""
    table, attributes = module._buffers, dict(vars(module))
    buffers = dict(table.items())
    # One of these says which buffers a checkpoint leaves out.
    attributes |= {name: set(value) for name, value in attributes.items() if type(value) is set}

    def restore() -> None:
        found = dict(table.items())
        if found.keys() == buffers.keys() and all(found[name] is buffers[name] for name in found):
            return
        for name in found.keys() - buffers.keys():
            del table[name]
        for name, buffer in buffers.items():
            table[name] = buffer
        # A plain attribute may describe a buffer, as the length of a cached table does.
        vars(module).clear()
        vars(module).update(attributes)

    return restore
