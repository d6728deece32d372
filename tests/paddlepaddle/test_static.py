"""`to_static`, `jit.save` and static programs."""

import tempfile

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

import fusedlayers_paddle as fused_nn
from fusedlayers import trace, use_backend
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    layer_inputs,
    patched,
    randomized,
    results,
    stock_layer,
)
from tests.support.environment import for_each
from tests.support.seeds import shifted

CASE = SMALL._replace(padding="right")


class SmallerLayers(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention = fused_nn.FusedMultiHeadAttention(CASE.width, CASE.heads, 0.0, 0.0)
        self.mlp = fused_nn.FusedFeedForward(CASE.width, CASE.ffn, 0.0, activation="gelu")
        self.norm = fused_nn.FusedBiasDropoutResidualLayerNorm(CASE.width, 0.0)

    def forward(self, src, src_mask):
        return self.norm(self.mlp(self.attention(src, attn_mask=src_mask)), src)


for_each_model = for_each(
    layer=lambda: patched(stock_layer()),
    encoder=lambda: patched(randomized(nn.TransformerEncoder(stock_layer(), 2))),
    smaller_layers=lambda: randomized(SmallerLayers()),
)


class StaticTest(PaddleTest):
    def compare_with_dynamic(self, model, full_graph):
        with use_backend("portable"):
            expected = results(model, layer_inputs(CASE))
        static = paddle.jit.to_static(model, full_graph=full_graph, backend=None)
        with use_backend("triton"), trace() as calls:
            for _ in range(2):
                self.assert_close(results(static, layer_inputs(CASE)), expected)
        return {call.backend for call in calls}

    @for_each_model
    def test_a_full_graph_is_portable(self, build):
        self.assertEqual(self.compare_with_dynamic(build(), full_graph=True), {"portable"})

    @for_each_model
    def test_a_graph_that_may_break_runs_the_kernels(self, build):
        self.assertEqual(self.compare_with_dynamic(build(), full_graph=False), {"triton"})

    @for_each_model
    def test_save_and_reload(self, build):
        model, inputs = build(), layer_inputs(CASE).values()
        model.eval()
        expected = model(*inputs).numpy()
        specs = [InputSpec([None, None, CASE.width]), InputSpec([None, 1, 1, None], "bool")]
        with tempfile.TemporaryDirectory() as folder, use_backend("triton"):
            paddle.jit.save(model, f"{folder}/model", specs)
            found = paddle.jit.load(f"{folder}/model")(*inputs).numpy()
        self.assert_close({"output": found}, {"output": expected})

    def test_a_static_program_repeats_from_a_seed_and_equals_stock(self):
        feed = {name: value.numpy() for name, value in layer_inputs(CASE).items()}

        def run(layer_class):
            paddle.seed(shifted(4))
            main, startup = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
                inputs = [paddle.static.data(name, array.shape, array.dtype) for name, array in feed.items()]
                out = layer_class(CASE.width, CASE.heads, CASE.ffn, 0.2)(*inputs)
                executor = paddle.static.Executor()
                executor.run(startup)
                return executor.run(main, feed, [out])[0]

        paddle.enable_static()
        self.addCleanup(paddle.disable_static)
        with self.on_triton(["portable"] * 4):
            first, second = (run(fused_nn.FusedTransformerEncoderLayer) for _ in range(2))
        np.testing.assert_array_equal(first, second)
        np.testing.assert_array_equal(first, run(nn.TransformerEncoderLayer))
