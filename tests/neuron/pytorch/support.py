"""Runs torch modules through the NKI kernels on the simulator, and compares them under the accuracy rule."""

import contextlib
import copy
import unittest

import torch

from fusedlayers import trace, use_backend
from tests.neuron.pytorch.stand_in import simulated_device
from tests.pytorch.support import in_float64, layer_inputs, patched, stock_layer
from tests.support.accuracy import assert_accurate
from tests.support.cases import LayerCase

ONE_TILE = LayerCase(batch=2, length=128, heads=2, head_size=64, ffn=128)
FUSED, PORTABLE_ATTENTION = ["nki", "nki"], ["portable", "nki"]  # one layer's trace


def on_cpu(inputs):
    """The shared helpers put tensors on a GPU if there is one."""
    return {name: value.detach().cpu() if torch.is_tensor(value) else value for name, value in inputs.items()}


def layer_and_inputs(case=ONE_TILE, dtype="float32"):
    return stock_layer(case, dtype).cpu(), on_cpu(layer_inputs(case, dtype))


def call(module, inputs):
    return module(**inputs)


def output(module, inputs, read=call):
    with torch.no_grad():
        return {"output": read(module, inputs).double().numpy()}


class NeuronTest(unittest.TestCase):
    @contextlib.contextmanager
    def on_nki(self, expected, cores=1):
        """Names `portable` too only if it is expected, and requires that the ops' back ends were these."""
        names = ("nki", "portable") if "portable" in expected else ("nki",)
        with simulated_device(cores), use_backend(*names), trace() as calls, torch.no_grad():
            yield calls
        self.assertEqual([call.backend for call in calls], expected)

    def assert_matches_stock(
        self, stock, inputs, dtype="float32", cores=1, expected=FUSED, fused=None, read=call, read_stock=None
    ):
        """`stock` must be in training mode, so that it takes its ordinary path. Returns the trace."""
        with self.on_nki(expected, cores) as calls:
            ours = output(patched(stock) if fused is None else fused, inputs, read)
        read = read_stock or read
        exact = output(copy.deepcopy(stock).double(), in_float64(inputs), read)
        assert_accurate(ours, output(stock, inputs, read), exact, dtype)
        return calls
