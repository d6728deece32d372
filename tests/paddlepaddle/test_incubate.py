"""What code written for `paddle.incubate.nn` relies on."""

import inspect
import tempfile

import numpy as np
import paddle
from paddle import nn
from paddle.incubate import nn as incubate

import fusedlayers_paddle as fused_nn
from fusedlayers import use_backend
from fusedlayers.checkpoints import LAYOUTS, convert_checkpoint
from fusedlayers_paddle import FusedTransformerEncoderLayer, export_checkpoint, load_checkpoint
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    exact_results,
    layer_inputs,
    patched,
    random_tensor,
    randomized,
    results,
    stock_layer,
)
from tests.support.accuracy import assert_accurate
from tests.support.environment import for_each, for_each_dtype
from tests.support.seeds import shifted

SIZES = (SMALL.width, SMALL.heads, SMALL.ffn)
for_each_norm_order = for_each(post_norm=False, pre_norm=True)


def arrays(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


class EncoderLayerTest(PaddleTest):
    @for_each_norm_order
    def test_names_rates_and_descriptions_are_the_incubate_ones(self, norm_first):
        options = {"dropout_rate": 0.2, "attn_dropout_rate": 0.3, "act_dropout_rate": 0.4}
        ours = FusedTransformerEncoderLayer(*SIZES, normalize_before=norm_first, **options)
        theirs = incubate.FusedTransformerEncoderLayer(*SIZES, normalize_before=norm_first, **options)
        self.assertEqual(ours.fused_attn.extra_repr(), theirs.fused_attn.extra_repr())
        self.assertEqual(ours.ffn.extra_repr(), theirs.ffn.extra_repr())
        self.assertEqual((ours.fused_attn._epsilon, ours.ffn._ln1_scale is None), (1e-5, not norm_first))
        for key, value in randomized(theirs).state_dict().items():
            part, name = key.split(".")
            getattr(getattr(ours, part), name).set_value(value)
            np.testing.assert_array_equal(getattr(getattr(ours, part), name).numpy(), value.numpy())
        self.assert_close(export_checkpoint(ours, "paddle_incubate"), arrays(theirs), tolerance=0)
        keys = theirs.fused_attn.qkv_weight[1].flatten(0, 1).T
        np.testing.assert_array_equal(ours.self_attn.k_proj.weight.numpy(), keys.numpy())

    def test_a_bad_write_through_a_view_changes_nothing(self):
        layer = patched(stock_layer())
        before, view = arrays(layer), layer.fused_attn.qkv_bias
        self.assertRaisesRegex(ValueError, "qkv_bias has shape", view.set_value, np.zeros(96, "float32"))
        self.assertRaisesRegex(ValueError, "qkv_bias has dtype", view.set_value, np.zeros(view.shape))
        self.assertRaises(AttributeError, setattr, layer.ffn, "_epsilon", 1e-6)
        self.assert_close(arrays(layer), before, tolerance=0)

    def test_the_packed_view_has_a_gradient_and_can_be_frozen(self):
        layer = patched(stock_layer())
        self.assertIsNone(layer.fused_attn.qkv_bias.grad)
        expected = results(layer, layer_inputs())["self_attn.v_proj.bias"]
        np.testing.assert_array_equal(layer.fused_attn.qkv_bias.grad[2].flatten().numpy(), expected)
        layer.fused_attn.qkv_weight.stop_gradient = True
        self.assertTrue(layer.self_attn.v_proj.weight.stop_gradient)

    @for_each(post_norm=(False, None), pre_norm_without_biases=(True, False))
    def test_an_incubate_checkpoint_loads_and_is_written(self, variant):
        options = {"normalize_before": variant[0], "bias_attr": variant[1]}
        theirs = randomized(incubate.FusedTransformerEncoderLayer(*SIZES, **options))
        ours = FusedTransformerEncoderLayer(*SIZES, **options)
        with tempfile.TemporaryDirectory() as folder:
            paddle.save(theirs.state_dict(), f"{folder}/layer.pdparams")
            self.assertEqual(ours.set_state_dict(paddle.load(f"{folder}/layer.pdparams")), ([], []))
        fresh = incubate.FusedTransformerEncoderLayer(*SIZES, **options)
        self.assertEqual(fresh.set_state_dict(export_checkpoint(ours, "paddle_incubate")), ([], []))
        self.assert_close(arrays(fresh), arrays(theirs), tolerance=0)

    @for_each(**{layout: layout for layout in LAYOUTS})
    def test_a_model_loads_whole_or_not_at_all(self, layout):
        def build(seed):
            layers = nn.Embedding(5, 32), nn.TransformerEncoder(stock_layer(), 2), nn.Linear(32, 3)
            return randomized(nn.Sequential(*layers), seed)

        source, target = build(1), build(2)
        state, before = export_checkpoint(source, layout), arrays(target)
        inner = next(key for key in state if key.startswith("1.layers.1."))
        for message, bad in (
            (f"missing keys: {inner}", {key: state[key] for key in state if key != inner}),
            ("missing keys: 2.bias", {key: state[key] for key in state if key != "2.bias"}),
            ("unexpected keys: 3.bias", state | {"3.bias": np.ones(1)}),
            ("2.bias has shape", state | {"2.bias": np.ones(4, "float32")}),
            ("2.bias has dtype", state | {"2.bias": np.ones(3)}),
        ):
            self.assertRaisesRegex(ValueError, message, load_checkpoint, target, bad, layout)
        self.assert_close(arrays(target), before, tolerance=0)
        load_checkpoint(target, state, layout)
        self.assert_close(arrays(target), arrays(source), tolerance=0)


class TwoParts(nn.Layer):
    """The incubate encoder layer's structure, from our two smaller layers."""

    def __init__(self, case, transposed):
        super().__init__()
        width, norm_first = case.width, case.norm_first
        self.fused_attn = fused_nn.FusedMultiHeadAttention(
            width, case.heads, 0.0, 0.0, normalize_before=norm_first, transpose_qkv_wb=transposed
        )
        self.ffn = fused_nn.FusedFeedForward(width, case.ffn, 0.0, 1e-5, "gelu", normalize_before=norm_first)

    def forward(self, src, src_mask):
        return self.ffn(self.fused_attn(src, attn_mask=src_mask))


class SmallerLayersTest(PaddleTest):
    @for_each(post_norm=(False, False), pre_norm=(True, False), transposed=(False, True))
    def test_attention_and_feed_forward_make_the_stock_layer(self, variant):
        case, transposed = SMALL._replace(norm_first=variant[0], mask="float"), variant[1]
        stock, inputs, parts = stock_layer(case), layer_inputs(case), TwoParts(case, transposed)

        def in_their_layout(found):
            names = dict(stock.named_parameters())
            settings = {"heads": case.heads, "norm_first": case.norm_first}
            state = convert_checkpoint(
                {key: found[key] for key in names}, "paddle", "paddle_incubate", **settings
            )
            if transposed:
                state["fused_attn.qkv_weight"] = (
                    state["fused_attn.qkv_weight"].reshape(-1, case.width).T.copy()
                )
                state["fused_attn.qkv_bias"] = state["fused_attn.qkv_bias"].ravel()
            return state | {key: found[key] for key in found if key not in names}

        self.assertEqual(parts.set_state_dict(in_their_layout(arrays(stock))), ([], []))
        theirs, exact = in_their_layout(results(stock, inputs)), in_their_layout(exact_results(stock, inputs))
        with self.on_triton(["triton"] * 2):
            assert_accurate(results(parts, inputs), theirs, exact, "float32")
        with use_backend("portable"):
            self.assert_close(results(parts, inputs), exact)

    @for_each_dtype
    def test_residual_norm(self, dtype):
        class Plain(nn.Layer):
            def __init__(self):
                super().__init__()
                self.linear_bias, self.ln_scale, self.ln_bias = (
                    self.create_parameter([40]) for _ in range(3)
                )

            def forward(self, x, residual):
                return nn.functional.layer_norm(
                    residual + x + self.linear_bias, 40, self.ln_scale, self.ln_bias
                )

        plain = randomized(Plain()).to(dtype=dtype)
        fused = randomized(fused_nn.FusedBiasDropoutResidualLayerNorm(40, 0.0)).to(dtype=dtype)
        inputs = {
            name: random_tensor(3, 23, 40, dtype=dtype, seed=seed, trainable=True)
            for seed, name in enumerate(("x", "residual"), 5)
        }
        _, exact = self.assert_matches_stock(plain, inputs, dtype, fused)
        with use_backend("portable"):
            self.assert_close(exact_results(fused, inputs), exact, tolerance=1e-12)

    def test_residual_norm_accumulates_the_gradients_of_its_two_inputs_apart(self):
        layer = randomized(fused_nn.FusedBiasDropoutResidualLayerNorm(40, 0.0))
        x, residual = (random_tensor(5, 40, seed=seed, trainable=True) for seed in (1, 2))
        with self.on_triton():
            layer(x, residual).sum().backward()
            once = x.grad.numpy().copy()
            layer(x, residual).sum().backward()
        for tensor in (x, residual):
            np.testing.assert_array_equal(tensor.grad.numpy(), 2 * once)

    def test_residual_norm_drops_the_same_elements_both_ways(self):
        layer = randomized(fused_nn.FusedBiasDropoutResidualLayerNorm(64, 0.25))
        inputs = {"x": random_tensor(50, 64, trainable=True), "residual": random_tensor(50, 64, seed=5)}
        paddle.seed(shifted(0))
        with self.on_triton():
            found = results(layer, inputs)
        kept = paddle.to_tensor((found["x"] != 0).astype("float32"))
        self.assertAlmostEqual(float(kept.mean()), 0.75, delta=0.04)

        def with_that_mask(x, residual):
            summed = residual + (x + layer.linear_bias) * kept / 0.75
            return nn.functional.layer_norm(summed, 64, layer.ln_scale, layer.ln_bias)

        self.assert_close(found, results(layer, inputs, with_that_mask))
        self.assertIn("dropout_rate=0.25", repr(layer))

    def test_signatures(self):
        for name in ("FusedMultiHeadAttention", "FusedFeedForward", "FusedBiasDropoutResidualLayerNorm"):
            for method in ("__init__", "forward"):
                ours, theirs = (
                    inspect.signature(getattr(getattr(module, name), method))
                    for module in (fused_nn, incubate)
                )
                self.assertEqual(list(ours.parameters), list(theirs.parameters))

    def test_what_is_unsupported_or_wrong_is_named(self):
        attention, mlp, x = (
            fused_nn.FusedMultiHeadAttention,
            fused_nn.FusedFeedForward,
            random_tensor(1, 3, 8),
        )
        norm = fused_nn.FusedBiasDropoutResidualLayerNorm
        for name, value in {"kdim": 4, "vdim": 4, "need_weights": True, "nranks": 2, "ring_id": 0}.items():
            self.assertRaisesRegex(NotImplementedError, name, attention, 8, 2, **{name: value})
        for name in ("key", "value", "cache"):
            self.assertRaisesRegex(NotImplementedError, name, attention(8, 2), x, **{name: x + 1})
        self.assertRaisesRegex(NotImplementedError, "nranks", mlp, 8, 4, nranks=2)
        self.assertRaisesRegex(NotImplementedError, "cache", mlp(8, 4), x, x)
        self.assertRaisesRegex(ValueError, "activation", mlp, 8, 4, activation="none")
        self.assertRaisesRegex(ValueError, "dropout_rate", norm, 8, 1.5)
        self.assertRaisesRegex(ValueError, "attn_mask", attention(8, 2), x, attn_mask=x)
        self.assertRaisesRegex(ValueError, "residual must have", norm(8), x, x[0])
