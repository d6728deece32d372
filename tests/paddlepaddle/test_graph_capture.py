"""Dropout while a CUDA graph is captured, with a stand-in for the capture."""

from unittest import mock

import numpy as np
import paddle

from fusedlayers_paddle.framework import PADDLE
from tests.paddlepaddle.support import PaddleTest, patched, random_tensor, stock_layer


class CaptureTest(PaddleTest):
    def test_masks_do_not_come_from_an_op_that_capture_freezes(self):
        layer, x = patched(stock_layer(dropout=0.3)), random_tensor(2, 5, 32)
        self.enterContext(mock.patch.object(PADDLE, "may_synchronize", return_value=False))
        self.enterContext(
            mock.patch.object(paddle, "randint", return_value=paddle.to_tensor([1, 2], "int32"))
        )

        def two_steps():
            paddle.seed(0)
            with self.on_triton():
                return [layer(x).numpy() for _ in range(2)]

        steps = two_steps()
        self.assertFalse(np.array_equal(*steps))
        np.testing.assert_array_equal(two_steps(), steps)
        self.assertEqual(len({tuple(PADDLE.draw_seed(x).tolist()) for _ in range(100)}), 100)
