"""Random shapes, strides, masks and options, against float64 under the accuracy rule."""

import torch

from tests.ops.properties import OpPropertySuite
from tests.pytorch.models import zeroing_padding
from tests.pytorch.op_support import TorchOps
from tests.pytorch.support import (
    TorchTest,
    avoid_relu_kink,
    in_float64,
    layer_inputs,
    patched,
    poisoned_buffers,
    results,
    stock_layer,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import kernel_route
from tests.support.properties import for_random_problems


def laid_out(tensor, layout):
    """The same values with other strides, or at an address that is not a multiple of 16."""
    values = tensor.detach()
    if layout == "transposed":
        values = values.transpose(0, -1).contiguous().transpose(0, -1)
    elif layout == "stepped":
        values = values.repeat_interleave(2, -1)[..., ::2]
    elif layout == "unaligned":
        values = torch.cat([values.new_zeros(1), values.flatten()])[1:].view_as(values)
    return values.requires_grad_(tensor.requires_grad)


class PropertyTest(TorchTest):
    def measure(self, problem):
        case, dtype = problem.case, problem.dtype
        stock, inputs = stock_layer(case, dtype), layer_inputs(case, dtype)
        tensors = [name for name, value in inputs.items() if torch.is_tensor(value)]
        views = {
            name: laid_out(inputs[name], how) for name, how in zip(tensors, problem.layouts, strict=False)
        }
        if case.activation == "relu" and case.bias and case.batch * case.length > 1:
            avoid_relu_kink(stock, inputs)
        for index, parameter in enumerate(stock.parameters()):
            parameter.requires_grad_(index not in problem.frozen)
        with self.on_triton(), kernel_route(case.route), poisoned_buffers():
            ours = results(patched(stock, skip_padding=problem.skip_padding), inputs | views)
        stock = zeroing_padding(stock) if problem.skip_padding else stock
        return ours, results(stock, inputs), results(stock.double(), in_float64(inputs))

    @for_random_problems
    def test_a_layer_matches_float64(self, problem):
        with torch.set_grad_enabled(problem.training):
            assert_accurate(*self.measure(problem), problem.dtype)


class OpPropertyTest(OpPropertySuite, TorchOps):
    pass
