"""Slow variants of tests, which run only with FUSEDLAYERS_TEST_THOROUGH=1."""

import os
import unittest

from tests.support.environment import ON_GPU

THOROUGH = os.environ.get("FUSEDLAYERS_TEST_THOROUGH") == "1"
thorough = unittest.skipUnless(THOROUGH, "needs FUSEDLAYERS_TEST_THOROUGH=1")
# For tests that prove their point only on a GPU, but whose code can run at a tiny size anywhere.
on_gpu_or_thorough = unittest.skipUnless(ON_GPU or THOROUGH, "needs a GPU, or FUSEDLAYERS_TEST_THOROUGH=1")


def if_thorough(**variants):
    return variants if THOROUGH else {}
