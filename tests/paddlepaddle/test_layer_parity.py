"""The output and every gradient against float64, with Triton named."""

import contextlib

import numpy as np
import paddle
from paddle.amp.auto_cast import _update_list, amp_initialize
from paddle.base.core import AmpLevel
from paddle.base.framework import _dygraph_tracer

from fusedlayers import trace, use_backend
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    avoid_relu_kink,
    exact_results,
    layer_inputs,
    patched,
    random_tensor,
    results,
    stock_layer,
    stock_results,
    tensor,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import LAYER_CASES, LayerCase, in_each_dtype, kernel_route
from tests.support.environment import ON_GPU, for_each
from tests.support.seeds import rng

# Paddle's own test of its fused layer draws from these: 16 heads of size 4, a feed-forward width below 32,
# a length below 128, and a float64 mask for each head or none.
INCUBATE_CASES = {
    "gelu_masked": LayerCase(1, 127, 16, 4, 31, "gelu", mask="float_per_head"),
    "gelu_pre_norm_masked": LayerCase(2, 19, 16, 4, 7, "gelu", True, mask="float_per_head"),
    "relu_masked": LayerCase(3, 8, 16, 4, 1, "relu", mask="float_per_head"),
    "relu_pre_norm": LayerCase(1, 33, 16, 4, 16, "relu", True),
    "gelu_one_token": LayerCase(2, 1, 16, 4, 20, "gelu"),
}
MASK_SHAPES = {
    "scalar": (),
    "keys": (11,),
    "queries": (11, 1),
    "heads": (2, 11, 11),
    "shared_keys": (1, 1, 1, 11),
    "keys_of_each_head": (2, 2, 1, 11),
    "sequences": (2, 1, 11, 11),
}


@contextlib.contextmanager
def autocast(level):
    """On the CPU `auto_cast` does nothing, so the state that it sets on a GPU is set directly."""
    tracer = _dygraph_tracer()
    with paddle.amp.auto_cast(level=level, dtype="float16"):
        if not ON_GPU:
            tracer._amp_level, tracer._amp_dtype = getattr(AmpLevel, level), "float16"
            tracer._set_amp_op_list(*_update_list(None, None, level, "float16"))
        yield


