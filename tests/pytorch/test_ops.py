"""The shared op suites, on Triton."""

import functools

import numpy as np

from tests.ops.ada_norm import AdaNormSuite
from tests.ops.arguments import ArgumentSuite
from tests.ops.blocks import WIDTH, BlockSuite
from tests.ops.cross_entropy import CrossEntropySuite
from tests.ops.harness import Draws
from tests.ops.linear_cross_entropy import LinearCrossEntropySuite
from tests.ops.mhc import MhcSuite
from tests.pytorch.op_support import TorchOps
from tests.support.environment import for_each


class AdaNormTest(AdaNormSuite, TorchOps):
    pass


class ArgumentTest(ArgumentSuite, TorchOps):
    pass


class BlockTest(BlockSuite, TorchOps):
    @for_each(triton="triton", portable="portable")
    def test_a_float32_norm_weight_beside_a_float16_bias(self, backend):
        """Paddle has no 16-bit products on the CPU."""
        draw = Draws("float16")
        arguments = self.attention_arguments(draw, 2, 5)
        arguments |= {"norm_weight": draw(WIDTH, dtype="float32"), "norm_bias": draw(WIDTH)}
        formula = functools.partial(self.attention_formula, np.zeros((1, 1)))
        found, _ = self.assert_matches(self.attention(), formula, arguments, "float16", backend)
        self.assertEqual(self.dtype_of(found["output 0"]), "float16")


class CrossEntropyTest(CrossEntropySuite, TorchOps):
    pass


class LinearCrossEntropyTest(LinearCrossEntropySuite, TorchOps):
    pass


class MhcTest(MhcSuite, TorchOps):
    pass
