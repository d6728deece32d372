"""The stock layer's interface, conversion, changed children and bad input."""

import copy
import inspect
import pickle

import numpy as np
import paddle
from paddle import nn

from fusedlayers import BackendError, trace, use_backend
from fusedlayers_paddle import FusedTransformerEncoderLayer, explain, patch_model, unpatch_model
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    layer_inputs,
    patched,
    random_tensor,
    randomized,
    results,
    stock_layer,
)
from tests.support.environment import for_each, run_python


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


def described(layer_class):
    parameters = inspect.signature(layer_class).parameters.values()
    return [(item.name, item.default) for item in parameters if item.kind is not item.KEYWORD_ONLY]


class InterfaceTest(PaddleTest):
    def test_arguments_and_keys_are_the_stock_ones(self):
        self.assertEqual(described(FusedTransformerEncoderLayer), described(nn.TransformerEncoderLayer))
        fused, stock = FusedTransformerEncoderLayer(32, 2, 72), stock_layer()
        self.assertEqual(list(fused.state_dict()), list(stock.state_dict()))
        self.assertEqual(fused.set_state_dict(stock.state_dict()), ([], []))

    def test_the_stock_encoder_clones_it(self):
        layer = FusedTransformerEncoderLayer(
            32, 2, 72, activation="gelu", dropout_rate=0.0, layer_norm_eps=1e-4
        )
        fused = randomized(nn.TransformerEncoder(layer, 2))
        stock = randomized(nn.TransformerEncoder(layer.to_stock(), 2))
        self.assertEqual((fused.layers[1].dropout2.p, fused.layers[1].norm2._epsilon), (0.0, 1e-4))
        inputs = layer_inputs(SMALL._replace(padding="right"))
        self.assert_matches_stock(stock, inputs, fused=fused, expected=["triton"] * 4)

    def test_cache(self):
        stock, src = stock_layer(), layer_inputs()["src"]
        fused, found = patched(stock), []
        with use_backend("triton", "portable"), trace() as calls:
            for layer in (fused, stock):
                _, cache = layer(src[:, :7], None, layer.gen_cache(src))
                out, cache = layer(src[:, 7:], random_tensor(4, 11), cache)
                found.append({"out": out.numpy(), "k": cache.k.numpy(), "v": cache.v.numpy()})
        self.assert_close(*found)
        self.assertEqual([call.backend for call in calls], ["portable", "triton"] * 2)
        with use_backend("triton"), self.assertRaisesRegex(BackendError, "a cache is given"):
            fused(src, None, fused.gen_cache(src))

    @for_each(
        activation=(lambda: (stock_layer(SMALL._replace(activation="mish")), layer_inputs()), "activation"),
        float64=(lambda: (stock_layer(dtype="float64"), layer_inputs(dtype="float64")), "float32"),
        wider_mask=(
            lambda: (stock_layer(), {"src": random_tensor(1, 5, 32), "src_mask": random_tensor(3, 1, 5, 5)}),
            "more sequences",
        ),
    )
    def test_what_no_kernel_covers_falls_back_only_if_allowed(self, variant):
        (stock, inputs), reason = variant[0](), variant[1]
        with use_backend("triton", "portable"):
            self.assert_close(results(patched(stock), inputs), results(stock, inputs))
        with use_backend("triton"), self.assertRaisesRegex(BackendError, reason):
            patched(stock)(**inputs)

    def test_a_parameter_without_data_is_never_read(self):
        with paddle.LazyGuard():
            lazy = FusedTransformerEncoderLayer(32, 2, 72)
        with use_backend("triton"), self.assertRaisesRegex(BackendError, "holds no data"):
            lazy(**layer_inputs())

    @for_each(
        adapter=(lambda layer: setattr(layer.self_attn, "v_proj", Adapted(32, 32)), ["portable", "triton"]),
        hook=(
            lambda layer: layer.linear1.register_forward_post_hook(lambda *call: call[2] * 2),
            ["triton", "portable"],
        ),
        norm=(lambda layer: setattr(layer, "norm1", nn.Identity()), ["portable", "triton"]),
        activation=(lambda layer: setattr(layer, "activation", nn.Tanh()), ["triton", "portable"]),
        dropout=(lambda layer: setattr(layer.dropout2, "mode", "downscale_in_infer"), ["triton", "portable"]),
    )
    def test_a_changed_child_is_called(self, variant):
        change, expected = variant
        stock = stock_layer()
        change(stock)
        self.assert_matches_stock(stock, layer_inputs(), expected=expected)

    def test_bad_input_is_named_before_any_kernel_runs(self):
        fused, src = patched(stock_layer()), layer_inputs()["src"]
        mixed, large_epsilon = patched(stock_layer()), patched(stock_layer())
        mixed.linear2.to(dtype="float16")
        large_epsilon.norm2._epsilon = 0.01
        for error, message, call in (
            (TypeError, "src must be a tensor", lambda: fused(src.numpy())),
            (ValueError, "src must have shape", lambda: fused(src[0])),
            (ValueError, "src must have shape", lambda: fused(src[..., 1:])),
            (ValueError, "src must be floating point", lambda: fused(src.astype("int32"))),
            (ValueError, "src has dtype", lambda: fused(src.astype("float16"))),
            (TypeError, "src_mask must be a tensor", lambda: fused(src, np.ones(11))),
            (ValueError, "src_mask must broadcast", lambda: fused(src, paddle.ones([2, 11]))),
            (ValueError, "src_mask must broadcast", lambda: fused(src, paddle.ones([1, 1, 1, 1, 11]))),
            (ValueError, "linear2.weight has dtype", lambda: mixed(src)),
            (ValueError, "epsilon", lambda: large_epsilon(src)),
            (ValueError, "act_dropout must be", lambda: FusedTransformerEncoderLayer(8, 2, 8, act_dropout=2)),
            (TypeError, "dropout_rate", lambda: FusedTransformerEncoderLayer(8, 2, 8, 0.2, dropout_rate=0.3)),
            (TypeError, "model must be", lambda: patch_model([fused])),
            (TypeError, "layer must be", lambda: FusedTransformerEncoderLayer.from_stock(nn.Linear(2, 2))),
        ):
            with self.subTest(message), use_backend("triton"), trace() as calls:
                self.assertRaisesRegex(error, message, call)
                self.assertEqual(calls, [])


