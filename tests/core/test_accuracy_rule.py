"""The accuracy rule passes sound rounding, and rejects the mistakes that it is there to find."""

import unittest

import numpy as np

from tests.support.accuracy import assert_accurate, ulp
from tests.support.environment import for_each
from tests.support.seeds import rng

BITS = {"float64": 53, "float32": 24, "tf32": 11, "float16": 11, "bfloat16": 8}  # significant ones
each_dtype = for_each(float32="float32", float16="float16", bfloat16="bfloat16")
each_size = for_each(small=(4, 8), base=(64, 768))


def rounded(values, dtype):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 2 ** BITS[dtype]) / 2 ** BITS[dtype], exponent)


def tf32_product(left, right):
    return rounded(left, "tf32") @ rounded(right, "tf32")


def three_tf32_products(left, right):
    left_rest, right_rest = left - rounded(left, "tf32"), right - rounded(right, "tf32")
    return tf32_product(left_rest, right) + tf32_product(left, right_rest) + tf32_product(left, right)


def sequential_product(left, right):
    return sum(column[:, None] * row for column, row in zip(left.T, right, strict=True))


def judge(dtype, size=(16, 32), **changes):
    """Applies the rule to one head of attention and its output projection, computed with `changes`."""
    (length, width), generator = size, rng(0)
    shapes = [(length, width)] * 3 + [(width, width), (width,)]
    scales = (1, 1, 1, width**-0.5, 0.3)
    given = [
        rounded(generator.normal(0, scale, shape), dtype) for shape, scale in zip(shapes, scales, strict=True)
    ]

    def block(dtype, product=np.matmul, has_bias=True, scale_factor=1):
        q, k, v, weight, bias = (x.astype("float64" if dtype == "float64" else "float32") for x in given)
        shares = np.exp(q @ k.T * (scale_factor * width**-0.5))
        context = rounded(shares / shares.sum(1, keepdims=True) @ v, dtype)
        return {"output": rounded(product(context, weight) + has_bias * bias, dtype).astype("float64")}

    assert_accurate(block(dtype, **changes), block(dtype), block("float64"), dtype)


class AccuracyRuleTest(unittest.TestCase):
    def assert_rejected(self, check, *arguments, **changes):
        self.assertRaisesRegex(AssertionError, "output: error", check, *arguments, **changes)

    @each_dtype
    def test_another_order_of_summation_passes(self, dtype):
        judge(dtype, product=sequential_product)

    @each_size
    def test_three_tf32_products_pass_in_fp32(self, size):
        judge("float32", size, product=three_tf32_products)

    @each_size
    def test_one_tf32_product_is_rejected_in_fp32(self, size):
        self.assert_rejected(judge, "float32", size, product=tf32_product)

    @each_dtype
    def test_a_dropped_bias_is_rejected(self, dtype):
        self.assert_rejected(judge, dtype, has_bias=False)

    @for_each(float32=("float32", 1.0001), float16=("float16", 1.03), bfloat16=("bfloat16", 2**0.5))
    def test_a_wrong_scale_is_rejected(self, variant):
        self.assert_rejected(judge, variant[0], scale_factor=variant[1])

    @each_dtype
    def test_the_bound(self, dtype):
        def off_by(ulps):
            return {"output": np.array([-3.0, 0.5 + ulps * ulp(3.0, dtype)])}

        self.assertEqual(ulp(3.0, dtype), 2.0 ** (2 - BITS[dtype]))
        bound = 2 * 5 + (32 if dtype == "float32" else 4)
        assert_accurate(off_by(bound), off_by(5), off_by(0), dtype)
        for ulps in (bound + 0.5, np.nan):
            self.assert_rejected(assert_accurate, off_by(ulps), off_by(5), off_by(0), dtype)
