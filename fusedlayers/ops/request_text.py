"""Writes nested records as text, and reads them back. A compiler's graph can hold text but not records."""

import json
import sys
from collections.abc import Callable
from typing import Any


def encode(record: Any) -> str:
    return json.dumps(as_lists(record), separators=(",", ":"))


def decode(text: str) -> Any:
    return _record(json.loads(text))


def as_lists(value: Any, number: Callable[[Any], Any] = lambda value: value) -> Any:
    """A form that `encode` also takes. Each number passes through `number`."""
    if not isinstance(value, tuple):
        return number(value) if isinstance(value, (int, float)) else value
    kind = type(value)
    return [kind.__module__, kind.__name__, *[as_lists(field, number) for field in value]]


def _record(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    module, name, *fields = value
    kind = getattr(sys.modules[module], name)
    return tuple.__new__(kind, map(_record, fields))
