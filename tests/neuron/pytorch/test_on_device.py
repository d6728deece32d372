"""The five embedding gates on Trainium, under `torch.compile(backend="neuron")`."""

import unittest
from pathlib import Path

import torch

from tests.huggingface.test_embedding_gates import each_shape, minilm, random_gte_base
from tests.neuron.pytorch.gates import NeuronGates
from tests.neuron.toolchain import HAS_NKI, imports
from tests.support.environment import installed

if installed("pytest"):
    import pytest

    pytestmark = pytest.mark.neuron

HAS_DEVICE = HAS_NKI and any(Path("/dev").glob("neuron[0-9]*")) and imports("torch_neuronx")


def compiled(model):
    torch._dynamo.reset()  # the trace lists NKI calls only while they compile
    return torch.compile(model, backend="neuron", fullgraph=True, dynamic=False)


@unittest.skipUnless(HAS_DEVICE, "needs a Neuron device")
class DeviceGateTest(NeuronGates):
    @each_shape(512)
    def test_minilm(self, shape):
        self.assert_gates_hold(minilm(), *shape, "neuron", compiled)

    @each_shape(1024)
    def test_gte_base(self, shape):
        self.assert_gates_hold(random_gte_base(), *shape, "neuron", compiled)
