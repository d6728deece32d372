"""Lets an adapter's package import without its framework, since one distribution holds both adapters."""

import importlib.util
from collections.abc import Callable, Collection
from typing import NoReturn


def framework_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def missing_framework(public_names: Collection[str], message: str) -> Callable[[str], NoReturn]:
    """A module `__getattr__` that raises `message` when a public name is used."""

    def refuse(name: str) -> NoReturn:
        raise ImportError(message) if name in public_names else AttributeError(name)

    return refuse
