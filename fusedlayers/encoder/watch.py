"""Notices when a module is no longer as it was read.

Reading a stack takes milliseconds. Looking again at just the values that the reader looked at takes
microseconds, and cannot miss a setting that mattered.
"""

import itertools
import numbers
import operator
import weakref
from typing import Any

import numpy as np

_NONES = itertools.repeat(None)
_watches: weakref.WeakSet["Watch"] = weakref.WeakSet()


class Look:
    """Reads modules, and notes nothing. For a compiler, which guards what it traces."""

    def entry(self, table: Any, key: Any) -> Any:
        return table.get(key)

    def own(self, module: Any, name: str) -> Any:
        return module.__dict__.get(name)

    def has_own_method(self, module: Any, name: str) -> bool:
        method = getattr(module, name, None)  # torch.compile guards this, but not a key that `__dict__` lacks
        return method is not None and self.own(module, name) is not None

    def keys(self, table: Any) -> list[Any]:
        return list(table)

    def type_of(self, module: Any) -> type:
        return type(module)

    def member(self, owner: Any, name: str) -> Any:
        """Of a class, or of a Python module."""
        return getattr(owner, name, None)

    def parameter(self, table: Any, key: str) -> Any:
        return table[key]

    def setting(self, value: Any) -> Any:
        return value


class Watch(Look):
    """Notes all that it reads. It holds no parameter, and not `root`, so that `root` can hold it."""

    def __init__(self, root: Any) -> None:
        self.is_reliable = True
        self._root, self._root_type = root, type(root)
        self._own: dict[str, Any] = {}
        self._entries: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._sizes: dict[int, tuple[Any, int]] = {}
        self._types: dict[int, tuple[Any, type]] = {}
        self._members: dict[tuple[Any, str], tuple[Any, str, Any]] = {}
        self._parameters: list[tuple[Any, str]] = []
        _watches.add(self)

    @staticmethod
    def expire_all() -> None:
        """For a change to a value that is read without a note, so that calls need not look at it."""
        for watch in list(_watches):
            watch._root_type = type(None)

    def entry(self, table: Any, key: Any) -> Any:
        self._entries[id(table), key] = table, key, table.get(key)
        return table.get(key)

    def own(self, module: Any, name: str) -> Any:
        if module is not self._root:
            return self.entry(vars(module), name)
        self._own[name] = vars(module).get(name)
        return self._own[name]

    def has_own_method(self, module: Any, name: str) -> bool:
        return self.own(module, name) is not None

    def keys(self, table: Any) -> list[Any]:
        self._sizes[id(table)] = table, len(table)
        return list(table)

    def type_of(self, module: Any) -> type:
        if module is not self._root:
            self._types[id(module)] = module, type(module)
        return type(module)

    def member(self, owner: Any, name: str) -> Any:
        self._members[owner, name] = owner, name, getattr(owner, name, None)
        return getattr(owner, name, None)

    def parameter(self, table: Any, key: str) -> Any:
        self._parameters.append((table, key))
        return table[key]

    def setting(self, value: Any) -> Any:
        """An array can change and remain the same object."""
        self.is_reliable &= value is None or isinstance(value, numbers.Number | str | np.generic)
        return value

    def finish(self) -> None:
        def columns(rows: Any, count: int) -> list[list[Any]]:
            return [[row[index] for row in rows] for index in range(count)]

        self._root = None
        self._columns = (
            columns(self._own.items(), 2),
            columns(self._entries.values(), 3),
            columns(self._sizes.values(), 2),
            columns(self._types.values(), 2),
            columns(self._members.values(), 3),
            columns(self._parameters, 2),
        )
        del self._own, self._entries, self._sizes, self._types, self._members, self._parameters

    def parameters(self, root: Any) -> list[Any] | None:
        """What now stands where parameters were read, or None if anything else has changed."""
        own, entries, sizes, types, members, parameters = self._columns
        unchanged = (
            type(root) is self._root_type
            and all(map(operator.is_, map(vars(root).get, own[0]), own[1]))
            and all(map(operator.is_, map(dict.get, entries[0], entries[1]), entries[2]))
            and list(map(len, sizes[0])) == sizes[1]
            and list(map(type, types[0])) == types[1]
            and all(map(operator.is_, map(getattr, members[0], members[1], _NONES), members[2]))
        )
        return list(map(dict.get, *parameters)) if unchanged else None
