"""Finds the modules and parameters of one block, by the paths in its family's table."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedlayers.encoder.description import NO_NORM, Norm, Projection, Tail
from fusedlayers.encoder.families import Branch, NormKind
from fusedlayers.encoder.modules import Modules, full_name, is_library_code


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_among(kind: type, classes: Sequence[Any]) -> bool:
    return any([own == full_name(kind) if isinstance(own, str) else own is kind for own in classes])


class Finder:
    """After the first `reason`, its results mean nothing.

    It trusts the classes that the Python module `home` defines, and those in `classes`.
    """

    def __init__(
        self,
        modules: Modules,
        root: Any,
        home: str,
        prefix: str = "",
        classes: Sequence[Any] = (),
        own_norm: NormKind | None = None,
    ) -> None:
        self.modules, self.kinds, self.look = modules, modules.kinds, modules.look
        self.home, self.prefix, self.classes, self.own_norm = home, prefix, classes, own_norm
        self.found: dict[str, Any] = {"": root}
        self.places: dict[str, tuple[Any, str]] = {}  # of each parameter
        self.reason: str | None = None

    def refuse(self, reason: str | None) -> None:
        self.reason = self.reason or reason

    def _trusts(self, kind: type) -> bool:
        return kind.__module__ == self.home or _is_among(kind, self.classes)

    def constant(self, value: Any, path: str) -> Any:
        """A setting that is to be fixed in a kernel's options, or None if there is none."""
        if isinstance(self.look.setting(value), (*self.kinds.tensors, np.ndarray)):
            if math.prod(value.shape) != 1:
                self.refuse(f"{path} has several elements")
                return 1
            if isinstance(value, self.kinds.tensors) and not self.kinds.is_constant(value):
                self.refuse(f"{path} is a tensor that needs a gradient, or whose value cannot be read now")
                return 1
        return value

    def setting(self, path: str, name: str) -> Any:
        """Of the module that was found at `path`."""
        if self.reason or not name:
            return 1 if name else None
        return self.constant(self.modules.attribute(self.found[path], name), joined(path, name))

    def rate(self, path: str, name: str) -> float:
        """Of a dropout that acts while the module at `path` trains. `name` holds it, or a module with it."""
        if self.reason or not self.modules.setting(self.found[path], "training"):
            return 0.0
        rate = self.modules.attribute(self.found[path], name)
        if isinstance(rate, self.kinds.dropouts):
            rate = self.modules.attribute(rate, "p")
        if _is_among(type(rate), self.kinds.identities):
            return 0.0
        if rate is None or hasattr(type(rate), "forward"):
            self.refuse(f"{joined(path, name)} is not a dropout rate")
            return 0.0
        return self.kinds.number(self.constant(rate, joined(path, name)))

    def child(self, path: str) -> Any:
        parent_path, _, name = path.rpartition(".")
        parent = self.container(parent_path)
        return None if self.reason else self.modules.attribute(parent, name)

    def exists(self, path: str) -> bool:
        """Whatever stands on the way."""
        found = self.found[""]
        for name in path.split("."):
            is_module = found is not None and hasattr(type(found), "forward")
            found = self.modules.attribute(found, name) if is_module else None
        return found is not None

    def module(self, path: str, types: Sequence[type], may_be_trusted: bool = False) -> Any:
        if path not in self.found:
            module = self.found[path] = self.child(path)
            if module is None:
                self.refuse(f"{path} is not a module")
            elif not (may_be_trusted and self.look.type_of(module) in self.kinds.lists):  # never called
                kind = self.look.type_of(module)
                is_known = kind in types or (may_be_trusted and self._trusts(kind))
                self.refuse(self.modules.change(module, path, is_known))
        return self.found[path]

    def container(self, path: str) -> Any:
        return self.module(path, self.kinds.attention, True)

    def is_identity(self, path: str) -> bool:
        module = self.child(path)
        if module is None or not _is_among(type(module), self.kinds.identities):
            return False
        self.module(path, (type(module),))
        return True

    def is_absent(self, path: str) -> bool:
        return not path or self.child(path) is None or self.is_identity(path)

    def parameter(self, module: Any, path: str, name: str) -> str | None:
        table = None if self.reason else self.modules.parameter_table(module, name)
        if table is None:
            return None
        if type(table[name]) not in self.kinds.tensors:
            self.refuse(f"{path or name} holds a {type(table[name]).__name__}")
            self.look.setting(table[name])  # FSDP swaps it for a plain one
        self.places[self.prefix + joined(path, name)] = table, name
        return self.prefix + joined(path, name)

    def shape(self, name: str) -> Sequence[int]:
        table, key = self.places[name]
        return table[key].shape

    def matrix(self, module: Any, path: str, name: str) -> str:
        found = self.parameter(module, path, name)
        if found is None or len(self.shape(found)) != 2:
            self.refuse(f"{path}.{name} is not a matrix")
        return found or ""

    def projection(self, path: str) -> Projection:
        start = ""
        if path.endswith("_"):
            path, _, start = path.rpartition(".")
        for name, read in () if start else self.kinds.wrapped_linears:
            if name == full_name(type(self.child(path))):
                return read(self, path)
        module = self.container(path) if start else self.module(path, self.kinds.linears)
        weight = self.matrix(module, path, f"{start}weight")
        return Projection(weight, self.parameter(module, path, f"{start}bias"), self.kinds.out_first)

    def norm(self, path: str) -> Norm:
        if not path or self.is_identity(path):
            return NO_NORM
        modules, found = self.modules, self.child(path)
        kind = modules.norm_kind(type(found), self.home)
        kind = kind or (self.own_norm if self._trusts(type(found)) else None)
        module = self.module(path, (type(found),) if kind else ())
        if self.reason or kind is None:
            return NO_NORM
        eps, shape = self.setting(path, kind.eps), kind.shape and modules.attribute(module, kind.shape)
        if eps is None and kind.default_eps and not self.reason:
            table, key = next(iter(self.places.values()))  # a weight, which is always found before a norm
            eps = kind.default_eps(table[key])
        if eps is None or (shape and len(shape) != 1):
            self.refuse(f"{path} has no {kind.eps}" if eps is None else f"{path} is over several axes")
        if self.reason:
            return NO_NORM
        eps = self.kinds.number(eps)
        if not 0 <= eps <= self.kinds.largest_eps:
            raise ValueError(f"{path}'s epsilon must be between 0 and {self.kinds.largest_eps}, but is {eps}")
        bias = None if kind.rms else self.parameter(module, path, "bias")
        return Norm(self.parameter(module, path, "weight"), bias, eps, kind.rms, kind.unit_offset)

    def dropout(self, path: str) -> float:
        if self.is_absent(path):
            return 0.0
        module, (owner, _, name) = self.child(path), path.rpartition(".")
        if isinstance(module, int | float):
            return self.rate(owner, name)
        self.refuse(self.modules.dropout_change(module, path))
        self.found[path] = module
        return self.rate(path, "p")

    def _layer_scale(self, path: str) -> str | None:
        owner_path, _, name = path.rpartition(".")
        if not path or (owner_path and self.is_identity(owner_path)):
            return None
        owner = self.container(owner_path)
        is_number = not self.reason and isinstance(owner.__dict__.get(name), int | float)
        found = None if is_number else self.parameter(owner, owner_path, name)
        if found is None and self.setting(owner_path, name) != 1:
            self.refuse(f"{path} is not a parameter")
        return found

    def _drop_path(self, path: str) -> float:
        if self.is_absent(path):
            return 0.0
        module, modules = self.module(path, (), True), self.modules
        if self.reason:
            return 0.0
        if modules.setting(module, "drop_prob") is None or modules.setting(module, "scale_by_keep") is False:
            self.refuse(f"{path} is not a drop-path that scales what it keeps")
        return self.rate(path, "drop_prob")

    def tail(self, entry: Branch) -> Tail:
        norm, scale = self.norm(entry.norm), self._layer_scale(entry.scale)
        return Tail(None if norm.skipped else norm, scale, self._drop_path(entry.drop_path), entry.clamps)

    def require_methods(self, paths: Sequence[str], stock: type | None) -> None:
        for path in paths:
            owner_path, _, name = path.rpartition(".")
            owner = self.container(owner_path)
            if not self.reason and self.modules.overrides(owner, name, None if owner_path else stock):
                self.refuse(f"{path} is overridden")

    def require_functions(self, names: Sequence[str]) -> None:
        for name in names:
            function = self.look.member(sys.modules.get(self.home), name)
            if function is not None and not is_library_code(function, self.home, (), name):
                self.refuse(f"{name} is replaced")

    def require_absent(self, paths: Sequence[str]) -> None:
        for path in paths:
            if not self.is_absent(path):
                self.refuse(f"{path} has no kernel")
