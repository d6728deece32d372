"""Launchers have the parameter names and defaults of their Protocols. mypy checks only their types."""

import inspect
import unittest

from fusedlayers.backends.protocols.ada_norm import AdaNormKernels
from fusedlayers.backends.protocols.attention import AttentionKernels
from fusedlayers.backends.protocols.fp8 import Fp8Kernels
from fusedlayers.backends.protocols.loss import LossKernels
from fusedlayers.backends.protocols.matmul import MatmulKernels
from fusedlayers.backends.protocols.mhc import MhcKernels
from fusedlayers.backends.protocols.norm import BlockNormKernels, NormKernels, SumKernels
from fusedlayers.backends.protocols.tokens import TokenKernels
from fusedlayers.dispatch import load_backend
from tests.support.environment import require


def _parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def assert_meets(backend, *protocols):
    for protocol in protocols:
        for name, method in vars(protocol).items():
            if not name.startswith("_"):
                assert _parameters(getattr(backend, name)) == _parameters(method)[1:], name


class OpProtocolTest(unittest.TestCase):
    def test_triton(self):
        require("triton")
        assert_meets(load_backend("triton"), AdaNormKernels, Fp8Kernels, LossKernels, MhcKernels, SumKernels)
        assert_meets(load_backend("triton"), AttentionKernels, MatmulKernels, NormKernels, TokenKernels)
        assert_meets(load_backend("triton"), BlockNormKernels)
