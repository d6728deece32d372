"""The model's `nki.language`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.neuron.model.machine import core, require
from tests.neuron.model.tensor import Buffer, DType, Tensor

float32, float16, bfloat16 = DType.float32, DType.float16, DType.bfloat16
sbuf, psum, hbm, shared_hbm = Buffer.sbuf, Buffer.psum, Buffer.private_hbm, Buffer.shared_hbm


class Operator(NamedTuple):
    """For the tensor_* instructions."""

    function: Callable
    reduces: bool = False


class Activation(NamedTuple):
    function: Callable  # evaluated in float64


def _erf(values):
    return np.fromiter(map(math.erf, values.ravel().tolist()), np.float64, values.size).reshape(values.shape)


add = Operator(np.add, reduces=True)
subtract = Operator(np.subtract)
multiply = Operator(np.multiply, reduces=True)
maximum = Operator(np.maximum, reduces=True)
minimum = Operator(np.minimum, reduces=True)
rsqrt = Operator(lambda x, _: 1 / np.sqrt(x.astype(np.float64)))

copy = Activation(lambda x: x)
square = Activation(np.square)
exp = Activation(np.exp)
relu = Activation(lambda x: np.maximum(x, 0))
silu = Activation(lambda x: x / (1 + np.exp(-x)))
gelu = Activation(lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))))
gelu_apprx_tanh = Activation(
    lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
)


def ndarray(shape, dtype, buffer=sbuf, name="", address=None):
    require(address is None, "the model places tiles itself")
    tensor = Tensor.allocate(shape, dtype, buffer)
    return core().share(tensor) if buffer is shared_hbm else tensor


def program_id(axis=0):
    require(axis == 0, "the launch grid has one axis")
    return core().index


def num_programs(axes=0):
    require(axes == 0, "the launch grid has one axis")
    return core().count
