"""With skip_padding, real tokens get the stock values and padded ones get zeros."""

from unittest import mock

import numpy as np
import paddle
from paddle import nn

from fusedlayers import trace, use_backend
from fusedlayers.encoder import job
from fusedlayers.encoder.batch import Batch
from fusedlayers_paddle import (
    FusedTransformerEncoder,
    FusedTransformerEncoderLayer,
    patch_model,
    unpatch_model,
)
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    copied,
    layer_inputs,
    patched,
    poisoned_buffers,
    random_tensor,
    randomized,
    results,
    stock_layer,
    widened,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import LayerCase
from tests.support.environment import for_each

HOLES = SMALL._replace(batch=3, padding="holes")
BACKENDS = {"triton": "triton", "portable": "portable"}


def stock_encoder():
    return randomized(nn.TransformerEncoder(stock_layer(), 2, nn.LayerNorm(SMALL.width)))


class SkipPaddingTest(PaddleTest):
    def assert_skips(self, stock, inputs, backend="triton", fused=None, call=None):
        """Ours gets NaN at the padded positions of its input, which must reach nothing."""
        mask = inputs["src_mask"]
        padding = (~mask if mask.dtype == paddle.bool else mask <= -1e4)[:, 0, 0, :, None]

        def reference(layer, given):
            return results(
                layer, given, lambda **arguments: layer(**arguments) * (~padding).astype(given["src"].dtype)
            )

        fused = patched(stock, skip_padding=True) if fused is None else fused
        poisoned = inputs["src"].detach().masked_fill(padding, np.nan)
        poisoned.stop_gradient = False
        with use_backend(backend), trace() as calls, poisoned_buffers():
            ours = results(fused, inputs | {"src": poisoned}, call)
        self.assertEqual({call.backend for call in calls}, {backend})
        self.assertFalse(ours["output"][padding[..., 0].expand(poisoned.shape[:2]).numpy()].any())
        exact = reference(copied(stock).to(dtype="float64"), widened(inputs, "float64"))
        assert_accurate(ours, reference(stock, inputs), exact, "float32")

    @for_each(
        right=LayerCase(3, 70, padding="right"),
        left_pre_norm=SMALL._replace(padding="float_left", norm_first=True),
        empty_sequence=HOLES._replace(padding="empty_sequence"),
    )
    def test_layer(self, case):
        for backend in BACKENDS:
            self.assert_skips(stock_layer(case), layer_inputs(case), backend)
        with paddle.no_grad():
            self.assert_skips(stock_layer(case), layer_inputs(case))

    @for_each(**BACKENDS)
    def test_a_bias_beside_the_padding(self, backend):
        inputs = layer_inputs(HOLES)
        bias = random_tensor(3, 1, 1, SMALL.length).masked_fill(~inputs["src_mask"], -1e4)
        for mask, learned in ((bias[:1].clone(), False), (bias, True)):
            mask.stop_gradient = not learned
            self.assert_skips(stock_layer(), inputs | {"src_mask": mask}, backend)

    @for_each(plain=False, hooked=True)
    def test_a_stack_packs_once(self, hooked):
        stock, shapes = stock_encoder(), []
        fused = patched(stock, skip_padding=True)
        if hooked:
            fused.layers[0].register_forward_post_hook(lambda _, __, out: shapes.append(list(out.shape)))
        for backend in BACKENDS:
            owner, name = (Batch, "_indexed") if backend == "triton" else (job, "PackedRows")
            with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as plan:
                self.assert_skips(stock, layer_inputs(HOLES), backend, fused)
            self.assertEqual(plan.call_count, 1)
        self.assertEqual(shapes, [[3, SMALL.length, SMALL.width]] * 2 * hooked)

    def test_a_static_graph_gives_zeros_too(self):
        stock = stock_encoder()
        static = paddle.jit.to_static(patched(stock, skip_padding=True), full_graph=True)
        with paddle.no_grad():
            self.assert_skips(stock, layer_inputs(HOLES), "portable", static)

    def test_a_full_mask_is_not_read_as_padding(self):
        stock, inputs = stock_layer(), layer_inputs(SMALL._replace(mask="float", padding="right"))
        self.assert_matches_stock(stock, inputs, fused=patched(stock, skip_padding=True))

    def test_the_flag_survives_cloning_and_leaves_with_the_patch(self):
        encoder = nn.TransformerEncoder(FusedTransformerEncoderLayer(8, 2, 16, skip_padding=True), 2)
        self.assertTrue(encoder.layers[1].skip_padding)
        self.assertNotIn("skip_padding", encoder.layers[0].to_stock()._config)
        encoder = FusedTransformerEncoder(stock_layer(), 2, skip_padding=True)
        self.assertRaisesRegex(TypeError, "skip_padding must be a bool", patch_model, encoder, skip_padding=1)
        patch_model(encoder, skip_padding=True)
        self.assertEqual((unpatch_model(encoder), type(encoder)), (2, nn.TransformerEncoder))
        self.assertEqual(len(nn.TransformerEncoder(encoder.layers[0], 2).layers), 2)
