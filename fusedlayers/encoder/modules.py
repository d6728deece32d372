"""Recognises single modules of either framework. Whatever it does not recognise gets a reason instead."""

import functools
import types
from typing import Any

from fusedlayers.encoder.families import ModuleKinds, NormKind
from fusedlayers.encoder.watch import Look

_LIBRARIES = ("torch", "paddle", "transformers", "kernels")


def is_library_code(function: Any, home: str, owners: tuple[str, ...], name: str) -> bool:
    """Whether `function` is still the `name` that its library defined, in one of the classes `owners`.

    Each decorator counts, since `functools.wraps` would make a replacement look like the original.
    """
    while True:
        scope = getattr(function, "__globals__", {"__name__": type(function).__module__})
        if scope.get("__name__", "").partition(".")[0] not in (home.partition(".")[0], *_LIBRARIES):
            return False
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    if not owners:
        return True
    defined_as = function.__code__.co_qualname if hasattr(function, "__code__") else ""
    return defined_as in [f"{owner}.{name}" for owner in owners]


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _defined_as(function: Any) -> str:
    """Its full name, read where `functools.wraps` cannot change it."""
    if not isinstance(function, types.FunctionType):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


class Modules:
    def __init__(self, kinds: ModuleKinds, look: Look) -> None:
        self.kinds, self.look = kinds, look

    def attribute(self, module: Any, name: str) -> Any:
        """As `getattr`. A parameter or a buffer is not noted, so that no `Watch` holds it."""
        look = self.look
        value = look.own(module, name)
        if value is None:
            value = look.entry(look.own(module, self.kinds.children), name)
        if value is not None:
            return value
        table = self.parameter_table(module, name)
        return look.member(look.type_of(module), name) if table is None else table[name]

    def setting(self, module: Any, name: str) -> Any:
        return self.look.setting(self.attribute(module, name))

    def parameter_table(self, module: Any, name: str) -> Any:
        """The dictionary that holds the parameter, or None if there is no such parameter."""
        look = self.look
        if module.__dict__.get(name) is not None:  # DataParallel and FSDP set plain attributes
            return module.__dict__
        look.own(module, name)
        for kind in ("_parameters", "_buffers"):
            table = look.own(module, kind)
            if table.get(name) is not None:
                return table
            look.entry(table, name)
        return None

    def is_set(self, module: Any, name: str) -> bool:
        """Whether a flag is on, or an optional parameter is there."""
        value = self.attribute(module, name)
        return isinstance(value, self.kinds.tensors) or bool(self.look.setting(value))

    def has_hook(self, module: Any) -> bool:
        for name in self.kinds.hooks:
            table = self.look.own(module, name)
            for key in self.look.keys(table):
                if getattr(self.look.entry(table, key), "__name__", "") not in self.kinds.idle_hooks:
                    return True
        return False

    def keeps_method(self, kind: type, name: str, stock: type) -> bool:
        function = self.look.member(kind, name)
        owners = tuple([owner.__qualname__ for owner in stock.__mro__])
        if function is None or is_library_code(function, stock.__module__, owners, name):
            return True
        return bool(self.kinds.adopted_methods) and _defined_as(function) in self.kinds.adopted_methods

    def overrides(self, module: Any, name: str, stock: type | None = None) -> bool:
        kind = self.look.type_of(module)
        return self.look.has_own_method(module, name) or not self.keeps_method(kind, name, stock or kind)

    def change(self, module: Any, path: str, is_stock_type: bool) -> str | None:
        """Why `module` has to be called rather than fused, if it has to."""
        if not is_stock_type:
            return f"{path} is a {full_name(type(module))}"  # PEFT's wrapper is a "Linear" too
        if self.has_hook(module):
            return f"{path} has a hook"
        return f"{path}.forward is replaced" if self.overrides(module, "forward") else None

    def linear_change(self, module: Any, path: str) -> str | None:
        change = self.change(module, path, type(module) in self.kinds.linears)
        for name in () if change else ("weight", "bias"):
            table = self.parameter_table(module, name)
            if table is not None and type(table[name]) not in self.kinds.tensors:
                return f"{path} holds a {type(table[name]).__name__}"
        return change

    def norm_kind(self, kind: type, home: str) -> NormKind | None:
        norms = self.kinds.norms
        found = norms.get(kind) or norms.get(full_name(kind))
        return found or (norms.get(kind.__name__) if kind.__module__ == home else None)

    def dropout_change(self, module: Any, path: str) -> str | None:
        change = self.change(module, path, self.look.type_of(module) in self.kinds.dropouts)
        for name, assumed in () if change else self.kinds.dropout_settings:
            if self.attribute(module, name) != assumed:
                return f"{path} has its own {name}"
        return change

    def activation_name(self, activation: Any) -> str:
        """The kernels' name for it, or "" if they have none."""
        approximate = None
        if type(activation) is functools.partial and not activation.args:
            approximate, activation = self.look.entry(activation.keywords, "approximate"), activation.func
        kind, name = type(activation), ""
        class_name = full_name(kind) if hasattr(kind, "forward") else ""
        for known, known_name in self.kinds.activations:
            if known is activation or known is kind or (isinstance(known, str) and known == class_name):
                name = known_name
        if name and class_name:
            inner = self.attribute(activation, "act")  # transformers' classes call this
            if inner is not None and not self._is_own_method(activation, inner):
                return self.activation_name(inner)
            approximate = self.attribute(activation, "approximate") or self.attribute(
                activation, "_approximate"
            )
        if name != "gelu" or approximate in (None, False, "none"):
            return name
        return "gelu_tanh" if approximate in (True, "tanh") else ""

    def _is_own_method(self, module: Any, method: Any) -> bool:
        return (
            isinstance(method, types.MethodType)
            and method.__self__ is module
            and is_library_code(method.__func__, type(module).__module__, (), "")
        )
