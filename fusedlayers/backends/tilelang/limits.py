"""Which calls this back end covers. Compilers trace this file, so it must not import TileLang."""

from typing import Any

# For each op, the fields of its options that the kernels implement. Any other must have its default.
OPTIONS = {
    "ada_layer_norm_zero": ("compute_dtype", "eps", "unit_offset"),
    "mhc_pre": (
        "compute_dtype",
        "n",
        "repeat",
        "eps",
        "convention",
        "alpha_pre",
        "alpha_post",
        "alpha_res",
        "mixes",
    ),
    "mhc_post": ("compute_dtype",),
    "residual_norm": ("compute_dtype", "eps", "dropout"),
}
_REQUIRED = object()


def obstacle(op: str, options: Any, inputs: Any) -> str | None:
    if op not in OPTIONS:
        return f"it has no kernel for {op}"
    for field, value in zip(options._fields, options, strict=True):
        if field not in OPTIONS[op] and value != options._field_defaults.get(field, _REQUIRED):
            return f"it does not implement the option {field}"
    return None
