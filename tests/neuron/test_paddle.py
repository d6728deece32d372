"""NKI serves only PyTorch."""

import unittest

from fusedlayers import BackendError, use_backend
from tests.support.environment import require


class PaddleTest(unittest.TestCase):
    def test_is_refused(self):
        require("paddle")
        from tests.paddlepaddle.support import layer_inputs, patched, stock_layer

        with (
            use_backend("nki"),
            self.assertRaisesRegex(BackendError, "nki cannot run attention: .*it serves only PyTorch"),
        ):
            patched(stock_layer())(**layer_inputs())
