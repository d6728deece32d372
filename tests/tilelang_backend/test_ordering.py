"""From sm_90 on, a kernel such as cuBLAS's may let the next one start before it has written its result."""

import unittest

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

from fusedlayers import use_backend
from tests.ops import ada_norm
from tests.ops.harness import OpSuite
from tests.pytorch.op_support import TorchOps
from tests.support.environment import ON_GPU


@triton.jit
def late_copy(source, target, size: tl.constexpr):
    gdc_launch_dependents()
    start = globaltimer()
    now = start
    while now - start < 50_000_000:  # nanoseconds
        now = globaltimer()
    tl.store(target + tl.arange(0, size), tl.load(source + tl.arange(0, size)))


@unittest.skipUnless(ON_GPU and torch.cuda.get_device_capability() >= (9, 0), "needs sm_90 or later")
class OrderingTest(OpSuite, TorchOps):
    backend = "tilelang"

    def test_a_kernel_waits_for_the_one_that_writes_its_input(self):
        given = self.tensors(ada_norm.arguments((2, 8, 64), (2, 64)))
        with use_backend(self.backend), torch.no_grad():  # `served_by` would launch a fill in between
            expected = self.functional.ada_layer_norm_zero(**given)
            x = torch.zeros_like(given["x"])
            late_copy[(1,)](given["x"], x, x.numel())
            found = self.functional.ada_layer_norm_zero(**given | {"x": x})
        self.assertTrue(torch.equal(found, expected))
