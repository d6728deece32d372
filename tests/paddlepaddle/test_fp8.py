"""`patch_model(fp8=True)` on Paddle's layers, whose weights are stored [in, out]."""

import warnings
from unittest import mock

import numpy as np
import paddle
from paddle import nn

from fusedlayers import use_backend
from fusedlayers.encoder.fp8 import wants_fp8
from fusedlayers_paddle import explain, patch_model, unpatch_model
from fusedlayers_paddle.host import host_for
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    copied,
    keep_mask,
    patched,
    poisoned_buffers,
    random_tensor,
    randomized,
    stock_layer,
)
from tests.paddlepaddle.test_patched_incubate import incubate_twin
from tests.support.environment import for_each
from tests.support.fp8 import IN_FP8, assert_accurate_in_fp8, use_fp8_at_any_size

CASE, LENGTHS = SMALL._replace(ffn=80), [11, 4, 7]


def rounded(tensor, axis):
    """To E4M3 and back, with the largest value along `axis` scaled to 448."""
    values = tensor.numpy()
    scales = np.abs(values).max(axis, keepdims=True) / 448
    steps = 2.0 ** (np.frexp(np.maximum(np.abs(values / scales), 2.0**-6))[1] - 4) * scales
    return paddle.to_tensor(np.rint(values / steps) * steps)


def rounded_linear(layer, x):
    return rounded(x, -1) @ rounded(layer.weight, 0) + layer.bias


class Fp8Test(PaddleTest):
    def setUp(self):
        self.x, self.mask = random_tensor(3, 11, CASE.width, dtype="float16"), keep_mask(LENGTHS)
        use_fp8_at_any_size(self, host_for(self.x).chip)

    @paddle.no_grad()
    def check(self, fused, stock):
        with self.on_triton() as calls, poisoned_buffers():
            found = [fused.to(dtype="float16")(self.x, self.mask)]
        self.assertEqual({call.reason for call in calls}, {IN_FP8})
        exact, x = copied(stock).to(dtype="float16").to(dtype="float64"), self.x.astype("float64")
        with mock.patch.object(nn.Linear, "forward", rounded_linear):
            found.append(exact(x, self.mask))
        found.append(exact(x, self.mask))
        real = self.mask.numpy()[:, 0, 0]
        assert_accurate_in_fp8(*(out.astype("float64").numpy()[real] for out in found))

    @for_each(post_norm_packed=(False, True), pre_norm_dense=(True, False))
    def test_a_stack(self, form):
        stock = randomized(nn.TransformerEncoder(stock_layer(CASE._replace(norm_first=form[0])), 2))
        self.check(patched(stock, skip_padding=form[1], fp8=True), stock)

    def test_an_incubate_layer(self):
        stock = stock_layer(CASE)
        self.check(patched(incubate_twin(stock, CASE), fp8=True), stock)

    def test_gradients_turn_it_off_with_one_warning(self):
        stock = stock_layer(CASE, "float16")
        fused = patched(stock, fp8=True)
        with use_backend("triton"), warnings.catch_warnings(record=True, action="always") as caught:
            report = explain(fused, self.x)
            np.testing.assert_array_equal(fused(self.x).numpy(), patched(stock)(self.x).numpy())
        self.assertEqual(sum("gradients are on" in str(warning.message) for warning in caught), 1)
        self.assertEqual(["without FP8, because gradients" in call.reason for call in report], [True] * 2)

    def test_unpatching_turns_it_off(self):
        fused = patched(stock_layer(CASE), fp8=True)
        self.assertEqual([wants_fp8(fused), wants_fp8(fused.to_stock())], [True, False])
        unpatch_model(fused)
        self.assertFalse(wants_fp8(fused))

    def test_a_bad_argument_changes_nothing(self):
        layer = stock_layer(CASE)
        with self.assertRaisesRegex(TypeError, "fp8 must be a bool, not 1"):
            patch_model(layer, fp8=1)
        self.assertIs(type(layer), nn.TransformerEncoderLayer)
