"""The launchers of products, norms and partial sums, against float64."""

import functools
import itertools
import unittest
from typing import NamedTuple

import torch
from torch.nn import functional

from fusedlayers.backends.protocols.common import NO_DROPOUT, ROW_TILE, Dropout, Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.protocols.norm import NormWeights, Residual, Sums
from fusedlayers.backends.triton import backend as kernels
from fusedlayers.backends.triton.launch import allows_own_ordering
from fusedlayers_torch.host import host_for
from tests.pytorch.support import DEVICE, poisoned_buffers, random_tensor
from tests.support.accuracy import assert_accurate
from tests.support.bounds import checked_addresses
from tests.support.cases import kernel_route
from tests.support.environment import DTYPES, ON_GPU, for_each, needs_gpu
from tests.support.execute import execute

EPS, RATE = 1e-5, 0.25
HALF = DTYPES[-1]
SEED = torch.tensor([5, 7], dtype=torch.int32, device=DEVICE)


def run(program, *inputs):
    """The results of `program(plan, *slots)`, with poisoned buffers and checked addresses."""
    with poisoned_buffers(), checked_addresses():
        return execute(host_for(SEED.device), lambda plan, slots: program(plan, *slots), inputs)


class Case(NamedTuple):
    total: int
    width: int
    hidden: int
    dtype: str = HALF
    live: int | None = None
    packed: bool = False
    route: str = ""

    @property
    def used(self):
        return self.total if self.live is None else self.live

    def matrix(self, columns, seed, dtype=None):
        """Rows that are not in use hold NaN."""
        matrix = random_tensor(self.total, columns, dtype=dtype or self.dtype, seed=seed)
        matrix[self.used :] = float("nan")
        return matrix

    def weight(self, *shape):
        return random_tensor(*shape, dtype=self.dtype, seed=9) / shape[-1] ** 0.5

    def run(self, program, *inputs):
        """`program` takes the `Rows` after the planner."""

        def with_rows(plan, live, *slots):
            return program(
                plan, Rows(self.total, self.packed or bool(live), live and self.total, live), *slots
            )

        with kernel_route(self.route):
            return run(with_rows, None if self.live is None else SEED.new_tensor([self.live]), *inputs)

    def scales(self, columns, site):
        """What dropout multiplies by, which is the same in every kernel."""

        def program(plan, ones, zeros, seed):
            out, residual = (
                plan.empty(ones.shape, ones.dtype),
                Residual(zeros, None, Dropout(RATE, seed, site)),
            )
            kernels.norm_forward(plan, Rows(self.used), ones, out, None, residual)
            return [out]

        ones = torch.ones(self.used, columns, device=DEVICE)
        return (run(program, ones, 0 * ones, SEED)[0] != 0) / (1 - RATE)

    def check(self, found, formula, *inputs):
        """`formula` takes the rows in use, and returns a tensor for each of `found`."""

        def in_use(tensor):
            return tensor[: self.used] if tensor.shape[0] == self.total else tensor

        def arrays(tensors):
            return {str(i): t.detach().double().cpu().numpy() for i, t in enumerate(tensors) if t.numel()}

        stock = formula(*[in_use(tensor).clone().requires_grad_() for tensor in inputs])
        exact = formula(*[in_use(tensor).double().requires_grad_() for tensor in inputs])
        assert_accurate(arrays(map(in_use, found)), arrays(stock), arrays(exact), self.dtype)


CASES = {
    "small": Case(70, 24, 40),
    "float32_blas": Case(70, 24, 40, "float32"),
    "small_live": Case(300, 24, 40, live=ROW_TILE),
    "float32_live": Case(300, 21, 70, "float32", live=ROW_TILE),
    "tma_live": Case(300, 24, 136, live=ROW_TILE, route="hopper"),
    "tma_all_live": Case(150, 24, 40, live=150, route="hopper"),
    "tma_none_live": Case(150, 24, 40, live=0, route="hopper"),
    "odd_packed": Case(150, 21, 35, packed=True, route="hopper"),
    "generic_live": Case(300, 24, 40, live=ROW_TILE, route="generic"),
}
if ON_GPU:
    CASES |= {
        "tiny": Case(200, 768, 3072),
        "medium": Case(4001, 768, 3072),
        "large": Case(16001, 768, 3072),
        "large_packed": Case(16001, 768, 3072, packed=True),
        "medium_live": Case(4001, 384, 1536, live=9 * ROW_TILE),
        "large_live": Case(32768, 768, 3072, live=101 * ROW_TILE),
        "large_odd_live": Case(8192, 250, 1001, live=33 * ROW_TILE),
        "large_float32_live": Case(8192, 384, 1536, "float32", live=33 * ROW_TILE),
    }
for_each_case = for_each(**CASES)


