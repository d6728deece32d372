"""A layer that has run before remembers its route, and must notice every change."""

import gc
import weakref
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from fusedlayers import trace, use_backend
from fusedlayers.encoder.reader import Reader
from fusedlayers.runtime.cuda import launch
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import TorchTest, layer_inputs, patched, results, stock_layer
from tests.support.cases import LayerCase, fresh_plans
from tests.support.environment import for_each, needs_gpu
from tests.support.seeds import shifted

CASE = LayerCase(2, 5, 1, 16, 16, padding="right")


def with_parameter(module, name, change):
    setattr(module, name, nn.Parameter(change(getattr(module, name).detach())))


CHANGES = {
    "eps": lambda layer: setattr(layer.norm2, "eps", 0.5),
    "norm_first": lambda layer: setattr(layer, "norm_first", True),
    "activation": lambda layer: setattr(layer, "activation", torch.relu),
    "dropout": lambda layer: setattr(layer.dropout2, "p", 1.0),
    "a_parameter": lambda layer: with_parameter(layer.linear1, "weight", torch.sin),
    "a_strided_parameter": lambda layer: setattr(layer.linear1.weight, "data", layer.linear1.weight.data.T),
    "a_removed_bias": lambda layer: setattr(layer.linear2, "bias", None),
    "a_submodule": lambda layer: setattr(layer, "norm1", nn.Identity()),
    "a_hook": lambda layer: layer.linear2.register_forward_hook(lambda _, __, out: out * 3),
    "a_forward": lambda layer: setattr(layer.linear1, "forward", torch.cos),
    "a_block": lambda layer: setattr(layer, "_ff_block", torch.cos),
    "a_parametrization": lambda layer: parametrize.register_parametrization(layer.linear1, "bias", nn.Tanh()),
}


class RepeatedCallTest(TorchTest):
    def setUp(self):
        self.enterContext(use_backend("triton"))
        self.stock, self.inputs = stock_layer(CASE), layer_inputs(CASE)

    def assert_as_stock(self, fused, inputs=None):
        inputs = inputs or self.inputs
        torch.testing.assert_close(fused(**inputs), self.stock(**inputs), atol=2e-5, rtol=0)

    @for_each(padded=False, packed=True)
    def test_the_second_call_reads_no_submodule_and_gives_the_same_bits(self, skip_padding):
        fused = patched(self.stock, skip_padding=skip_padding)
        first = results(fused, self.inputs)
        with mock.patch.object(Reader, "read_layer") as read_layer, trace() as calls:
            torch.testing.assert_close(results(fused, self.inputs), first, atol=0, rtol=0)
            self.stock = zeroing_padding(self.stock) if skip_padding else self.stock
            self.assert_as_stock(fused, layer_inputs(CASE._replace(batch=3, length=4)))
        read_layer.assert_not_called()
        self.assertEqual([call.backend for call in calls], ["triton"] * 4)

    @for_each(**CHANGES)
    def test_it_notices(self, change):
        fused = patched(self.stock)
        before = fused(**self.inputs)
        change(fused), change(self.stock)
        self.assert_as_stock(fused)
        self.assertFalse(torch.allclose(before, self.stock(**self.inputs)))

    def test_arrays_that_are_stored_on_its_modules(self):
        fused = patched(self.stock)
        for make in (float, np.random.rand, np.random.rand, torch.rand, torch.rand):
            fused.noted = fused.linear1.noted = make(3)
            self.assert_as_stock(fused)

    def test_tied_parameters_that_are_untied(self):
        fused = patched(self.stock)
        fused.norm2.weight = fused.norm1.weight
        fused(**self.inputs)
        fused.norm2.weight = self.stock.norm2.weight
        self.assert_as_stock(fused)

    def test_other_masks_and_back_ends(self):
        fused = patched(self.stock)
        for changes in (
            {},
            {"padding": ""},
            {"padding": "", "mask": "causal"},
            {"padding": "", "mask": "bool"},
        ):
            self.assert_as_stock(fused, layer_inputs(CASE._replace(**changes)))
        with use_backend("portable"), trace() as calls:
            fused(**self.inputs)
        self.assertEqual([call.backend for call in calls], ["portable"] * 2)

    def test_a_parameter_of_another_dtype_is_still_refused(self):
        fused = patched(self.stock)
        fused(**self.inputs)
        fused.linear1.half()
        self.assertRaisesRegex(RuntimeError, "linear1.weight has dtype", fused, **self.inputs)

    def test_it_keeps_neither_the_layer_nor_a_parameter_alive(self):
        fused = patched(self.stock)
        fused.register_forward_pre_hook(lambda *_, own=fused: None)
        fused(**self.inputs)
        replaced, kept = weakref.ref(fused.linear1.weight), weakref.ref(fused.linear2.weight)
        with_parameter(fused.linear1, "weight", torch.sin)
        self.assertIsNone(replaced())
        del fused
        gc.collect()
        self.assertIsNone(kept())

    @needs_gpu
    def test_steps_that_run_as_graphs_follow_new_values_lengths_and_seeds(self):
        case = LayerCase(8, 512, 12, 64, 3072, padding="right")
        fused, inputs = (
            patched(stock_layer(case, "bfloat16", 0.1), skip_padding=True),
            layer_inputs(case, "bfloat16"),
        )
        src, padding = inputs["src"], inputs["src_key_padding_mask"]

        def step(seed):
            torch.manual_seed(shifted(seed))
            src.data.normal_()
            padding.copy_(padding.sort(0)[0].roll(seed, 0))
            out = fused(**inputs)
            return [
                value.cpu() for value in (out, *torch.autograd.grad(out, [src, *fused.parameters()], src))
            ]

        with mock.patch.object(launch, "USES_GRAPHS", False), fresh_plans():
            first = [step(seed) for seed in (0, 1)]
        runs, call = set(), launch.LaunchRun.__call__
        with mock.patch.object(
            launch.LaunchRun, "__call__", lambda *given: runs.add(given[0]) or call(*given)
        ):
            for repeat in range(12):
                self.assertTrue(all(map(torch.equal, step(repeat % 2), first[repeat % 2])))
        self.assertEqual(sum(run.executable_count > 0 for run in runs), 2)  # forward and backward
