import unittest

from tests.support.environment import ON_GPU, require

require("paddle")

import paddle  # noqa: E402

if ON_GPU and not paddle.get_device().startswith("gpu"):
    raise unittest.SkipTest("Paddle has no GPU and the interpreter is off; run with TRITON_INTERPRET=1")
paddle.set_device("gpu" if ON_GPU else "cpu")
