"""The op suites on TileLang, with torch tensors."""

import functools

import numpy as np
import torch

from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers_torch.framework import TORCH
from tests.ops import ada_norm
from tests.ops.ada_norm import AdaNormSuite
from tests.ops.harness import Draws, OpSuite
from tests.ops.mhc import MhcSuite, only
from tests.pytorch.op_support import TorchOps
from tests.support.environment import DTYPES
from tests.tilelang_backend.residual_norm import ResidualNormSuite, arguments, formula


def residual_norm(x, residual, weight, bias, branch_bias, rate=0.0):
    options = ResidualNormOptions(str(residual.dtype).removeprefix("torch."), 1e-5, rate)
    return TORCH.run_op(ResidualNorm, options, ResidualNormInputs(x, residual, weight, bias, branch_bias))


class AdaNormTest(AdaNormSuite, TorchOps):
    backend = "tilelang"


class MhcTest(MhcSuite, TorchOps):
    backend = "tilelang"


class ResidualNormTest(ResidualNormSuite, TorchOps):
    backend = "tilelang"
    fused, seed = staticmethod(residual_norm), staticmethod(torch.manual_seed)

    def test_without_any_vector(self):
        given = arguments(5, 40) | dict.fromkeys(("weight", "bias", "branch_bias"))
        self.assert_matches(self.fused, formula, given)

    def test_16_bits_into_a_float32_residual(self):
        given = arguments(5, 40) | {"x": Draws(DTYPES[-1], seed=1)(5, 40)}
        found, exact = self.assert_matches(self.fused, formula, given, DTYPES[-1])
        np.testing.assert_allclose(self.array(found["output 0"]), exact["output 0"], 1e-5, 1e-5)


class AddressingTest(OpSuite, TorchOps):
    backend = "tilelang"

    def test_a_modulation_that_is_not_aligned(self):
        def offset(function, x, scale, shift):
            return function(x, scale[:, 1:21], shift)

        draw = Draws()
        given = {"x": draw(3, 5, 20), "scale": draw(3, 24), "shift": draw(3, 20)}
        fused = functools.partial(offset, self.functional.ada_layer_norm_zero)
        self.assert_matches(fused, functools.partial(offset, ada_norm.formula), given)

    def test_rows_more_than_2_31_elements_apart(self):
        given = self.tensors(only(ada_norm.arguments((2, 21, 64), dtype="float16")))
        storage = given["x"].new_empty(2**31 + 2**16)  # of which a few pages are touched
        for strides in ((2**31, 64, 1), (64, 2**31 // 160 * 8 + 8, 1)):
            spread = storage.as_strided((2, 21, 64), strides).copy_(given["scale"])
            with self.served_by():
                found = self.functional.ada_layer_norm_zero(**given | {"scale": spread})
                self.assertTrue(torch.equal(found, self.functional.ada_layer_norm_zero(**given)))
