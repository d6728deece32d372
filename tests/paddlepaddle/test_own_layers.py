"""`register_family` in Paddle."""

import paddle
from paddle import nn

import fusedlayers_paddle
from tests.paddlepaddle import support
from tests.paddlepaddle.support import PaddleTest, keep_mask, patched, random_tensor, randomized
from tests.support.own_layers import WIDTH, RegisteredSuite, build, compute


class Layer(nn.Layer):
    def __init__(self, rate=0.0):
        super().__init__()
        build(self, nn, rate)

    def forward(self, x, keep=None, keeps_sign=True):
        return compute(self, nn.functional.softmax, x, keep, keeps_sign)


class RegisteredTest(RegisteredSuite, PaddleTest):
    library, support, nn, Layer = fusedlayers_paddle, support, nn, Layer
    no_grad = paddle.no_grad

    def stock(self):
        return randomized(Layer())

    def inputs(self):
        return {"x": random_tensor(2, 9, WIDTH, trainable=True), "keep": keep_mask([9, 4])[:, 0, 0]}

    def test_to_static(self):
        stock, inputs = randomized(Layer()), self.inputs()
        static = paddle.jit.to_static(patched(stock), full_graph=True, backend=None)
        self.assert_close({"output": static(*inputs.values()).numpy()}, {"output": stock(**inputs).numpy()})

    def test_patching_before_the_parameters_have_values(self):
        with paddle.LazyGuard():
            layer = Layer()
        self.assertEqual(fusedlayers_paddle.patch_model(layer), 1)
        for parameter in layer.parameters():
            parameter.initialize()
        self.assert_matches_stock(self.stock(), self.inputs(), fused=randomized(layer))
