"""Dropout, recompute, and the ways in which a bare `PyLayer` goes wrong."""

from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute

from fusedlayers.ops.program import Program
from fusedlayers_paddle import bridge
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    layer_inputs,
    patched,
    random_tensor,
    results,
    stock_layer,
)
from tests.support.environment import for_each
from tests.support.seeds import shifted

ERRORS = (RuntimeError, OSError)  # Paddle turns an exception inside backward into an OSError


class DropoutTest(PaddleTest):
    def run_from_seed(self, seed, layer, call=None):
        paddle.seed(shifted(seed))
        with self.on_triton():
            return results(layer, layer_inputs(), call)

    def test_it_follows_the_seed(self):
        fused = patched(stock_layer(dropout=0.3))
        first = self.run_from_seed(1, fused)
        with self.on_triton():
            following = fused(**layer_inputs()).numpy()
        self.assert_close(self.run_from_seed(1, fused), first, tolerance=0)
        for other in (following, self.run_from_seed(2, fused)["output"]):
            self.assertGreater(np.abs(other - first["output"]).max(), 0.1)

    @for_each(
        attention="self_attn", first_residual="dropout1", activation="dropout", second_residual="dropout2"
    )
    def test_each_rate_acts_where_the_stock_one_does(self, name):
        stock = stock_layer()
        setattr(getattr(stock, name), "dropout" if name == "self_attn" else "p", 1.0)
        with self.on_triton():
            self.assert_close(results(patched(stock), layer_inputs()), results(stock, layer_inputs()))

    @for_each(reentrant=True, non_reentrant=False)
    def test_recompute_replays_it(self, reentrant):
        fused = patched(stock_layer(dropout=0.3))
        expected = self.run_from_seed(1, fused)
        with mock.patch.object(Program, "forward", autospec=True, side_effect=Program.forward) as forward:
            found = self.run_from_seed(1, fused, lambda src: recompute(fused, src, use_reentrant=reentrant))
        self.assert_close(found, expected, tolerance=0)
        self.assertGreater(forward.call_count, 1)


class PyLayerTest(PaddleTest):
    def setUp(self):
        self.stock, self.src = stock_layer(), layer_inputs()["src"]
        self.fused = patched(self.stock)

    def test_grad_of_only_some_inputs(self):
        upstream = random_tensor(*self.src.shape, dtype="bfloat16", seed=3).astype("float32")
        expected = results(self.stock, layer_inputs())
        for name, leaf in (
            ("src", self.src),
            ("self_attn.v_proj.weight", self.fused.self_attn.v_proj.weight),
        ):
            with self.on_triton():
                (grad,) = paddle.grad(self.fused(self.src), leaf, upstream)
            self.assert_close({name: grad.numpy()}, {name: expected[name]})
        self.assertTrue(all(parameter.grad is None for parameter in self.fused.parameters()))

    def test_gradients_accumulate_and_the_output_may_change_in_place(self):
        found = []
        with self.on_triton():
            for layer in (self.fused, self.stock):
                src = layer_inputs()["src"]
                layer(src).sum().backward()
                layer(src).scale_(2).square().sum().backward()
                found.append({"src": src.grad.numpy(), "weight": layer.linear1.weight.grad.numpy()})
        self.assert_close(*found)

    def test_a_second_backward_raises(self):
        with self.on_triton():
            loss = self.fused(self.src).square().sum()
        loss.backward(retain_graph=True)
        with self.assertRaisesRegex(ERRORS, "retain_graph=True"):
            loss.backward()

    def test_double_gradients_raise(self):
        with self.on_triton(), self.assertRaisesRegex(ERRORS, "create_graph=True"):
            paddle.grad(self.fused(self.src).square().sum(), self.src, create_graph=True)

    @for_each(input=lambda layer, src: src, weight=lambda layer, src: layer.linear1.weight)
    def test_a_change_in_place_before_backward_raises(self, pick):
        src = self.src * 1
        with self.on_triton():
            out = self.fused(src)
        with paddle.no_grad():
            pick(self.fused, src).scale_(2)
        with self.assertRaisesRegex(ERRORS, "changed in place"):
            out.sum().backward()

    def test_a_misshapen_gradient_raises(self):
        with self.on_triton():
            out = self.fused(self.src)
        with (
            mock.patch.object(bridge, "run_backward", return_value=[paddle.zeros([SMALL.width])]),
            self.assertRaisesRegex(ERRORS, "but its gradient"),
        ):
            out.sum().backward()

    def test_no_graph_is_built_without_gradients(self):
        with self.on_triton(), paddle.no_grad():
            self.assertTrue(self.fused(self.src).stop_gradient)
