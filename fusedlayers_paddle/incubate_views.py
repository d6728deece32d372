"""Shows a stock layer's parameters and settings under the incubate layer's names."""

from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.incubate import nn as incubate

from fusedlayers.checkpoints import INCUBATE, Entry, layer_entries, pack, unpack
from fusedlayers_paddle import compat


class PackedView:
    """The query, key and value parameters seen as one. Reading copies them; `set_value` writes through."""

    __slots__ = ("_entry", "_heads", "_name", "_parts")

    def __init__(self, name: str, entry: Entry, parts: list[Tensor], heads: int) -> None:
        self._name, self._entry, self._parts, self._heads = name, entry, parts, heads

    @property
    def shape(self) -> list[int]:
        *inputs, outputs = self._parts[0].shape
        return [3, self._heads, outputs // self._heads, *inputs]

    @property
    def dtype(self) -> paddle.dtype:
        return self._parts[0].dtype

    @property
    def stop_gradient(self) -> bool:
        return all(part.stop_gradient for part in self._parts)

    @stop_gradient.setter
    def stop_gradient(self, frozen: bool) -> None:
        for part in self._parts:
            part.stop_gradient = frozen

    @property
    def grad(self) -> Tensor | None:
        grads: list[Any] = [part.grad for part in self._parts]
        if any(grad is None for grad in grads):
            return None
        return paddle.to_tensor(pack(self._entry, [grad.numpy() for grad in grads], self._heads))

    def numpy(self) -> np.ndarray:
        return pack(self._entry, [part.numpy() for part in self._parts], self._heads)

    def set_value(self, value: Tensor | np.ndarray) -> None:
        if not isinstance(value, Tensor | np.ndarray):
            raise TypeError(f"{self._name} takes a tensor or a NumPy array, not {type(value).__name__}")
        if list(value.shape) != self.shape:
            raise ValueError(f"{self._name} has shape {self.shape}, but the value has {list(value.shape)}")
        array = value if isinstance(value, np.ndarray) else value.numpy()
        if compat.dtype_of(array) != self.dtype:
            raise ValueError(f"{self._name} has dtype {self.dtype}, but the value has {value.dtype}")
        for part, values in zip(self._parts, unpack(self._entry, array), strict=True):
            part.set_value(values)


class _View:
    """It has no `__dict__`, so assigning to a name raises instead of changing nothing."""

    __slots__ = ("_layer",)
    _PREFIX: ClassVar[str]
    name = None

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        layer, key = self._layer, f"{self._PREFIX}.{name}"
        entry = layer_entries(INCUBATE, layer.normalize_before).get(key)
        if entry is not None:
            parameters = dict(layer.named_parameters(remove_duplicate=False))
            parts: list[Any] = [parameters.get(part) for part in entry.parts]
            if len(parts) == 1 or parts[0] is None:
                return parts[0]
            return PackedView(key, entry, parts, layer.self_attn.num_heads)
        if key in layer_entries(INCUBATE, not layer.normalize_before):
            return None  # the norm on the other side, as in the incubate layer
        settings = self._settings() | {"_dtype": layer._dtype}
        if name not in settings:
            raise AttributeError(f"{self._PREFIX} is a view of the layer's parameters, and has no {name}")
        return settings[name]


class AttentionView(_View):
    __slots__ = ()
    _PREFIX = "fused_attn"
    extra_repr = incubate.FusedMultiHeadAttention.extra_repr

    def _settings(self) -> dict[str, Any]:
        layer, attention = self._layer, self._layer.self_attn
        return {
            "embed_dim": attention.embed_dim,
            "num_heads": attention.num_heads,
            "head_dim": attention.head_dim,
            "dropout_rate": layer.dropout1.p,
            "attn_dropout_rate": attention.dropout,
            "_epsilon": layer.norm1._epsilon,
            "normalize_before": layer.normalize_before,
            "kdim": None,
            "vdim": None,
            "need_weights": False,
        }


class FeedForwardView(_View):
    __slots__ = ()
    _PREFIX = "ffn"
    extra_repr = incubate.FusedFeedForward.extra_repr

    def _settings(self) -> dict[str, Any]:
        layer = self._layer
        return {
            "_d_model": layer._config["d_model"],
            "_dim_feedforward": layer._config["dim_feedforward"],
            "_act_method": layer._config["activation"],
            "_dropout_rate": layer.dropout2.p,
            "_act_dropout_rate": layer.dropout.p,
            "_epsilon": layer.norm2._epsilon,
            "_normalize_before": layer.normalize_before,
        }
