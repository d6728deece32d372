"""The shared op suites, on Triton."""

from tests.ops.ada_norm import AdaNormSuite
from tests.ops.arguments import ArgumentSuite
from tests.ops.blocks import BlockSuite
from tests.ops.cross_entropy import CrossEntropySuite
from tests.ops.linear_cross_entropy import LinearCrossEntropySuite
from tests.ops.mhc import MhcSuite
from tests.paddlepaddle.op_support import PaddleOps


class AdaNormTest(AdaNormSuite, PaddleOps):
    pass


class ArgumentTest(ArgumentSuite, PaddleOps):
    pass


class BlockTest(BlockSuite, PaddleOps):
    pass


class CrossEntropyTest(CrossEntropySuite, PaddleOps):
    pass


class LinearCrossEntropyTest(LinearCrossEntropySuite, PaddleOps):
    pass


class MhcTest(MhcSuite, PaddleOps):
    pass
