"""Later calls reuse the first one's route and plans, and a stack runs as a few programs."""

import contextlib
from unittest import mock

import numpy as np
import paddle
from paddle import nn

from fusedlayers.encoder.reader import Reader
from fusedlayers.ops.program import Program
from fusedlayers_paddle import FusedFeedForward, explain, patch_model, release_plans, warm_up
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    keep_mask,
    patched,
    random_tensor,
    results,
    stock_layer,
    stock_stack,
)
from tests.support.cases import fresh_plans
from tests.support.environment import for_each, run_python


def batch_of(*lengths):
    src = random_tensor(len(lengths), max(lengths), SMALL.width, trainable=True)
    return {"src": src, "src_mask": keep_mask(lengths)}


def at_real_tokens(model, *lengths):
    inputs = batch_of(*lengths)
    real = inputs["src_mask"][:, 0, 0, :, None].astype("float32")
    return results(model, inputs, lambda **given: model(**given) * real)


def counted(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


class RepeatedCallsTest(PaddleTest):
    @for_each(
        training=(False, contextlib.nullcontext),
        packed_training=(True, contextlib.nullcontext),
        inference=(False, paddle.no_grad),
        packed_inference=(True, paddle.no_grad),
    )
    def test_a_new_length_or_token_count_builds_no_plan(self, variant):
        skip_padding, mode = variant
        stock = stock_stack()
        fused = patched(stock, skip_padding=skip_padding)
        with self.on_triton(), fresh_plans(), mode():
            with counted(Program, "_record") as plans:
                at_real_tokens(fused, 11, 4)
            self.assertGreater(plans.call_count, 0)
            with counted(Program, "_record") as plans, counted(Reader, "read_layer") as reads:
                for lengths in ((11, 7), (9, 2), (13, 5, 6)):
                    self.assert_close(at_real_tokens(fused, *lengths), at_real_tokens(stock, *lengths))
        self.assertEqual((plans.call_count, reads.call_count), (0, 0))

    def test_a_smaller_layer_builds_no_plan_for_new_rows(self):
        layer = FusedFeedForward(SMALL.width, 8, 0.0)
        with self.on_triton():
            layer(random_tensor(5, SMALL.width))
            with counted(Program, "_record") as plans:
                self.assertEqual(layer(random_tensor(7, SMALL.width)).shape, [7, SMALL.width])
        self.assertEqual(plans.call_count, 0)

    @for_each(inference=(paddle.no_grad, 1), training=(contextlib.nullcontext, 3))
    def test_a_stack_runs_as_few_programs(self, variant):
        (mode, count), stock = variant, stock_stack(6)
        with self.on_triton(["triton"] * 12), mode(), counted(Program, "forward") as runs:
            self.assert_close(at_real_tokens(patched(stock), 5, 3), at_real_tokens(stock, 5, 3))
        self.assertEqual(runs.call_count, count)

    def test_a_stack_that_may_skip_padding_runs_whole_without_a_mask(self):
        with self.on_triton(), paddle.no_grad(), counted(Program, "forward") as runs:
            patched(stock_stack(), skip_padding=True)(batch_of(5)["src"])
        self.assertEqual(runs.call_count, 1)

    def test_several_forwards_before_one_backward(self):
        def both(model):
            second = batch_of(7, 2, 3)
            return results(model, batch_of(5, 3), lambda **first: model(**first) * model(**second)[:2, :1])

        with self.on_triton():
            self.assert_close(both(patched(stock_stack())), both(stock_stack()))

    def test_each_layer_of_a_stack_drops_other_elements(self):
        stack = nn.TransformerEncoder(stock_layer(SMALL._replace(norm_first=True)), 2)
        for layer in stack.layers:
            layer.dropout1.p, layer.dropout2.p = 1.0, 0.5
            layer.linear2.weight.set_value(paddle.zeros_like(layer.linear2.weight))
            layer.linear2.bias.set_value(paddle.ones([SMALL.width]))
        with self.on_triton():
            out = patched(stack)(paddle.zeros([2, 5, SMALL.width]))
        self.assertEqual(np.unique(out.numpy()).tolist(), [0, 2, 4])

    def test_warm_up_plans_and_changes_nothing_until_the_plans_are_released(self):
        model = nn.Sequential(
            patched(stock_layer(dropout=0.5)), nn.BatchNorm1D(SMALL.width, data_format="NLC")
        )
        before = {name: value.numpy().copy() for name, value in model.state_dict().items()}
        src = batch_of(5, 5)["src"]
        paddle.seed(1)
        expected = paddle.rand([3]).numpy()
        paddle.seed(1)
        with self.on_triton(), fresh_plans():
            warm_up(model, src)
            np.testing.assert_array_equal(paddle.rand([3]).numpy(), expected)
            self.assert_close({name: value.numpy() for name, value in model.state_dict().items()}, before, 0)
            self.assertTrue(all(parameter.grad is None for parameter in model.parameters()))
            with counted(Program, "_record") as plans:
                model(batch_of(7, 7)["src"]).sum().backward()
                self.assertEqual(plans.call_count, 0)
                release_plans()
                model(src)
                self.assertEqual(plans.call_count, 1)

    def test_warm_up_restores_buffers_that_forward_assigns(self):
        class Stateful(nn.Layer):
            def __init__(self):
                super().__init__()
                self.length = 2
                self.register_buffer("table", paddle.arange(2))

            def forward(self, x):
                self.length, self.table, self.new = 5, paddle.arange(5), x
                return x

        last = Stateful()
        table = last.table
        with self.on_triton():
            warm_up(nn.Sequential(patched(stock_layer()), last), batch_of(5, 5)["src"])
        self.assertIs(last.table, table)
        self.assertEqual((last.length, len(last.buffers())), (2, 1))

    def test_explain_leaves_a_stack_whole(self):
        model = nn.TransformerEncoder(stock_layer(), 2)
        patch_model(model)
        with self.on_triton(), paddle.no_grad(), counted(Program, "forward") as programs:
            report = explain(model, batch_of(5, 5)["src"])
        self.assertEqual(programs.call_count, 1)
        self.assertEqual([call.layer for call in report], ["layers.0"] * 2 + ["layers.1"] * 2)

    def test_a_patch_that_raises_changes_nothing(self):
        model = stock_stack()
        self.assertRaises(TypeError, patch_model, model, skip_padding="yes")
        self.assertEqual(
            {type(layer).__module__.split(".")[0] for layer in model.sublayers(True)}, {"paddle"}
        )


class OtherPaddlesTest(PaddleTest):
    def test_without_strided_views(self):
        flag = "FLAGS_use_stride_kernel"
        self.addCleanup(paddle.set_flags, paddle.get_flags(flag))
        paddle.set_flags({flag: False})
        with self.on_triton():
            found = at_real_tokens(patched(stock_stack(), skip_padding=True), 5, 3)
        self.assert_close(found, at_real_tokens(stock_stack(), 5, 3))
        self.assertFalse(paddle.get_flags(flag)[flag])

    def test_without_any_private_function(self):
        process = run_python("-m", "tests.paddlepaddle.without_private_names")
        self.assertEqual(process.returncode, 0, process.stderr)
