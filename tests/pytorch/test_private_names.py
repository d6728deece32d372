"""The layer still works if a release of torch drops the private names that make it faster."""

import importlib
from unittest import mock

import torch

from fusedlayers_torch import compat
from tests.pytorch.support import SMALL, TorchTest, layer_inputs, patched, results, stock_encoder

CASE = SMALL._replace(heads=1, padding="right")


class PrivateNameTest(TorchTest):
    def test_the_fallbacks_give_the_same_bits(self):
        stock, inputs = stock_encoder(CASE), layer_inputs(CASE)
        with self.on_triton():
            expected = results(patched(stock, skip_padding=True), inputs)

        self.addCleanup(importlib.reload, compat)
        with mock.patch("operator.attrgetter", return_value=mock.Mock(side_effect=AttributeError)):
            importlib.reload(compat)
        self.assertIsNone(compat._TensorGuards)
        fused = patched(stock, skip_padding=True)
        with self.on_triton():
            for _ in range(2):
                torch.testing.assert_close(results(fused, inputs), expected, atol=0, rtol=0)
        fused.layers[1].linear1.half()
        self.assertRaisesRegex(RuntimeError, "linear1.weight has dtype", fused, **inputs)
