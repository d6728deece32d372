"""After `import paddlenlp`, the fused classes take what the stock ones then take."""

import inspect

import paddle
from paddle import nn

from fusedlayers_paddle import FusedTransformerEncoder, FusedTransformerEncoderLayer
from tests.paddlenlp_models.support import LENGTHS, ON_KERNELS, ModelTest
from tests.paddlepaddle.support import (
    keep_mask,
    layer_inputs,
    random_tensor,
    randomized,
    results,
    stock_layer,
    stock_stack,
)
from tests.support.environment import run_python, snippets

PATCHED_FIRST = """
import paddle
from fusedlayers import trace, use_backend
from fusedlayers_paddle import patch_model

model = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(16, 2, 16), 2).eval()
x = paddle.randn([1, 3, 16])
expected = model(x)
patch_model(model)
with use_backend("triton"), trace() as calls:
    model(x)
    import paddlenlp
    out, states = model(x, output_hidden_states=True)
is_close = bool((out - expected).abs().max() < 1e-5)
print([call.backend for call in calls].count("triton"), len(states), is_close)
"""


class LayersTest(ModelTest):
    def test_signatures(self):
        for ours, theirs in (
            (FusedTransformerEncoderLayer, nn.TransformerEncoderLayer),
            (FusedTransformerEncoder, nn.TransformerEncoder),
        ):
            public = [name for name in inspect.signature(ours.forward).parameters if name != "_packing"]
            self.assertEqual(public, list(inspect.signature(theirs.forward).parameters))
            self.assertIn("output_attentions", public)

    def test_a_stock_stack_of_fused_layers(self):
        stock = stock_stack()
        fused = nn.TransformerEncoder(FusedTransformerEncoderLayer.from_stock(stock_layer()), 2)
        self.assert_matches_stock(stock, layer_inputs(), fused=randomized(fused))

    def test_the_stack_takes_enable_recompute(self):
        stock = randomized(nn.TransformerEncoder(stock_layer(), 2, nn.LayerNorm(32)))
        fused = FusedTransformerEncoder(
            stock_layer(), 2, nn.LayerNorm(32), skip_padding=True, enable_recompute=True
        )
        mask = keep_mask(LENGTHS)
        inputs = {"src": random_tensor(2, max(LENGTHS), 32, trainable=True), "src_mask": mask}
        real = mask.astype("float32").reshape([2, -1, 1])
        with self.on_triton(ON_KERNELS * 2):
            found = results(randomized(fused), inputs)
        self.assert_close(found, results(stock, inputs, lambda **given: stock(**given) * real))
        with self.assertRaisesRegex(TypeError, "enable_recompute"):
            FusedTransformerEncoder(stock_layer(), 2, enable_recompute="yes")

    def test_a_layer_returns_its_cache_and_then_its_weights(self):
        stock, x = stock_layer(), random_tensor(2, 5, 32)
        found, expected = (
            layer(x, None, layer.gen_cache(x), True)
            for layer in (FusedTransformerEncoderLayer.from_stock(stock), stock)
        )
        self.assertEqual(list(map(type, found)), [paddle.Tensor, nn.MultiHeadAttention.Cache, paddle.Tensor])
        self.assert_close({"weights": found[2].numpy()}, {"weights": expected[2].numpy()})

    def test_a_model_that_was_patched_before_the_import(self):
        done = run_python("-c", PATCHED_FIRST, TRITON_INTERPRET="1")
        self.assertEqual(done.stdout.splitlines()[-1:], ["8 3 True"], done.stderr)

    def test_the_examples_run(self):
        for page in ("docs/paddle.md", "docs/paddlenlp.md"):
            self.assertTrue(snippets(page, "paddle"))
            for snippet in snippets(page, "paddle"):
                exec(snippet, {})
