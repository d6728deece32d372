"""`patch_model` on the incubate encoder layer, whose ops need a GPU. The stock layer is the reference."""

import pickle
import tempfile
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.incubate import nn as incubate

from fusedlayers import BackendError, trace, use_backend
from fusedlayers.checkpoints import convert_checkpoint
from fusedlayers_paddle import explain, export_checkpoint, patch_model, unpatch_model
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    exact_results,
    keep_mask,
    layer_inputs,
    patched,
    poisoned_buffers,
    random_tensor,
    results,
    stock_layer,
)
from tests.support.accuracy import assert_accurate
from tests.support.environment import for_each

CASE = SMALL._replace(activation="gelu")
LENGTHS = [11, 3, 6]


def incubate_twin(stock, case=CASE):
    layer = incubate.FusedTransformerEncoderLayer(
        case.width, case.heads, case.ffn, 0.0, case.activation, normalize_before=case.norm_first
    )
    layer.set_state_dict(export_checkpoint(stock, "paddle_incubate"))
    return layer


def under_incubate_keys(found, stock, case=CASE):
    own = {key: found.pop(key) for key in stock.state_dict()}
    return found | convert_checkpoint(
        own, "paddle", "paddle_incubate", heads=case.heads, norm_first=case.norm_first
    )


def padded_inputs():
    return {"src": random_tensor(3, 11, CASE.width, trainable=True), "src_mask": keep_mask(LENGTHS)}


def zeroed(layer):
    return lambda src, src_mask: layer(src, src_mask) * src_mask.astype(src.dtype).reshape([3, 11, 1])


class PatchedIncubateTest(PaddleTest):
    @for_each(post_norm=False, pre_norm=True)
    def test_output_and_gradients(self, norm_first):
        case = CASE._replace(norm_first=norm_first, mask="float")
        stock, inputs = stock_layer(case), layer_inputs(case)
        with self.on_triton(["triton"] * 2), poisoned_buffers():
            found = results(patched(incubate_twin(stock, case)), inputs)
        theirs, exact = (
            under_incubate_keys(run(stock, inputs), stock, case) for run in (results, exact_results)
        )
        assert_accurate(found, theirs, exact, "float32")

    @for_each(triton="triton", portable="portable")
    def test_skip_padding(self, backend):
        stock, inputs = stock_layer(CASE), padded_inputs()
        with use_backend(backend), trace() as calls, poisoned_buffers():
            found = results(patched(incubate_twin(stock), skip_padding=True), inputs)
        self.assertEqual([call.backend for call in calls], [backend] * 2)
        self.assert_close(found, under_incubate_keys(results(stock, inputs, zeroed(stock)), stock))

    def test_only_classes_change_and_change_back(self):
        model = nn.TransformerEncoder(incubate_twin(stock_layer(CASE)), 2, nn.LayerNorm(CASE.width))
        model.norm.bias.set_value(paddle.ones([CASE.width]))
        before = {key: id(value) for key, value in model.state_dict().items()}
        classes = list(map(type, model.sublayers(True)))
        self.assertEqual(patch_model(model, skip_padding=True), 2)
        self.assertEqual({key: id(value) for key, value in model.state_dict().items()}, before)
        self.assertIn("layers.1", str(explain(model, **padded_inputs())))
        out = pickle.loads(pickle.dumps(model))(**padded_inputs()).numpy()
        self.assertEqual(out.any(-1).sum(-1).tolist(), LENGTHS)
        self.assertEqual(unpatch_model(model), 2)
        self.assertEqual(list(map(type, model.sublayers(True))), classes)

    def test_jit_save(self):
        stock, inputs = stock_layer(CASE).eval(), padded_inputs()
        fused = patched(incubate_twin(stock), skip_padding=True).eval()
        specs = [
            paddle.static.InputSpec([None, None, CASE.width]),
            paddle.static.InputSpec([None, 1, 1, None], "bool"),
        ]
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(fused, f"{folder}/layer", specs)
            found = paddle.jit.load(f"{folder}/layer")(*inputs.values())
        self.assert_close({"output": found.numpy()}, {"output": zeroed(stock)(**inputs).numpy()})

    def test_a_hook_or_a_cache_is_left_to_paddles_ops(self):
        layer, x = patched(incubate_twin(stock_layer(CASE))), random_tensor(1, 3, CASE.width)
        ops = incubate.functional
        attention = self.enterContext(mock.patch.object(ops, "fused_multi_head_attention"))
        self.enterContext(mock.patch.object(ops, "fused_feedforward", lambda x, *_, **__: x + 1))

        attention.return_value = x, "new cache"
        self.assertEqual(layer(x, None, "cache")[1], "new cache")
        with use_backend("triton"), self.assertRaisesRegex(BackendError, "cache"):
            layer(x, None, "cache")

        attention.return_value = x
        layer.ffn.register_forward_post_hook(lambda _, __, out: 2 * out)
        with self.on_triton(["portable"] * 2) as calls:
            np.testing.assert_array_equal(layer(x).numpy(), (2 * (x + 1)).numpy())
        self.assertEqual(calls[0].reason, "ffn has a hook")

    def test_bad_arguments_are_named(self):
        layer, x = patched(incubate_twin(stock_layer(CASE))), random_tensor(1, 11, CASE.width)
        self.assertRaisesRegex(ValueError, "src must have shape", layer, x[0])
        self.assertRaisesRegex(ValueError, "src_mask must broadcast", layer, x, keep_mask([4]))
        self.assertRaisesRegex(ValueError, "src_mask has more sequences", layer, x, keep_mask(LENGTHS))
