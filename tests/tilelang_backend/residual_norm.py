"""Residual + norm with bias and dropout, for a framework that supplies `fused` and `seed`."""

import functools

import numpy as np

from tests.ops.harness import Draws, Given, OpSuite
from tests.ops.mhc import only
from tests.support.environment import DTYPES, ON_GPU, for_each, for_each_dtype
from tests.support.seeds import shifted

SHAPES = ((1024, 4096), (1025, 3000), (2, 2100, 768)) if ON_GPU else ((7, 3000), (3, 23, 40))


def formula(x, residual, weight, bias, branch_bias, kept=1.0):
    summed = residual + (x if branch_bias is None else x + branch_bias) * kept
    centred = summed - summed.mean(-1, keepdim=True)
    normalized = centred / ((centred**2).mean(-1, keepdim=True) + 1e-5).sqrt()
    return normalized if weight is None else normalized * weight + bias


def arguments(*shape, dtype="float32", parameter_dtype=None):
    draw = Draws(dtype)
    vectors = {name: draw(shape[-1], dtype=parameter_dtype) for name in ("weight", "bias", "branch_bias")}
    return {"x": draw(*shape), "residual": draw(*shape, mean=0.5, scale=2.0), **vectors}


class ResidualNormSuite(OpSuite):
    def dropped(self, rate, seed=3):
        def call(**tensors):
            self.seed(shifted(seed))
            return self.fused(**tensors, rate=rate)

        return call

    def mask(self, shape, rate, seed=3, backend=None):
        """Which elements are kept. With no residual, forward normalizes the mask itself."""
        given = arguments(*shape) | {"x": Given(np.ones(shape), "float32")}
        for name, value in {"residual": 0, "weight": 1, "bias": 0, "branch_bias": 0}.items():
            given[name].values[...] = value
        with self.served_by(backend):
            return self.array(self.dropped(rate, seed)(**self.tensors(given))) > 0

    @for_each_dtype
    def test_parity(self, dtype):
        for shape in SHAPES:
            with self.subTest(shape):
                self.assert_matches(self.fused, formula, arguments(*shape, dtype=dtype), dtype)

    def test_an_odd_width_without_a_branch_bias(self):
        self.assert_matches(self.fused, formula, arguments(70, 21) | {"branch_bias": None})

    @for_each(x=("x",), vectors=("weight", "branch_bias"), nothing=())
    def test_with_gradients_for(self, wanted):
        self.assert_matches(self.fused, formula, only(arguments(5, 40), *wanted))

    def test_no_rows(self):
        with self.served_by():
            found = self.arrays(self.results(self.fused, arguments(0, 40)))
        self.assertEqual(found["output 0"].shape, (0, 40))
        np.testing.assert_array_equal(found["weight"], np.zeros(40))

    @for_each(narrow=((70, 40), "float32"), wide=((7, 3000), DTYPES[-1]))
    def test_backward_drops_what_forward_did(self, case):
        shape, dtype = case
        kept = Given(self.mask(shape, 0.25) / 0.75, "float64", trainable=False)

        def plain(x, **more):
            return formula(x, **more, kept=self.tensors({"kept": kept}, self.dtype_of(x))["kept"])

        self.assert_matches(self.dropped(0.25), plain, arguments(*shape, dtype=dtype), dtype)

    def test_dropout_follows_the_seed_and_the_rate(self):
        mask = functools.partial(self.mask, (70, 3000), 0.25)
        np.testing.assert_array_equal(mask(), mask())
        self.assertAlmostEqual(mask().mean(), 0.75, delta=0.005)
        self.assertAlmostEqual((mask() & mask(seed=4)).mean(), 0.75**2, delta=0.005)

    @for_each(narrow=(70, 40), wide=(3, 3000))
    def test_the_mask_is_that_of_the_triton_kernels(self, shape):
        np.testing.assert_array_equal(self.mask(shape, 0.25), self.mask(shape, 0.25, backend="triton"))

    def test_a_rate_of_one_leaves_the_residual(self):
        self.assert_matches(self.dropped(1.0), functools.partial(formula, kept=0.0), arguments(5, 40))
