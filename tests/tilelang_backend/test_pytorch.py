"""The op suites on TileLang, with torch tensors."""

import torch

from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers_torch import bridge
from tests.ops.ada_norm import AdaNormSuite
from tests.ops.mhc import MhcSuite
from tests.pytorch.op_support import TorchOps
from tests.tilelang_backend.residual_norm import ResidualNormSuite


def residual_norm(x, residual, weight, bias, branch_bias, rate=0.0):
    options = ResidualNormOptions(str(residual.dtype).removeprefix("torch."), 1e-5, rate)
    return bridge.run_op(ResidualNorm, options, ResidualNormInputs(x, residual, weight, bias, branch_bias))


class AdaNormTest(AdaNormSuite, TorchOps):
    backend = "tilelang"


class MhcTest(MhcSuite, TorchOps):
    backend = "tilelang"


class ResidualNormTest(ResidualNormSuite, TorchOps):
    backend = "tilelang"
    fused, seed = staticmethod(residual_norm), staticmethod(torch.manual_seed)
