"""Operations on module trees that are the same in both frameworks."""

import copy
from typing import Any, TypeVar

_Module = TypeVar("_Module")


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
