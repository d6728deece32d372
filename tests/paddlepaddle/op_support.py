"""Binds the op suites to Paddle."""

import numpy as np
import paddle

import fusedlayers_paddle
from fusedlayers_paddle.framework import PADDLE
from tests.paddlepaddle.support import PaddleTest, poisoned_buffers, tensor


class PaddleOps(PaddleTest):
    library, functional, framework = fusedlayers_paddle, fusedlayers_paddle.functional, PADDLE
    no_grad = staticmethod(paddle.no_grad)
    poisoned_buffers = staticmethod(poisoned_buffers)
    weights_out_in = False
    clips_logits = True  # the stock loss on the CPU, at 64 below the best
    smoothing_and_ignoring = ((0.0, -100), (0.0, 3), (0.2, None))  # Paddle does not do both at once
    soft_label_options = (("soft_label", True),)

    def tensor(self, values, dtype, trainable=False):
        return tensor(np.asarray(values), dtype, trainable)

    def cast(self, tensor, dtype):
        return tensor.astype(dtype)

    def array(self, tensor):
        return tensor.astype("float64").numpy()

    def placed(self, layer):
        return layer

    def assign(self, parameter, values):
        parameter.set_value(tensor(values, parameter.dtype))

    def gradients(self, outputs, upstreams, leaves):
        return paddle.grad(list(outputs), leaves, upstreams)

    def stock_cross_entropy(self, logits, labels, **options):
        return paddle.nn.functional.cross_entropy(logits, labels, **options)
