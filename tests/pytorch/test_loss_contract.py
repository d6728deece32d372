"""The forms of torch's own losses that only torch has."""

import functools
import unittest

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fusedlayers import trace, use_backend
from fusedlayers_torch.functional import (
    FusedCrossEntropyLoss,
    FusedLinearCrossEntropyLoss,
    cross_entropy,
    linear_cross_entropy,
)
from tests.ops.cross_entropy import class_weights
from tests.ops.harness import Draws, Given, OpSuite
from tests.ops.linear_cross_entropy import assert_accurate_by_class, rare_classes
from tests.pytorch.op_support import TorchOps
from tests.pytorch.support import DEVICE
from tests.support.environment import for_each

needs_stock_linear_loss = unittest.skipUnless(hasattr(F, "linear_cross_entropy"), "torch is older than 2.13")


class LossContractTest(OpSuite, TorchOps):
    @for_each(
        one_row=((9,), ()),
        sequences=((2, 9, 5), (2, 5)),
        images=((2, 9, 2, 3), (2, 2, 3)),
    )
    def test_shapes(self, shapes):
        draw = Draws()
        given = {
            "input": draw(*shapes[0]),
            "target": np.asarray(draw.labels(9, *shapes[1])),
            "weight": class_weights(9),
        }
        for reduction in ("mean", "none"):
            self.assert_matches(cross_entropy, F.cross_entropy, given | {"reduction": reduction})

    def test_one_row_with_a_list_of_one_label(self):
        logits = Draws()(9)._replace(trainable=False)  # torch's own backward refuses this form
        self.assert_matches(cross_entropy, F.cross_entropy, {"input": logits, "target": np.array([4])})

    def test_no_rows(self):
        tensors = self.tensors({"input": Draws()(0, 9), "target": Draws().labels(9, 0)})
        for reduction in ("mean", "sum", "none"):
            with self.served_by():
                found = cross_entropy(**tensors, reduction=reduction)
            torch.testing.assert_close(found, F.cross_entropy(**tensors, reduction=reduction), equal_nan=True)

    def test_legacy_arguments(self):
        given = {"input": Draws()(4, 9), "target": Draws().labels(9, 4), "size_average": False}
        with self.warns("size_average"):
            self.assert_matches(cross_entropy, F.cross_entropy, given)

    def test_smoothing_over_minus_infinity_is_infinite(self):
        tensors = self.tensors({"input": Draws()(2, 20), "target": np.array([1, 2])})
        tensors["input"].data[0, 1] = tensors["input"].data[1, 7] = -torch.inf
        for smoothing in (0.0, 0.1):
            options = {"reduction": "none", "label_smoothing": smoothing}
            with self.served_by():
                torch.testing.assert_close(
                    cross_entropy(**tensors, **options), F.cross_entropy(**tensors, **options)
                )

    @for_each(kernels=None, portable="portable")
    def test_float32_weights_beside_16_bit_logits_on(self, backend):
        given = {"input": Draws("float16")(4, 9), "target": Draws().labels(9, 4), "weight": class_weights(9)}
        found, _ = self.assert_matches(cross_entropy, F.cross_entropy, given, "float16", backend)
        self.assertEqual(found["output 0"].dtype, torch.float16)

    @for_each(
        some_wrong_rows=(4, 17.0, 2.0**16),
        only_confident_rows=(1, 10.0, 2.0**25),  # a scaler grows until the largest gradient fills fp16
    )
    def test_a_loss_scale_keeps_rare_classes_under_autocast_with(self, variant):
        common, gap, scale = variant
        given = rare_classes(self, "float32", common, gap)
        given["linear_bias"].values[20:] -= 14 if common == 1 else 0

        def plain(input, linear_weight, target, linear_bias):
            logits = F.linear(input, linear_weight, linear_bias)
            # CUDA's autocast would take the softmax in fp16, where the largest scale overflows.
            return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), target)

        def scaled(function, autocast):
            def call(**arguments):
                with torch.autocast(torch.device(DEVICE).type, torch.float16, autocast):
                    return function(**arguments) * scale

            return call

        functions = scaled(linear_cross_entropy, True), scaled(plain, False), scaled(plain, True)
        assert_accurate_by_class(self, *self.measure(*functions, given)[1:])

    def test_stock_exception_types_still_catch(self):
        logits, labels = torch.randn(4, 9, device=DEVICE), torch.zeros(4, dtype=torch.long, device=DEVICE)
        for arguments in ((logits, labels[:3]), (logits, labels, torch.ones(8, device=DEVICE))):
            with self.assertRaises(Exception) as stock:
                F.cross_entropy(*arguments)
            self.assertRaises(type(stock.exception), cross_entropy, *arguments)

    def test_a_bad_projection_is_named_on_portable(self):
        draw = Draws()
        soft = {"input": draw(4, 8), "linear_weight": draw(5, 8), "target": draw(4, 5)}
        further = soft | {"linear_weight": draw(5, 2, 8), "target": draw.labels(5, 4, 2)}
        for given, name, value in (
            (soft, "linear_weight", draw(8, 5)),
            (soft, "linear_weight", draw(8)),
            (soft, "linear_weight", draw(5, 8, dtype="float16")),
            (soft, "linear_bias", draw(3)),
            (soft, "linear_bias", draw(5, dtype="float16")),
            (soft, "linear_bias", [1.0]),
            (further, "linear_weight", draw(5, 2, 7)),
            (further, "linear_bias", draw(5)),
            (further, "linear_bias", draw(2, 5)),
        ):
            with use_backend("portable"), self.assertRaisesRegex((ValueError, TypeError), f"^{name} must"):
                linear_cross_entropy(**self.tensors(given | {name: value}))

    def test_portable_takes_a_flat_bias_or_one_value(self):
        x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in ((4, 8), (5, 2, 8), (5, 2)))
        loss = functools.partial(linear_cross_entropy, x, weight, torch.randint(5, (4, 2), device=DEVICE))
        with self.served_by("portable"):
            torch.testing.assert_close(loss(linear_bias=bias.flatten()), loss(linear_bias=bias))
            torch.testing.assert_close(loss(linear_bias=bias[0, :1]), loss())

    @for_each(kernels="triton", portable="portable")
    def test_the_linear_module_names_an_input_of_another_width_on(self, backend):
        given = self.tensors({"input": Draws()(4, 7), "target": Draws().labels(5, 4)})
        with use_backend(backend), self.assertRaisesRegex(ValueError, r"^input must have shape \[4, 8\]"):
            FusedLinearCrossEntropyLoss(8, 5, device=DEVICE)(**given)

    def test_the_module_is_the_stock_one(self):
        stock, fused = nn.CrossEntropyLoss(torch.rand(9)), FusedCrossEntropyLoss(torch.ones(9))
        fused.load_state_dict(stock.state_dict())
        self.assertIsInstance(fused, nn.CrossEntropyLoss)
        self.assertTrue(torch.equal(fused.weight, stock.weight))

    @needs_stock_linear_loss
    @for_each(plain=((), "triton"), with_further_axes=((2, 3), "portable"))
    def test_the_linear_module_loads_torchs_own(self, variant):
        out_features, backend = variant
        options = {
            "out_features": out_features,
            "bias": True,
            "weight": torch.rand(9, device=DEVICE),
            "device": DEVICE,
        }
        stock, fused = (
            kind(8, 9, **options) for kind in (nn.LinearCrossEntropyLoss, FusedLinearCrossEntropyLoss)
        )
        fused.load_state_dict(stock.state_dict())
        x, target = torch.randn(4, 8, device=DEVICE), torch.randint(9, (4, *out_features), device=DEVICE)
        with use_backend("triton", "portable"), trace() as calls:
            torch.testing.assert_close(fused(x, target), stock(x, target))
        self.assertEqual([call.backend for call in calls], [backend])

    @for_each(one_row=(), sequences=(2, 3))
    def test_the_linear_loss_with_leading_axes(self, leading):
        def plain(input, linear_weight, target):
            rows = target.reshape(-1, 9) if target.is_floating_point() else target.flatten()
            return F.cross_entropy(F.linear(input, linear_weight).reshape(-1, 9), rows)

        draw = Draws()
        given = {
            "input": draw(*leading, 8),
            "linear_weight": draw(9, 8),
            "target": np.asarray(draw.labels(9, *leading)),
        }
        check = functools.partial(self.assert_matches, linear_cross_entropy, plain)
        check(given)
        check(given, backend="portable")
        check(
            given | {"target": Given(draw.generator.dirichlet(np.ones(9), leading), "float32", False)},
            backend="portable",
        )