class ProductTest(unittest.TestCase):
    @for_each_case
    def test_plain_products(self, case):
        def program(plan, rows, x, weight, bias, grad, total):
            return [
                kernels.linear(plan, rows, x, weight, True, bias),
                kernels.linear_added_to(plan, rows, total, grad, weight, False),
                kernels.weight_gradient(plan, rows, grad, x, x.dtype),
            ]

        def formula(x, weight, bias, grad, total):
            return functional.linear(x, weight, bias), total + grad @ weight, grad.T @ x

        weights = case.weight(case.hidden, case.width), case.weight(case.hidden)
        inputs = case.matrix(case.width, 1), *weights, case.matrix(case.hidden, 2), case.matrix(case.width, 3)
        case.check(case.run(program, *[tensor.clone() for tensor in inputs]), formula, *inputs)

    @for_each(**{name: case for name, case in CASES.items() if case.live and case.dtype == HALF})
    def test_a_float32_total(self, case):
        def program(plan, rows, total, x, weight):
            return [kernels.linear_added_to(plan, rows, total, x, weight, True)]

        total = case.matrix(case.width, 1, "float32")
        inputs = case.matrix(case.hidden, 2), case.weight(case.width, case.hidden)
        found = case.run(program, total.clone(), *inputs)
        self.assertEqual(found[0].dtype, torch.float32)
        case.check(found, lambda total, x, weight: [total + x @ weight.T], total, *inputs)

    def check_activation(self, case, gated):
        columns, scales = case.hidden * (1 + gated), case.scales(case.hidden, site=6)

        def program(plan, rows, seed, x, weight, bias, grad, out_weight):
            activation = Activation("gelu", gated, Dropout(RATE, seed, 6))
            hidden, projected = kernels.activated_linear(plan, rows, x, weight, True, bias, activation, True)
            grad, again, partials = kernels.activated_linear_backward(
                plan, rows, grad, out_weight, False, projected, activation, True, True
            )
            return [hidden, again, projected, grad, *kernels.finish_sums(plan, partials, [bias], [columns])]

        def formula(x, weight, bias, grad, out_weight):
            projected = functional.linear(x, weight, bias)
            hidden = functional.gelu(projected[:, -case.hidden :]) * scales.to(x.dtype)
            hidden = hidden * projected[:, : case.hidden] if gated else hidden
            return (
                hidden,
                hidden,
                projected,
                *torch.autograd.grad(hidden, (projected, bias), grad @ out_weight),
            )

        forward = case.matrix(case.width, 1), case.weight(columns, case.width), case.weight(columns)
        inputs = *forward, case.matrix(case.width, 2), case.weight(case.width, case.hidden)
        case.check(case.run(program, SEED, *inputs), formula, *inputs)

    @for_each_case
    def test_activation(self, case):
        self.check_activation(case, gated=False)

    @for_each(**{name: case for name, case in CASES.items() if name in ("small", "tma_live", "large_live")})
    def test_gated_activation(self, case):
        self.check_activation(case, gated=True)

    def test_sites_draw_different_masks(self):
        first, second = (CASES["small"].scales(200, site) != 0 for site in (0, 1))
        self.assertAlmostEqual((first & second).float().mean().item(), (1 - RATE) ** 2, delta=0.02)


class NormTest(unittest.TestCase):
    @for_each(**{name: case for name, case in CASES.items() if not case.route or case.live == 0})
    def test_forward_and_backward(self, case):
        width, scales = case.width, case.scales(case.width, site=3)

        def program(plan, rows, seed, x, skip, grad, grad_skip, *vectors):
            weight, bias, branch_bias = vectors
            norm, dropout = NormWeights(weight, bias, EPS, False), Dropout(RATE, seed, 3)
            out, grad_summed, grad_branch = (plan.empty(x.shape, x.dtype) for _ in range(3))
            saved = {
                "summed": plan.empty(x.shape, x.dtype),
                "stats": plan.empty((case.total, 2), plan.float32),
            }
            kernels.norm_forward(plan, rows, x, out, norm, Residual(skip, branch_bias, dropout), **saved)
            grads = {"grad_skip": grad_skip, "grad_summed": grad_summed, "grad_branch": grad_branch}
            partials = kernels.norm_backward(plan, rows, grad, norm, dropout, True, **saved, **grads)
            return [out, grad_branch, grad_summed, *kernels.finish_sums(plan, partials, vectors, [width] * 3)]

        def formula(x, skip, grad, grad_skip, *vectors):
            weight, bias, branch_bias = vectors
            summed = skip + (x + branch_bias) * scales.to(x.dtype)
            out = functional.layer_norm(summed, (width,), weight, bias, EPS)
            return out, *torch.autograd.grad((out, summed), (x, skip, *vectors), (grad, grad_skip))

        inputs = [case.matrix(width, seed) for seed in range(4)]
        inputs += [random_tensor(width, dtype=case.dtype, seed=seed) for seed in range(4, 7)]
        case.check(case.run(program, SEED, *inputs), formula, *inputs)

    def test_an_rms_norm_with_a_second_output(self):
        case = CASES["float32_live"]

        def program(plan, rows, x, weight):
            out, second = plan.empty(x.shape, x.dtype), plan.empty(x.shape, plan.dtypes[HALF])
            kernels.norm_forward(plan, rows, x, out, NormWeights(weight, None, EPS, True), second_out=second)
            return [out, second]

        inputs = case.matrix(case.width, 1), random_tensor(case.width)
        out, second = case.run(program, *inputs)
        case.check([out], lambda x, weight: [functional.rms_norm(x, weight.shape, weight, EPS)], *inputs)
        self.assertTrue(torch.equal(second[: case.used], out[: case.used].to(second.dtype)))

    def test_only_the_bias_gradient_of_a_branch(self):
        case = CASES["float32_live"]

        def program(plan, rows, grad):
            partials = kernels.norm_backward(plan, rows, grad, None, NO_DROPOUT, True)
            return kernels.finish_sums(plan, partials, [None, None, grad], [case.width] * 3)[2:]

        grad = case.matrix(case.width, 1)
        case.check(case.run(program, grad), lambda grad: [grad.sum(0)], grad)


