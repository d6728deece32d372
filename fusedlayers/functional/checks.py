"""Refuses bad arguments by name, before any kernel runs."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, cast

from fusedlayers.adapter.framework import Framework
from fusedlayers.runtime.host import FLOAT_DTYPES, Tensor


class ArgumentError(ValueError, RuntimeError):
    """Of both types, because the stock functions that ours replace raise either."""


class LabelError(ArgumentError, IndexError):
    """A label is neither a class nor ignored."""


def same_shape(actual: Sequence[int], expected: Sequence[int]) -> bool:
    """A static graph gives an unknown size as -1."""
    return len(actual) == len(expected) and all(
        [size == other or size < 0 or other < 0 for size, other in zip(actual, expected, strict=True)]
    )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def _plain(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in an array or tensor of one element. Anything else as it is.

    As in the stock functions, a tensor is read from its device, and one that wants a gradient is no number.
    """
    if isinstance(value, int | float) or not hasattr(value, "item"):
        return value
    trainable = getattr(value, "requires_grad", False) or not getattr(value, "stop_gradient", True)
    return value if trainable or math.prod(value.shape) != 1 else value.item()


def as_number(name: str, value: Any) -> float:
    number: Any = _plain(value)
    if not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return cast(float, number)


def as_integer(name: str, value: Any) -> int:
    number = _plain(value)
    if not isinstance(number, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(number)


def check_flag(name: str, value: Any) -> bool:
    """Returns it as a Python bool."""
    flag = _plain(value)
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return flag


def check_number(name: str, value: Any, lowest: float, highest: float = math.inf) -> float:
    """Returns it as a Python number."""
    number = as_number(name, value)
    if not lowest <= number <= highest:
        allowed = f"at least {lowest}" if highest == math.inf else f"between {lowest} and {highest}"
        raise ArgumentError(f"{name} must be {allowed}, but is {number}")
    return number


def check_count(name: str, value: Any) -> int:
    """Returns it as a Python integer."""
    count = as_integer(name, value)
    check_number(name, count, 1)
    return count


class Checks(NamedTuple):
    """Checks a call's tensors against its main one, `x`, which is called `name`."""

    framework: Framework
    name: str
    x: Tensor

    def main(self, least_axes: int = 1) -> None:
        self.tensor(self.name, self.x)
        if not self.x.is_floating_point():
            raise ArgumentError(f"{self.name} must be floating point, but has dtype {self.x.dtype}")
        if self.x.ndim < least_axes:
            raise ArgumentError(
                f"{self.name} must have {least_axes} or more axes, but has shape {list(self.x.shape)}"
            )

    def tensor(self, name: str, tensor: Tensor) -> None:
        if not self.framework.is_tensor(tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        device, expected = self.framework.device(tensor), self.framework.device(self.x)
        if device != expected:
            raise ArgumentError(
                f"{name} must be on the device of {self.name}, {expected}, but is on {device}"
            )

    def floats(self, name: str, tensor: Tensor, allow_float32: bool = True) -> None:
        """`tensor` has the dtype of `x`, or float32 beside 16 bits, or any that autocast mixes."""
        self.tensor(name, tensor)
        if tensor.dtype == self.x.dtype:
            return
        kind, main = self.framework.dtype_name(tensor), self.framework.dtype_name(self.x)
        mixed = (allow_float32 and kind == "float32") or self.framework.autocast_dtype(self.x) is not None
        if not (mixed and kind in FLOAT_DTYPES and main in FLOAT_DTYPES):
            wider = " or float32," if allow_float32 and main in FLOAT_DTYPES[1:] else ""
            raise ArgumentError(
                f"{name} must have the dtype of {self.name}, {self.x.dtype},{wider} but has {tensor.dtype}"
            )

    def shape(self, name: str, tensor: Tensor, *allowed: Sequence[int]) -> None:
        for shape in allowed:
            if same_shape(tensor.shape, shape):
                return
        choices = " or ".join(dict.fromkeys([str(list(shape)) for shape in allowed]))
        raise ArgumentError(f"{name} must have shape {choices}, but has {list(tensor.shape)}")

    def one_value(self, name: str, tensor: Tensor) -> None:
        self.shape(name, tensor, (), (1,))
