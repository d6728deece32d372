"""Random shapes, strides, masks and options, against float64 under the accuracy rule."""

from unittest import mock

import paddle

from fusedlayers_paddle.framework import PADDLE
from tests.ops.properties import OpPropertySuite
from tests.paddlepaddle.op_support import PaddleOps
from tests.paddlepaddle.support import (
    PaddleTest,
    avoid_relu_kink,
    exact_results,
    layer_inputs,
    patched,
    poisoned_buffers,
    results,
    stock_layer,
    stock_results,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import kernel_route
from tests.support.environment import ON_GPU
from tests.support.properties import for_random_problems


def laid_out(x, layout):
    """A view of the same values with other strides, or at an address that is not a multiple of 16."""
    if layout == "transposed":
        backwards = list(range(x.ndim))[::-1]
        return x.transpose(backwards).clone().transpose(backwards)
    if layout == "stepped":
        return paddle.stack([x, x], -1)[..., 0]
    if layout == "unaligned":
        return paddle.concat([x.flatten()[:1], x.flatten()])[1:].reshape(x.shape)
    return x


def zero_padding_after(layer, mask):
    """What `skip_padding` does. With one token, every mask of the right shape is one of keys alone."""
    if mask is not None and all(size == 1 for size in mask.shape[-3:-1]):
        real = mask if mask.dtype == paddle.bool else mask.astype("float32") > -1e4
        real = real.reshape([-1, mask.shape[-1], 1])
        layer.register_forward_post_hook(lambda _, __, out: out * real.astype(out.dtype))


class PropertyTest(PaddleTest):
    def setUp(self):
        fill = PADDLE.fill

        def fill_in_float32(x, *arguments):
            return fill(x.astype("float32"), *arguments).astype(x.dtype)

        if not ON_GPU:  # Paddle has no 16-bit `where` on the CPU
            self.enterContext(mock.patch.object(PADDLE, "fill", fill_in_float32))

    def measure(self, problem):
        case, dtype = problem.case, problem.dtype
        stock, inputs = stock_layer(case, dtype), layer_inputs(case, dtype)
        if case.activation == "relu" and case.bias and case.batch * case.length > 1:
            avoid_relu_kink(stock, inputs)
        for index, (name, parameter) in enumerate(stock.named_parameters()):
            # With a frozen weight, Paddle's own norm gives a wrong input gradient on the CPU.
            parameter.stop_gradient = index in problem.frozen and "norm" not in name
        fused = patched(stock, skip_padding=problem.skip_padding)

        def through_views(**given):
            return fused(*map(laid_out, given.values(), problem.layouts))

        with self.on_triton(), kernel_route(case.route), poisoned_buffers():
            ours = results(fused, inputs, through_views)
        if problem.skip_padding:
            zero_padding_after(stock, inputs.get("src_mask"))
        return ours, stock_results(stock, inputs, dtype), exact_results(stock, inputs)

    @for_random_problems
    def test_a_layer_matches_float64(self, problem):
        with paddle.set_grad_enabled(problem.training):
            assert_accurate(*self.measure(problem), problem.dtype)


class OpPropertyTest(OpPropertySuite, PaddleOps):
    pass
