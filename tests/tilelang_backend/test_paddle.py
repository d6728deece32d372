"""The op suites on TileLang, with Paddle tensors. TileLang itself needs torch in the same process."""

from tests.support.environment import require

require("paddle")

import paddle  # noqa: E402

from fusedlayers_paddle import FusedBiasDropoutResidualLayerNorm  # noqa: E402
from tests.ops.ada_norm import AdaNormSuite  # noqa: E402
from tests.ops.mhc import MhcSuite  # noqa: E402
from tests.paddlepaddle.op_support import PaddleOps  # noqa: E402
from tests.tilelang_backend.residual_norm import ResidualNormSuite  # noqa: E402


class AdaNormTest(AdaNormSuite, PaddleOps):
    backend = "tilelang"


class MhcTest(MhcSuite, PaddleOps):
    backend = "tilelang"


class ResidualNormTest(ResidualNormSuite, PaddleOps):
    backend = "tilelang"
    seed = staticmethod(paddle.seed)

    def fused(self, x, residual, weight, bias, branch_bias, rate=0.0):
        layer = FusedBiasDropoutResidualLayerNorm(x.shape[-1], rate)
        vars(layer).update(ln_scale=weight, ln_bias=bias, linear_bias=branch_bias)  # hides its parameters
        return layer(x, residual)