@needs_gpu
class NormedProductTest(unittest.TestCase):
    """The product whose epilogue applies the norm."""

    def program(self, plan, rows, seed, x, skip, weight, *vectors, rate=0.0, rms=False, transposed=True):
        """Three launches, so that each mark replaces the other."""
        if not allows_own_ordering(plan):
            self.skipTest("it needs Hopper, and a release of Triton with which it has been run")
        branch_bias, scale, shift = (None, vectors[1], None) if rms else vectors
        norm, found = NormWeights(scale, shift, EPS, rms, unit_offset=rms), []
        for launch in range(3):
            summed = plan.empty(skip.shape, skip.dtype) if launch else None
            stats = plan.empty((rows.total, 2), plan.float32) if launch == 2 else None
            residual = Residual(skip, branch_bias, Dropout(rate, seed if rate else None, 3))
            skip = kernels.normed_linear(plan, rows, x, weight, transposed, norm, residual, summed, stats)
            found.append(skip)
        return [*found, summed, stats]

    def inputs(self, case):
        vectors = [random_tensor(case.width, dtype=case.dtype, seed=seed) for seed in range(4, 7)]
        skip = case.matrix(case.width, 2) + 3 * vectors[0]
        return [case.matrix(case.hidden, 1), skip, case.weight(case.width, case.hidden), *vectors]

    @for_each(
        base=(Case(9001, 768, 3072), {}),
        dropout=(Case(4001, 768, 768, "float16", packed=True), {"rate": RATE}),
        live=(Case(9001, 384, 200, live=4003), {}),
        one_live=(Case(9001, 384, 200, live=1), {}),
        one_tile=(Case(40000, 128, 72), {"transposed": False}),
        nine_tiles=(Case(5000, 1152, 136), {"rms": True}),
        widest=(Case(3000, 2048, 136), {}),
    )
    def test_is_accurate_and_repeats(self, variant):
        case, options = variant[0]._replace(route="hopper"), variant[1]
        scales = case.scales(case.width, site=3) if "rate" in options else torch.ones(())

        def formula(x, skip, weight, branch_bias, scale, shift):
            found = []
            for _ in range(3):
                if "rms" in options:
                    summed = skip + x @ weight.T
                    skip, mean = functional.rms_norm(summed, scale.shape, 1 + scale, EPS), 0 * summed[:, 0]
                else:
                    summed = skip + functional.linear(x, weight, branch_bias) * scales.to(x.dtype)
                    skip, mean = functional.layer_norm(summed, scale.shape, scale, shift, EPS), summed.mean(1)
                found.append(skip)
            return *found, summed, mean, ((summed - mean[:, None]).square().mean(1) + EPS).rsqrt()

        inputs = self.inputs(case)
        stored = [
            *inputs[:2],
            inputs[2].T.contiguous() if "transposed" in options else inputs[2],
            *inputs[3:],
        ]
        found, again = (case.run(functools.partial(self.program, **options), SEED, *stored) for _ in range(2))
        case.check([*found[:4], *found[4].T], formula, *inputs)
        for first, second in zip(found, again, strict=True):
            self.assertTrue(torch.equal(first[: case.used], second[: case.used]))

    def test_launches_on_many_streams_share_the_chip(self):
        case = Case(3000, 2048, 136, route="hopper")
        inputs, found = self.inputs(case), []
        expected = case.run(self.program, SEED, *inputs)[2]
        torch.cuda.synchronize()
        gate = torch.cuda.Stream()
        with torch.cuda.stream(gate):
            torch.cuda._sleep(10**9)  # so that all are queued before any starts
        for index in range(12):
            with torch.cuda.stream(torch.cuda.Stream(priority=-(index % 3))):
                torch.cuda.current_stream().wait_stream(gate)
                found.append(case.run(self.program, SEED, *inputs)[2])
        torch.cuda.synchronize()
        self.assertTrue(all(torch.equal(out, expected) for out in found))


