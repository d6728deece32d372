"""Which calls this back end covers."""

from typing import Any


def obstacle(op: str, options: Any, inputs: Any) -> str | None:
    return f"it has no kernel for {op}"
