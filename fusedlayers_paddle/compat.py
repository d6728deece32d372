"""Every private function of Paddle that this package uses, each with a fallback on public ones."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn


def _private(path: str, fallback: Any) -> Any:
    try:
        return operator.attrgetter(path)(paddle)
    except AttributeError:
        return fallback


def _has_address(x: Tensor) -> bool:
    try:
        return bool(x.data_ptr())
    except RuntimeError:  # a parameter that was made under `LazyGuard`
        return False


empty = _private("_C_ops.empty", lambda shape, dtype, place: paddle.empty(shape, dtype, device=place))
same_place = _private("base.core.Place._equals", operator.eq)
Parameter = _private("base.framework.EagerParamBase", None) or nn.Parameter
holds_data = _private("Tensor._is_initialized", _has_address)
_set_translator = _private("base.core.set_eval_frame", None)
_force_dynamic = _private("jit.marker.force_dynamic", None)
_tracer = _private("base.framework._dygraph_tracer", lambda: None)
_AMP_OFF = _private("base.core.AmpLevel.O0", None)
_transformer = _private("nn.layer.transformer", None)


def dtype_of(array: np.ndarray) -> paddle.dtype:
    return paddle.to_tensor(np.zeros(1, array.dtype), place="cpu").dtype


def additive(mask: Tensor | None, dtype: paddle.dtype) -> Any:
    """A mask as the stock layers pass it on. In a boolean or integer one, 1 means keep."""
    convert = getattr(_transformer, "_convert_attention_mask", None)
    if convert is not None:
        return convert(mask, dtype)
    if mask is None or mask.dtype == dtype:
        return mask
    return mask.astype(dtype) if mask.is_floating_point() else (mask.astype(dtype) - 1.0) * 1e9


def untranslated(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `to_static` run `method` as it is written, so it has to test `paddle.in_dynamic_mode()`.

    A full graph calls it on symbolic tensors. The bytecode translator ends its graph and calls it on real
    ones, and is switched off meanwhile: it would otherwise go on to translate the core.
    """
    if _set_translator is None or _force_dynamic is None:
        from paddle.jit.sot import psdb

        @functools.wraps(method)
        def call_without_translator(*arguments: Any) -> Any:
            psdb.fallback(recursive=True)  # the calling function is then not translated either
            return method(*arguments)

        return paddle.jit.not_to_static(call_without_translator)

    @functools.wraps(method)
    def call(*arguments: Any) -> Any:
        translator = _set_translator(None)
        try:
            return method(*arguments)
        finally:
            _set_translator(translator)

    return _force_dynamic(paddle.jit.not_to_static(call))


def kept_in_float32(op: str) -> bool:
    """Whether AMP's black list, with the user's changes, holds `op`."""
    lists = getattr(_tracer(), "_get_amp_op_list", None)
    return op in (lists()[1] if lists else paddle.amp.black_list()[paddle.get_autocast_dtype()]["O1"])


class _AutocastOff(AbstractContextManager[None]):
    """`auto_cast(False)` without its rebuilding of the op lists."""

    def __enter__(self) -> None:
        self._level, _tracer()._amp_level = _tracer()._amp_level, _AMP_OFF

    def __exit__(self, *error: object) -> None:
        _tracer()._amp_level = self._level


def autocast_off() -> AbstractContextManager[None]:
    if not (paddle.in_dynamic_mode() and paddle.is_autocast_enabled()):
        return nullcontext()
    is_known = _AMP_OFF is not None and hasattr(_tracer(), "_amp_level")
    return _AutocastOff() if is_known else paddle.amp.auto_cast(False)