class ConversionTest(PaddleTest):
    def test_from_stock_and_back_share_only_parameters(self):
        stock = stock_layer()
        fused = FusedTransformerEncoderLayer.from_stock(stock)
        back = fused.to_stock()
        self.assertEqual((type(fused), type(back)), (FusedTransformerEncoderLayer, type(stock)))
        for twin in (fused, back):
            self.assertEqual(list(map(id, twin.parameters())), list(map(id, stock.parameters())))
        self.assert_matches_stock(stock, layer_inputs(), fused=fused)
        fused.eval()
        fused.linear1.register_forward_pre_hook(print)
        self.assertTrue(stock.dropout.training and not stock.linear1._forward_pre_hooks)

    def test_a_subclass_is_left_alone(self):
        class Custom(nn.TransformerEncoderLayer):
            def forward(self, src):
                return src

        with self.assertRaisesRegex(TypeError, "overrides forward"):
            FusedTransformerEncoderLayer.from_stock(Custom(8, 2, 8))
        with self.assertWarnsRegex(UserWarning, "nothing to fuse"):
            self.assertEqual(patch_model(Custom(8, 2, 8)), 0)

    def test_patch_explain_and_unpatch(self):
        model, src = nn.TransformerEncoder(stock_layer(), 2), layer_inputs()["src"]
        identities = list(map(id, (*model.sublayers(), *model.parameters())))
        self.assertEqual([call.backend for call in explain(model, src)], ["stock"] * 2)
        self.assertEqual((patch_model(model), patch_model(model)), (2, 0))
        model.layers[1].norm2.register_forward_pre_hook(lambda *_: None)
        with use_backend("triton"):
            report = explain(model, src)
        self.assertEqual([call.backend for call in report], ["triton"] * 3 + ["portable"])
        self.assertRegex(str(report), r"layers\.1 +mlp +portable +norm2 has a hook")
        self.assertEqual(unpatch_model(model), 2)
        self.assertIs(type(model.layers[1]), nn.TransformerEncoderLayer)
        self.assertEqual(list(map(id, (*model.sublayers(), *model.parameters()))), identities)

    def test_a_copy_stays_fused_and_a_state_dict_needs_no_library(self):
        fused = copy.deepcopy(patched(stock_layer()))
        self.assert_matches_stock(stock_layer(), layer_inputs(), fused=fused)
        self.assertNotIn(b"fusedlayers", pickle.dumps(fused.state_dict()))


class PackageTest(PaddleTest):
    def test_the_self_check(self):
        process = run_python("-m", "fusedlayers_paddle")
        self.assertEqual(process.returncode, 0, process.stdout + process.stderr)
        self.assertIn("attention on triton, mlp on triton", process.stdout)

    def test_an_older_paddle_is_refused_with_the_install_line(self):
        code = "import paddle; paddle.__version__ = '2.6.2'; from fusedlayers_paddle import patch_model"
        self.assertRegex(
            run_python("-c", code).stderr, "ImportError: .*2.6.2 is installed.*paddlepaddle-gpu==3"
        )

    def test_importing_it_loads_neither_torch_nor_triton(self):
        code = "import sys, fusedlayers_paddle; print({'torch', 'triton'} & set(sys.modules))"
        self.assertEqual(run_python("-c", code).stdout.strip(), "set()")
