"""Maps checkpoints among the layouts of PyTorch's, Paddle's and Paddle-incubate's encoder layers."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]

TORCH, PADDLE, INCUBATE = LAYOUTS = ("torch", "paddle", "paddle_incubate")


class Entry(NamedTuple):
    """One key of a layout: the stock Paddle layer's keys that it holds, joined along their output axis."""

    parts: tuple[str, ...]
    out_in: bool = False  # stored with the output axis first
    by_head: bool = False  # that axis is split into [3, heads, head size]


_QKV_WEIGHTS = tuple(f"self_attn.{name}_proj.weight" for name in "qkv")
_QKV_BIASES = tuple(f"self_attn.{name}_proj.bias" for name in "qkv")
_LINEARS = ("self_attn.out_proj", "linear1", "linear2")
_OTHERS = tuple(f"{name}.{kind}" for name in (*_LINEARS, "norm1", "norm2") for kind in ("weight", "bias"))
# A block has all of its projections' biases or none. The key is the bias of the block's norm.
_BLOCK_BIASES = {
    "norm1.bias": (*_QKV_BIASES, "self_attn.out_proj.bias"),
    "norm2.bias": ("linear1.bias", "linear2.bias"),
}
# The norms' biases that each layout has even in a layer built without biases.
_PERMANENT_BIASES = {TORCH: (), PADDLE: ("norm1.bias", "norm2.bias"), INCUBATE: ("norm2.bias",)}


def layer_entries(layout: str, norm_first: bool = False) -> dict[str, Entry]:
    """Every key that one encoder layer can have in `layout`."""
    if layout == PADDLE:
        return {key: Entry((key,)) for key in (*_QKV_WEIGHTS, *_QKV_BIASES, *_OTHERS)}
    if layout == TORCH:
        return {
            "self_attn.in_proj_weight": Entry(_QKV_WEIGHTS, out_in=True),
            "self_attn.in_proj_bias": Entry(_QKV_BIASES),
            **{key: Entry((key,), out_in=True) for key in _OTHERS},
        }
    first, second = ("fused_attn.pre_ln", "ffn._ln1") if norm_first else ("fused_attn.ln", "ffn._ln2")
    entries = {
        "fused_attn.qkv_weight": Entry(_QKV_WEIGHTS, out_in=True, by_head=True),
        "fused_attn.qkv_bias": Entry(_QKV_BIASES, by_head=True),
    }
    for name, stock in zip(("fused_attn.linear", "ffn._linear1", "ffn._linear2"), _LINEARS, strict=True):
        entries |= {f"{name}_weight": Entry((f"{stock}.weight",)), f"{name}_bias": Entry((f"{stock}.bias",))}
    for name, stock in ((first, "norm1"), (second, "norm2")):
        entries |= {f"{name}_scale": Entry((f"{stock}.weight",)), f"{name}_bias": Entry((f"{stock}.bias",))}
    return entries


def pack(entry: Entry, parts: list[np.ndarray], heads: int) -> np.ndarray:
    array = np.concatenate(parts, -1)
    array = np.ascontiguousarray(array.T) if entry.out_in else array
    return array.reshape(3, heads, -1, *array.shape[1:]) if entry.by_head else array


def unpack(entry: Entry, array: np.ndarray) -> list[np.ndarray]:
    array = array.reshape(-1, *array.shape[3:]) if entry.by_head else array
    return [part.copy() for part in np.split(array.T if entry.out_in else array, len(entry.parts), -1)]


