"""Points the five embedding gates at the NKI back end. The stock models stay off the Neuron device."""

import contextlib
import types
import unittest
from unittest import mock

import torch

from fusedlayers import trace, use_backend
from tests.huggingface import test_embedding_gates as gates
from tests.pytorch.support import patched


class _Deployed:
    """Takes and returns CPU tensors, since the gates work in float64. Notes each call's length."""

    device = torch.device("cpu")

    def __init__(self, model, target, lengths):
        self.model, self.target, self.lengths = model, target, lengths

    def __call__(self, **tokens):
        self.lengths.append(tokens["input_ids"].shape[1])
        out = self.model(**{name: value.to(self.target) for name, value in tokens.items()})
        return types.SimpleNamespace(last_hidden_state=out.last_hidden_state.cpu())


class NeuronGates(unittest.TestCase):
    def assert_gates_hold(self, reference, length, batch, device, compile_model):
        self.lengths = []

        def deploy(stock, **options):
            return _Deployed(compile_model(patched(stock, **options).to(device)), device, self.lengths)

        with mock.patch.object(gates, "patched", deploy):
            gates.EmbeddingGateTest.assert_gates_hold(self, reference, length, batch, "bfloat16")

    @contextlib.contextmanager
    def on_triton(self):
        """The gates' hook for naming a back end. Only their queries have a length that attention refuses."""
        self.lengths.clear()
        with use_backend("nki", "portable"), trace() as calls:
            yield calls
        only_fused_lengths = not any(length % 128 for length in self.lengths)
        for call in calls:
            if call.op == "mlp" or only_fused_lengths:
                self.assertEqual(call.backend, "nki", call.reason)
