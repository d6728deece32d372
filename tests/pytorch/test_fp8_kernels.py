"""Each FP8 launcher against plain torch that rounds the same way."""

import unittest

import torch
from torch.nn import functional

from benchmarks.fp8_reference import bound_scale, row_scales
from fusedlayers.backends.protocols.common import NO_DROPOUT
from fusedlayers.backends.protocols.fp8 import Bound, Fp8Rows, Fp8Weight, StoredWeights
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.protocols.norm import NormWeights, Residual
from fusedlayers.backends.triton import backend as kernels
from fusedlayers_torch.host import host_for
from tests.pytorch.support import DEVICE, random_tensor
from tests.pytorch.test_matmul_kernels import EPS, Case
from tests.support.environment import ON_GPU, for_each
from tests.support.fp8 import use_fp8_at_any_size

E4M3 = torch.float8_e4m3fn
CASES = {
    "dense": Case(70, 48, 144),
    "tma_live": Case(300, 144, 48, "float16", live=131, route="hopper"),
    **({"large": Case(5000, 768, 3072, live=4321), "long_sum": Case(700, 5120, 272)} if ON_GPU else {}),
}
each_case = for_each(**CASES)


def spread(x):
    """Rows of sizes from 2^-8 to 2^12, as no one scale would suit."""
    return x * 2.0 ** (torch.arange(len(x), device=DEVICE) % 21 - 8)[:, None].to(x.dtype)


def vector(size, seed, dtype="float32"):
    return random_tensor(size, dtype=dtype, seed=seed)


def in_e4m3(x):
    scales = row_scales(x.float())
    return (x / scales).to(E4M3), scales[:, 0]


