"""The shared op suites, on Triton."""

from tests.ops.ada_norm import AdaNormSuite
from tests.ops.arguments import ArgumentSuite
from tests.ops.blocks import BlockSuite
from tests.ops.cross_entropy import CrossEntropySuite
from tests.ops.linear_cross_entropy import LinearCrossEntropySuite
from tests.ops.mhc import MhcSuite
from tests.pytorch.op_support import TorchOps


class AdaNormTest(AdaNormSuite, TorchOps):
    pass


class ArgumentTest(ArgumentSuite, TorchOps):
    pass


class BlockTest(BlockSuite, TorchOps):
    pass


class CrossEntropyTest(CrossEntropySuite, TorchOps):
    pass


class LinearCrossEntropyTest(LinearCrossEntropySuite, TorchOps):
    pass


class MhcTest(MhcSuite, TorchOps):
    pass
