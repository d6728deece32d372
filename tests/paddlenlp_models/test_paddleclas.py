"""PaddleClas's ViT. It shares this environment, since it needs NumPy 1 too."""

import warnings
from unittest import mock

import numpy as np
import paddle
from paddleclas.ppcls.arch.backbone.model_zoo.vision_transformer import VisionTransformer

from fusedlayers_paddle import patch_model
from tests.paddlepaddle.support import PaddleTest, patched, random_tensor, randomized, results
from tests.support.environment import for_each


def build(**options):
    return randomized(
        VisionTransformer(12, 4, class_num=5, embed_dim=32, depth=2, num_heads=2, mlp_ratio=1.5, **options)
    )


def images(count=3):
    return {"x": random_tensor(count, 3, 12, 12, trainable=True)}


class PaddleClasTest(PaddleTest):
    @for_each(plain={}, bias_and_scale={"qkv_bias": True, "qk_scale": 0.4})
    def test_outputs_and_gradients(self, options):
        self.assert_matches_stock(build(**options), images(), expected=["triton"] * 4)

    def test_every_block_is_fused_in_silence(self):
        with warnings.catch_warnings(action="error"):
            self.assertEqual(patch_model(build()), 2)

    @for_each(weights="attn.attn_drop", attention="attn.proj_drop", mlp="mlp.drop")
    def test_dropout_acts_where_stock_has_it(self, path):
        stock = build()
        dict(stock.blocks[1].named_sublayers())[path].p = 1.0
        with paddle.no_grad():
            self.assert_matches_stock(stock, images(), expected=["triton"] * 4)

    def test_drop_path(self):
        stock, inputs = build(drop_path_rate=0.5), images(16)
        with self.on_triton(["triton"] * 4), paddle.no_grad():
            found = results(patched(stock), inputs)["output"]
        matches = []
        for kept in ((0, 0), (0, 2), (2, 0), (2, 2)):
            factors = iter(kept)
            with mock.patch.object(
                stock.blocks[1].drop_path, "forward", lambda x, factors=factors: x * next(factors)
            ):
                matches.append(np.abs(stock(**inputs).numpy() - found).max(-1) < 1e-4)
        self.assertEqual(np.sum(matches, 0).tolist(), [1] * 16)
        self.assertGreater(np.any(matches, 1).sum(), 1)
