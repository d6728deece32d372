"""The kernels fit Trainium 1's on-chip memory, in fp32, where tiles are largest.

Always on the model, since `nki.simulate` does not check capacity. What is live depends on the rows of one
group and on the length, not on the batch or the number of heads.
"""

import unittest

import numpy as np

from fusedlayers import dispatch
from fusedlayers.backends.nki import limits
from tests.neuron.toolchain import simulator
from tests.support.environment import for_each

SBUF_BUDGET = 160 * 1024  # of a partition's 192 KiB: the compiler keeps some, and needs room to prefetch


def zeros(*shape):
    return np.zeros(shape, np.float32)


class CapacityTest(unittest.TestCase):
    def assert_fits(self, kernel, *arguments):
        with simulator(always_the_model=True) as nki:
            simulation = nki.simulate(dispatch.load_backend("nki").KERNELS[kernel])
            results = simulation(*arguments)
        self.assertFalse(np.any(results), "zeros give zeros, unless something was left unwritten")
        self.assertLessEqual(simulation.cores[0].peak("sbuf"), SBUF_BUDGET)

    @for_each(gte_large=(1024, 1024, 64), widest=(512, limits.MAX_WIDTH, limits.MAX_HEAD_SIZE))
    def test_the_attention_block(self, sizes):
        rows, width, head_size = sizes
        x, vector, table = zeros(rows, width), zeros(width), zeros(rows, head_size)
        linear, norm = (zeros(width, width), vector), (vector, vector, 1e-5, False)
        self.assert_fits("project_qkv", x, *linear * 3, table, table, width // head_size, *norm, True)
        self.assert_fits("project_context", x, x, *linear, *norm, False)
        self.assert_fits("residual_norm", x, vector, x, *norm[:3])
        two_heads = zeros(limits.MAX_LENGTH, 2 * head_size)
        self.assert_fits("attend", *[two_heads] * 3, zeros(1, limits.MAX_LENGTH), limits.MAX_LENGTH, 2)

    @for_each(
        gte_large=(1024, 1024, 4096),
        widest_with_full_groups=(512, limits.MAX_WIDTH, 4096),
        widest=(384, limits.MAX_WIDTH, limits.MAX_FEED_FORWARD),
    )
    def test_the_gated_mlp(self, sizes):
        rows, width, hidden = sizes
        up, vector = (zeros(width, hidden), zeros(hidden)), zeros(width)
        down, norm = (zeros(hidden, width), vector), (vector, vector, 1e-5, False, False)
        self.assert_fits("mlp", zeros(rows, width), *up, *up, *down, "relu", *norm)
