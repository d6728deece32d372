"""For tests at the far end of huge tensors. Without a GPU the same code runs on tiny ones."""

import torch

from tests.pytorch.support import DEVICE, TorchTest
from tests.support.environment import DTYPES, ON_GPU
from tests.support.seeds import shifted

TAIL = 2  # the rows or sequences at the far end


def randn(*shape):
    return torch.randn(shape, dtype=getattr(torch, DTYPES[-1]), device=DEVICE)


class FarEnd(TorchTest):
    def setUp(self):
        torch.manual_seed(shifted(0))

    def require(self, gibibytes, elements_before_the_tail):
        if ON_GPU:
            self.assertGreater(elements_before_the_tail, 2**31)
            torch.cuda.empty_cache()
            self.addCleanup(torch.cuda.empty_cache)
            if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
                self.skipTest(f"needs {gibibytes} GiB of free GPU memory")

    def assert_same_but_for_rounding(self, large, small, name=None):
        """The two may take different product kernels. A wrong address would differ by 100%."""
        self.assertLess((large - small).float().norm(), 0.01 * small.float().norm(), name)
