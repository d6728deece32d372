"""Which calls this back end covers. Compilers trace this file, so it must not import TileLang."""

from typing import Any

OPS = ("ada_layer_norm_zero", "mhc_pre", "mhc_post", "residual_norm")


def obstacle(op: str, options: Any, inputs: Any) -> str | None:
    return None if op in OPS else f"it has no kernel for {op}"
