"""`torch.jit.script` keeps a subclass's methods or raises, and leaves the caller's model as it was."""

import types
import unittest
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlayers_torch.functional import (
    AdaLayerNormZero,
    FusedCrossEntropyLoss,
    FusedLinearCrossEntropyLoss,
    HyperConnection,
)
from fusedlayers_torch.scripting import refuse_overrides
from tests.support.environment import for_each


class Halved(FusedCrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(input, target) / 2


class CallsItsParent(FusedCrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input, target) / 2


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.loss(logits, labels)


class ScriptedLossTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.inputs = torch.randn(4, 9), torch.tensor([1, 3, 8, 0])

    @for_each(ours=FusedCrossEntropyLoss, a_subclass=Halved)
    def test_the_same_loss_from(self, kind):
        model = Model(kind(torch.rand(9), ignore_index=3, label_smoothing=0.1))
        loss, expected = model.loss, model(*self.inputs)
        torch.testing.assert_close(torch.jit.script(model)(*self.inputs), expected)
        self.assertIs(model.loss, loss)

    def test_a_forward_set_on_the_instance_raises(self):
        model = Model(FusedCrossEntropyLoss())
        model.loss.forward = types.MethodType(Halved.forward, model.loss)
        self.assertRaisesRegex(RuntimeError, "would drop forward of", torch.jit.script, model)

    @for_each(
        the_linear_loss=(FusedLinearCrossEntropyLoss, 9, 9),
        ada_norm=(AdaLayerNormZero, 9),
        a_hyper_connection=(HyperConnection, nn.Identity(), 9, 2),
    )
    def test_no_stock_twin_stands_in_for(self, variant):
        ours, *arguments = variant
        for kind in (ours, type("Changed", (ours,), {"forward": Halved.forward})):
            model = nn.Sequential(FusedCrossEntropyLoss(), kind(*arguments))
            modules = list(model.modules())
            self.assertRaisesRegex(RuntimeError, f"cannot compile {kind.__name__}", torch.jit.script, model)
            self.assertEqual(list(model.modules()), modules)

    def test_what_cannot_be_kept_raises(self):
        model = Model(CallsItsParent())
        self.assertRaises(RuntimeError, torch.jit.script, model)
        self.assertIs(type(model.loss), CallsItsParent)
        with self.assertRaisesRegex(torch.jit.Error, "takes no n_valid"):
            torch.jit.script(FusedCrossEntropyLoss())(*self.inputs, n_valid=3.0)


class RefuseOverridesTest(unittest.TestCase):
    @for_each(
        an_override={"forward": lambda self, x: x},
        a_new_method={"halve": lambda self, x: x / 2},
        a_static_method={"halve": staticmethod(lambda x: x / 2)},
        a_property={"half_width": property(lambda self: 1)},
    )
    def test_a_subclass_or_a_mixin_with(self, members):
        mixin = type("Mixin", (), members)
        for kind in (type("Changed", (nn.Linear,), members), type("Mixed", (mixin, nn.Linear), {})):
            with self.assertRaisesRegex(RuntimeError, f"would drop {next(iter(members))} of"):
                refuse_overrides(kind(2, 2), nn.Linear)

    def test_methods_of_an_instance(self):
        module = nn.Linear(2, 2)
        module.forward, module.halve = torch.relu, types.MethodType(lambda self, x: x / 2, module)
        self.assertRaisesRegex(RuntimeError, "drop forward, halve of", refuse_overrides, module, nn.Linear)

    def test_a_constructor_and_plain_attributes_pass(self):
        class Preset(nn.Linear):
            width: int = 2

            def __init__(self):
                super().__init__(self.width, self.width)
                self.activation = F.relu

        refuse_overrides(Preset(), nn.Linear)