class ParityTest(PaddleTest):
    @for_each(**in_each_dtype(LAYER_CASES))
    def test_training(self, variant):
        case, dtype = variant
        stock, inputs = stock_layer(case, dtype), layer_inputs(case, dtype)
        if case.activation == "relu":
            avoid_relu_kink(stock, inputs)
        with kernel_route(case.route):
            self.assert_matches_stock(stock, inputs, dtype)

    @for_each(**INCUBATE_CASES)
    def test_incubate_configuration(self, case):
        stock, inputs = stock_layer(case), layer_inputs(case)
        if case.mask:
            inputs["src_mask"] = tensor(inputs["src_mask"].numpy(), "float64", trainable=True)
        if case.activation == "relu":
            avoid_relu_kink(stock, inputs)
        self.assert_close(*self.assert_matches_stock(stock, inputs), tolerance=1e-5)

    @for_each(**in_each_dtype({"pre_norm": SMALL._replace(norm_first=True, padding="right")}))
    def test_inference(self, variant):
        case, dtype = variant
        fused = patched(stock_layer(case, dtype, dropout=0.5))
        fused.eval()
        with paddle.no_grad():
            self.assert_matches_stock(stock_layer(case, dtype), layer_inputs(case, dtype), dtype, fused)

    @for_each(**MASK_SHAPES)
    def test_mask_broadcasting(self, shape):
        mask = random_tensor(*shape, seed=5, trainable=shape[-1:] == (11,))  # else its gradient is zero
        self.assert_matches_stock(stock_layer(), layer_inputs() | {"src_mask": mask})

    @for_each(boolean_keys=("bool", (2, 1, 1, 11)), integer_rows=("int64", (2, 1, 11, 11)))
    def test_one_means_keep_and_a_wholly_masked_row_is_uniform(self, variant):
        dtype, shape = variant
        keep = rng(0).random(shape) < 0.6
        keep[0, 0, 0] = False
        stock, inputs = stock_layer(), layer_inputs() | {"src_mask": tensor(keep, dtype)}
        with self.on_triton():
            self.assert_close(results(patched(stock), inputs), results(stock, inputs))

    @for_each(post_norm=False, pre_norm=True)
    def test_portable_is_the_stock_layer(self, norm_first):
        case = SMALL._replace(norm_first=norm_first, padding="holes")
        stock, inputs = stock_layer(case), layer_inputs(case)
        with use_backend("portable"), trace() as calls:
            self.assert_close(results(patched(stock), inputs), results(stock, inputs), tolerance=0)
        self.assertEqual([call.backend for call in calls], ["portable"] * 2)

    @for_each(input_only="", biases="bias", one_projection="k_proj.weight", last_block="linear2")
    def test_frozen_parameters(self, trainable):
        # The reference freezes nothing: on the CPU, Paddle's norm ignores a frozen weight in backward.
        stock, inputs = stock_layer(), layer_inputs()
        fused, references = patched(stock), (results(stock, inputs), exact_results(stock, inputs))
        for name, parameter in fused.named_parameters():
            parameter.stop_gradient = not (trainable and trainable in name)
        inputs["src"].stop_gradient = bool(trainable)
        with self.on_triton():
            ours = results(fused, inputs)
        self.assertGreater(len(ours), 1)
        assert_accurate(ours, *({name: found[name] for name in ours} for found in references), "float32")
        for parameter in fused.parameters():
            self.assertEqual(parameter.grad is None, parameter.stop_gradient)

    def test_tied_projections(self):
        stock = stock_layer()
        stock.self_attn.v_proj = stock.self_attn.q_proj
        self.assert_matches_stock(stock, layer_inputs())

    def test_strided_tensors_are_read_rightly_and_left_strided(self):
        stock, views = stock_layer(), []

        def through_views(layer):
            def call(src, src_mask):
                views[:] = src.transpose([0, 2, 1]), src_mask[1:].T
                return layer(*views).transpose([1, 0, 2])  # so that the gradient is strided too

            return call

        inputs = {
            "src": random_tensor(2, 32, 12, trainable=True),
            "src_mask": random_tensor(13, 12, trainable=True),
        }
        expected, fused = results(stock, inputs, through_views(stock)), patched(stock)
        with self.on_triton():
            self.assert_close(results(fused, inputs, through_views(fused)), expected)
        self.assertEqual([view.is_contiguous() for view in views], [False, False])

    @for_each(no_batch=(0, 5), no_length=(3, 0))
    def test_empty_input(self, shape):
        fused, src = patched(stock_layer()), random_tensor(*shape, SMALL.width, trainable=True)
        with self.on_triton():
            out = fused(src)
            out.sum().backward()
        self.assertEqual((out.shape, src.grad.shape), (src.shape, src.shape))
        self.assertFalse(any(parameter.grad.numpy().any() for parameter in fused.parameters()))

    @for_each(
        o1_post_norm=("O1", False, "float32", paddle.float32),
        o1_pre_norm=("O1", True, "float32", paddle.float32),
        o1_16_bit_input=("O1", False, "float16", paddle.float32),
        o2_post_norm=("O2", False, "float16", paddle.float16),
        o2_pre_norm=("O2", True, "float16", paddle.float16),
    )
    def test_amp(self, variant):
        level, norm_first, source, result = variant
        case = SMALL._replace(norm_first=norm_first, padding="right")
        stock, inputs = stock_layer(case, "float16").to(dtype="float32"), layer_inputs(case, source)
        fused, exact = patched(stock), exact_results(stock, inputs)
        if level == "O2":
            amp_initialize([fused, stock], "float16", None)  # `amp.decorate`, which skips this on the CPU
            self.assertEqual((fused.norm1.weight.dtype, fused.linear1.weight.dtype), (paddle.float32, result))
        call = autocast(level)(fused)  # backward runs outside the context
        with self.on_triton():
            ours = results(fused, inputs, call)
            self.assertEqual(call(**inputs).dtype, result)
        theirs = (
            results(stock, inputs, autocast(level)(stock))
            if ON_GPU
            else stock_results(stock, inputs, "float16")
        )
        assert_accurate(ours, theirs, exact, "float16")
        self.assertGreater(np.abs(ours["output"] - exact["output"]).max(), 1e-4, "the products ran in fp32")
        self.assertTrue(all(parameter.grad.dtype == parameter.dtype for parameter in fused.parameters()))
