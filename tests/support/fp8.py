"""FP8's accuracy rule for layers, on NumPy arrays. docs/fp8.md states the same for users.

Rounding to three bits magnifies any difference in 16-bit rounding, so after a few products the kernels and
the reference make unrelated errors of one size. Hence the rule compares sizes: against float64, the kernels'
error is at most 1.5 times the reference's, as root mean squares. Single kernels are compared value by value.
"""

import unittest
from unittest import mock

import numpy as np

from fusedlayers.backends.triton.fp8.linear import fp8_refusal
from fusedlayers.encoder import fp8
from fusedlayers.ops.encoder import segment

IN_FP8 = "named; products in FP8"


def assert_accurate_in_fp8(ours, reference, exact):
    error, reference_error = (np.sqrt(np.mean((found - exact) ** 2)) for found in (ours, reference))
    assert error <= 1.5 * reference_error, f"error {error:.3g}, the reference's {reference_error:.3g}"
    assert error >= reference_error / 4, "the error is too small for products in FP8"


def use_fp8_at_any_size(test, chip):
    if refusal := fp8_refusal(chip):
        raise unittest.SkipTest(refusal)
    test.enterContext(mock.patch.object(fp8, "LEAST_WIDTH", 0))
    test.enterContext(mock.patch.object(segment, "least_rows", lambda width: 0))