def convert_checkpoint(
    state: Mapping[str, np.ndarray],
    source: str,
    target: str,
    *,
    heads: int | None = None,
    norm_first: bool | None = None,
    transpose: Collection[str] = (),
    keep: Collection[str] = (),
) -> Arrays:
    """A new dict with the encoder layers of `state`, one layer or a whole model, in the `target` layout.

    Layouts are "torch", "paddle" and "paddle_incubate". Writing the last needs `heads` and `norm_first`;
    when it is read, they are checked if given. Keys outside the layers are copied. Between PyTorch and
    Paddle, list each such matrix in `transpose` (a linear layer's) or in `keep` (an embedding's).
    """
    for argument, layout in (("source", source), ("target", target)):
        if layout not in LAYOUTS:
            raise ValueError(f"{argument} must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    if target == INCUBATE and (heads is None or norm_first is None):
        raise ValueError(f"the {INCUBATE} layout depends on heads and norm_first, so both must be given")
    for key, value in state.items():
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{key} must be a NumPy array, not {type(value).__name__}")
    prefixes = _layer_prefixes(state, source)
    if not prefixes:
        raise ValueError(f"state holds no encoder layer in the {source} layout")

    converted: Arrays = {}
    outside = dict(state)
    for prefix in prefixes:
        layer = {
            key.removeprefix(prefix): outside.pop(key) for key in list(outside) if key.startswith(prefix)
        }
        stock = _read_layer(layer, prefix, source, heads, norm_first)
        written = _write_layer(stock, prefix, target, heads or 1, bool(norm_first))
        converted |= {prefix + key: value for key, value in written.items()}

    matrices = [key for key, value in outside.items() if value.ndim == 2]
    refuse_keys(
        "in transpose or keep, but not a matrix outside the layers", {*transpose, *keep} - {*matrices}
    )
    changes_framework = (source == TORCH) != (target == TORCH)
    if changes_framework:
        undecided = [key for key in matrices if (key in transpose) == (key in keep)]
        refuse_keys("outside the encoder layers, so list each in either transpose or keep", undecided)
    for key, value in outside.items():
        converted[key] = (value.T if changes_framework and key in transpose else value).copy()
    return converted


def refuse_keys(problem: str, keys: Collection[str], prefix: str = "") -> None:
    if keys:
        raise ValueError(f"{problem}: {', '.join(prefix + key for key in sorted(keys))}")


def _layer_prefixes(state: Mapping[str, np.ndarray], layout: str) -> list[str]:
    """A layer has an attention key, or more of a layer's keys than two linear layers would."""
    names = layer_entries(layout, False).keys() | layer_entries(layout, True).keys()
    found: dict[str, list[str]] = {}
    for key in state:
        for name in names:
            if key == name or key.endswith(f".{name}"):
                found.setdefault(key.removesuffix(name), []).append(name)
    return [prefix for prefix, keys in found.items() if len(keys) > 4 or any("attn." in key for key in keys)]


def _read_layer(
    layer: Arrays, prefix: str, layout: str, heads: int | None, norm_first: bool | None
) -> Arrays:
    if norm_first is None:
        norm_first = any(key.startswith(("fused_attn.pre_ln", "ffn._ln1")) for key in layer)
    entries = layer_entries(layout, norm_first)
    present = {part for key, entry in entries.items() if key in layer for part in entry.parts}
    optional: set[str] = set()
    for norm_bias, biases in _BLOCK_BIASES.items():
        if present.isdisjoint(biases):
            optional |= {*biases, norm_bias} - {*_PERMANENT_BIASES[layout]}
    missing = [key for key, entry in entries.items() if key not in layer and entry.parts[0] not in optional]
    refuse_keys("missing keys", missing, prefix)
    refuse_keys("unexpected keys", layer.keys() - entries.keys(), prefix)

    expected = _expected_shapes(layer, entries, heads)
    for key, array in layer.items():
        if array.shape != expected[key]:
            raise ValueError(f"{prefix}{key} has shape {list(array.shape)}, expected {list(expected[key])}")
    return {
        part: values
        for key, array in layer.items()
        for part, values in zip(entries[key].parts, unpack(entries[key], array), strict=True)
    }


def _expected_shapes(
    layer: Arrays, entries: dict[str, Entry], heads: int | None
) -> dict[str, tuple[int, ...]]:
    """Each size is the one that most of the layer's arrays agree on, so that the odd one out is blamed."""
    axes: dict[str, tuple[str, ...]] = {}
    for key in layer:
        name, _, kind = entries[key].parts[0].rpartition(".")
        weight = {"linear1": ("width", "ffn"), "linear2": ("ffn", "width")}.get(name, ("width", "width"))
        sizes = weight if kind == "weight" and "norm" not in name else weight[1:]
        axes[key] = sizes[::-1] if entries[key].out_in else sizes
    votes: dict[str, list[int]] = {"width": [], "ffn": []}
    for key, array in layer.items():
        if len(entries[key].parts) == 1:
            for axis, size in zip(axes[key], array.shape, strict=False):
                votes[axis].append(size)
    agreed = {axis: max(sizes, key=sizes.count, default=0) for axis, sizes in votes.items()}

    shapes = {}
    for key, array in layer.items():
        entry, shape = entries[key], tuple(agreed[axis] for axis in axes[key])
        if entry.by_head:
            heads = heads or (array.shape[1] if array.ndim > 2 else 1) or 1
            shape = (3, heads, shape[0] // heads, *shape[1:])
        elif len(entry.parts) > 1:
            shape = (3 * shape[0], *shape[1:])
        shapes[key] = shape
    return shapes


def _write_layer(stock: Arrays, prefix: str, layout: str, heads: int, norm_first: bool) -> Arrays:
    scale = stock["norm1.weight"]
    if layout == INCUBATE and (heads < 1 or len(scale) % heads):
        raise ValueError(f"heads={heads} does not divide the width of {prefix}norm1.weight, {len(scale)}")
    for norm_bias, biases in _BLOCK_BIASES.items():
        if biases[0] in stock:
            continue
        if norm_bias in _PERMANENT_BIASES[layout]:
            stock.setdefault(norm_bias, np.zeros_like(scale))
        elif norm_bias in stock and stock.pop(norm_bias).any():
            raise ValueError(f"{prefix}{norm_bias} is not zero, but a {layout} layer without biases has none")
    return {
        key: pack(entry, [stock[part] for part in entry.parts], heads)
        for key, entry in layer_entries(layout, norm_first).items()
        if entry.parts[0] in stock
    }