def whole_numbers(*shape):
    """Their sums are exact in any order, and in 16 bits."""
    return random_tensor(*shape).round()


class SumTest(unittest.TestCase):
    @for_each(equal=(32, 32, 32), unequal=(40, 7, 21), two=(5, 30))
    def test_vectors_side_by_side(self, widths):
        partials, like = whole_numbers(300, sum(widths)), random_tensor(1, dtype=HALF)

        def program(plan, partials, like):
            return kernels.finish_sums(plan, partials, [None, like, partials][-len(widths) :], widths)

        *_, half, single = run(program, partials, like)
        *_, expected_half, expected_single = partials.sum(0).split(widths)
        torch.testing.assert_close(half, expected_half.to(like.dtype), rtol=0, atol=0)
        torch.testing.assert_close(single, expected_single, rtol=0, atol=0)

    def test_two_matrices_in_one_launch(self):
        one, other = whole_numbers(300, 68), whole_numbers(7, 35)

        def program(plan, one, other):
            return kernels.finish_two_sums(
                plan, Sums(one, [one, None, one], [40, 7, 21]), Sums(other, [other] * 2, [5, 30])
            )

        expected = [*one.sum(0).split([40, 7, 21]), *other.sum(0).split([5, 30])]
        expected[1] = None
        torch.testing.assert_close(run(program, one, other), expected, rtol=0, atol=0)

    @for_each(scalar=(), short=(3,), vector=(70,), matrix=(5, 1, 70))
    def test_arrays(self, shape):
        partials = whole_numbers(270, *shape)
        (total,) = run(lambda plan, *slots: [kernels.sum_partials(plan, *slots)], partials, partials[0])
        torch.testing.assert_close(total, partials.sum(0), rtol=0, atol=0)


class CopyTest(unittest.TestCase):
    @for_each(equal=(24, 24, 24), unequal=(70, 9, 16), two=(8, 70), one=(9,))
    def test_joining(self, lengths):
        for axis, with_biases in itertools.product((0, 1), (True, False)):
            shapes = [(33, length) if axis else (length, 33) for length in lengths]
            weights = [random_tensor(*shape, seed=seed) for seed, shape in enumerate(shapes)]
            biases = [None if i == 1 else random_tensor(length, seed=i) for i, length in enumerate(lengths)]

            def program(plan, *slots, axis=axis):
                count = len(lengths)
                return kernels.join_parts(plan, slots[:count], slots[count:], axis, plan.dtypes[HALF])

            weight, bias, _ = run(program, *weights, *biases * with_biases)
            self.assertTrue(torch.equal(weight, torch.cat(weights, axis).to(getattr(torch, HALF))))
            if with_biases:
                parts = [
                    weight.new_zeros(n) if b is None else b for b, n in zip(biases, lengths, strict=True)
                ]
                self.assertTrue(torch.equal(bias, torch.cat(parts).to(weight.dtype)))
            else:
                self.assertIsNone(bias)

    @for_each(smaller=(3, 5), larger=(70, 61))
    def test_casting_the_last_weight_beside_a_join(self, shape):
        weights = random_tensor(33, 70), random_tensor(*shape, seed=2)
        found = run(
            lambda plan, first, last: kernels.join_parts(plan, [first], [], 0, plan.dtypes[HALF], last),
            *weights,
        )
        torch.testing.assert_close(found[::2], [x.to(getattr(torch, HALF)) for x in weights], rtol=0, atol=0)

    @for_each(start=(0, 16), aligned=(24, 260), odd=(7, 9), end=(299, 1))
    def test_columns(self, span):
        matrix = random_tensor(19, 300, dtype=HALF)
        (found,) = run(lambda plan, matrix: [kernels.copy_columns(plan, matrix, *span)], matrix)
        self.assertTrue(torch.equal(found, matrix.narrow(1, *span)))

    @for_each(narrower=HALF, same="float32")
    def test_casting_rows(self, dtype):
        case = CASES["float32_live"]
        x = case.matrix(case.width, 1)
        (found,) = case.run(lambda plan, rows, x: [kernels.cast_rows(plan, rows, x, plan.dtypes[dtype])], x)
        self.assertNotEqual(found.data_ptr(), x.data_ptr())
        self.assertTrue(torch.equal(found[: case.used], x[: case.used].to(getattr(torch, dtype))))
