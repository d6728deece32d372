"""Writes nested records as text, and reads them back. A compiler's graph can hold text but not records."""

import json
import sys
from typing import Any


def encode(record: Any) -> str:
    return json.dumps(as_lists(record), separators=(",", ":"))


def decode(text: str) -> Any:
    return _record(json.loads(text))


def as_lists(value: Any) -> Any:
    """A form that `encode` also takes."""
    if not isinstance(value, tuple):
        return value
    kind = type(value)
    return [kind.__module__, kind.__name__, *[as_lists(field) for field in value]]


def _record(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    module, name, *fields = value
    kind = getattr(sys.modules[module], name)
    return tuple.__new__(kind, map(_record, fields))