class Fp8KernelTest(unittest.TestCase):
    def setUp(self):
        use_fp8_at_any_size(self, host_for(torch.empty(0, device=DEVICE).device).chip)

    def assert_rounds(self, values, exact, slack):
        """`values` must be E4M3's nearest to some number within `slack` of `exact`."""
        lowest, highest = ((exact + side).float().to(E4M3).float() for side in (-slack, slack))
        self.assertTrue(((lowest <= values.float()) & (values.float() <= highest)).all())

    def assert_scaled_rows(self, values, scales, exact, slack=1e-5):
        """`slack` is a share of each row's largest value."""
        values, scales = values[: len(exact)], scales[: len(exact), None].double()
        torch.testing.assert_close(scales, row_scales(exact), rtol=slack, atol=0)
        self.assert_rounds(values, exact / scales, 448 * slack)

    def test_rounding_is_torchs_for_every_float16(self):
        x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).view(-1, 1024)
        x = torch.cat([x.where(x.abs() <= 448, 0), torch.full_like(x[:, :16], 448)], 1)
        values, scales = Case(*x.shape, 0).run(
            lambda plan, rows, x: kernels.norm_to_fp8(plan, rows, x, None)[:2], x
        )
        self.assertEqual(scales.unique().tolist(), [1.0])
        self.assertTrue(torch.equal(values.view(torch.uint8), x.to(E4M3).view(torch.uint8)))

    @each_case
    def test_norm(self, case):
        x, skip = case.matrix(case.width, 1), case.matrix(case.width, 2)
        gain, shift = 1000 * vector(case.width, 3, case.dtype), vector(case.width, 4, case.dtype)

        def program(plan, rows, x, skip, gain, shift):
            norm, out = NormWeights(gain, shift, EPS, False), plan.empty(x.shape, x.dtype)
            return *kernels.norm_to_fp8(plan, rows, x, norm, Residual(skip, None, NO_DROPOUT), out)[:2], out

        values, scales, out = case.run(program, x, skip, gain, shift)

        def formula(x, skip, gain, shift):
            return [functional.layer_norm(x + skip, [case.width], gain, shift, EPS)]

        (exact,) = formula(x[: case.used].double(), skip[: case.used].double(), gain.double(), shift.double())
        self.assert_scaled_rows(values, scales, exact)
        case.check([out], formula, x, skip, gain, shift)

    @for_each(gated=(True, False), gate_first=(True, True), plain=(False, False))
    def test_activation(self, form):
        case, (gated, gate_first) = CASES["tma_live"], form
        projected, activation = 30 * case.matrix(96, 1), Activation("silu", gated, NO_DROPOUT, gate_first)
        found = case.run(
            lambda plan, rows, x: kernels.activation_to_fp8(plan, rows, x, activation)[:2], projected
        )
        used = projected[: case.used].double()
        gate, up = used.chunk(2, 1)[:: 1 if gate_first else -1] if gated else (used, 1)
        self.assert_scaled_rows(*found, functional.silu(gate) * up, 2e-3 if ON_GPU else 1e-5)  # tanh.approx

    @for_each(torch_layout=True, paddle_layout=False)
    def test_weights(self, out_first):
        width, hidden, dtype = 48, 8208 if ON_GPU else 528, CASES["dense"].dtype
        shapes = (32, width), (16, width), (16, width), (width, hidden)
        weights = [spread(random_tensor(*shape, dtype=dtype, seed=seed)) for seed, shape in enumerate(shapes)]
        weights[0][3] = 0
        biases = [vector(32, 5, dtype), None, vector(16, 6, dtype), None]
        gain, shift = vector(width, 7), vector(width, 8)

        def program(plan, rows, gain, shift, *slots):
            stored = (
                StoredWeights(slots[:3], slots[4:7], out_first),
                StoredWeights(slots[3:4], [None], out_first),
            )
            first, last = kernels.weights_to_fp8(
                plan, *stored, NormWeights(gain, shift, EPS, False, True), 48
            )
            return *first[:3], first.bound.parts, *last[:2]

        stored = [weight if out_first else weight.T.contiguous() for weight in weights]
        values, scales, bias, bound, *last = CASES["dense"].run(program, gain, shift, *stored, *biases)
        self.assert_scaled_rows(values, scales, torch.cat(weights[:3]).double())
        self.assert_scaled_rows(*last, weights[3].double())
        self.assertTrue(torch.equal(bias, torch.cat([biases[0], 0 * biases[2], biases[2]]).float()))
        value = weights[2].float()
        limits = width**0.5 * (value * (1 + gain)).norm(dim=1) + value.abs() @ shift.abs() + biases[2].abs()
        torch.testing.assert_close(bound.max(), limits.max())

    def product(self, case, x, x_scales, bound, first_bounded=0, activation=None, addend=None):
        """The result, the exact product of the same operands, and the error that the sum may have."""
        weight, scales = in_e4m3(case.weight(case.hidden, case.width) * vector(case.hidden, 3)[:, None])
        bias = vector(case.hidden, 4)

        def program(plan, rows, x, x_scales, weight, scales, bias, parts, addend):
            bound = parts and Bound(parts, first_bounded)
            operand = Fp8Rows(x, x_scales, None if x_scales else bound)
            weight = Fp8Weight(weight, scales, bias, x_scales and bound)
            if activation:
                return kernels.fp8_activated_linear(plan, rows, operand, weight, activation)[:1]
            return [kernels.fp8_linear(plan, rows, operand, weight, plan.dtypes[case.dtype], addend)]

        parts = None
        if bound:  # whose scale is `bound`
            parts = torch.zeros(700, device=DEVICE).index_fill(
                0, torch.tensor(600, device=DEVICE), 300 * bound
            )
        (found,) = case.run(program, x, x_scales, weight, scales, bias, parts, addend)
        left = (x.double() * (bound if x_scales is None else x_scales[:, None]))[: case.used]
        right = (weight.double() * scales[:, None]).T
        # FP8 tensor cores keep about 14 bits of their sum.
        slack = (left.abs() @ right.abs() + bias.abs()) * (2**-10 if ON_GPU else 2**-20)
        return found[: case.used], left @ right + bias, slack

    def assert_near(self, found, exact, slack):
        resolution = torch.finfo(found.dtype)
        allowed = slack + resolution.eps * (exact.abs() + resolution.tiny)
        self.assertLessEqual(((found - exact).abs() / allowed).max().item(), 1)

    @each_case
    def test_product_with_row_scales_and_scaled_values(self, case):
        x, scales = in_e4m3(spread(case.matrix(case.width, 1, "float32")) / 4)
        found, exact, slack = self.product(case, x, scales, 64.0, first_bounded=32)
        units = torch.where(torch.arange(case.hidden, device=DEVICE) < 32, 1, 64)
        self.assert_near(found, exact / units, slack / units)

    @each_case
    def test_product_of_a_bounded_operand(self, case):
        self.assert_near(*self.product(case, case.matrix(case.width, 1).to(E4M3), None, 0.25))

    @each_case
    def test_product_with_a_residual(self, case):
        x, addend = case.matrix(case.width, 1).to(E4M3), case.matrix(case.hidden, 2)
        found, exact, slack = self.product(case, x, None, 0.25, addend=addend)
        self.assert_near(found, exact + addend[: case.used], slack)

    @each_case
    def test_activated_product(self, case):
        x, scales = in_e4m3(100 * case.matrix(case.width, 1))
        found, exact, slack = self.product(
            case, x, scales, 8.0, activation=Activation("gelu", False, NO_DROPOUT)
        )
        approximation = 3e-5 + exact.abs() * (5e-4 if ON_GPU else 1e-6)  # the fit, and tanh.approx
        self.assert_rounds(found, functional.gelu(exact) / 8, (1.2 * slack + approximation) / 8)

    def test_the_input_that_comes_closest_to_the_bound_is_not_clipped(self):
        case = Case(48, 48, 48)
        weight, gain = case.weight(48, 48), 900 * vector(48, 1)
        x, relu = weight.float() * gain, Activation("relu", False, NO_DROPOUT)  # row i lies along channel i

        def program(plan, rows, x, weight, gain):
            norm, stored = NormWeights(gain, None, EPS, True), StoredWeights([weight], [None], True)
            first, _ = kernels.weights_to_fp8(plan, stored, stored, norm, 0)
            return kernels.fp8_activated_linear(
                plan, rows, kernels.norm_to_fp8(plan, rows, x, norm), first, relu
            )[:1]

        found = case.run(program, x, weight, gain)[0].float()
        exact = functional.rms_norm(x, [48], gain, EPS) @ weight.float().T
        self.assertGreater(exact.max(), 5000)
        self.assertTrue(448 / 3 < found.max() < 448)
        scale = bound_scale(weight.float(), None, gain, None)
        torch.testing.assert_close(found.diagonal() * scale, exact.diagonal(), rtol=0.1, atol=0)
