"""A layer's products, norms and sums split the row counts into few plans."""

import unittest
from unittest import mock

from fusedlayers.backends.protocols.common import NO_DROPOUT, Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Slot
from fusedlayers.runtime.sizes import Sizes
from tests.support.environment import for_each, require

require("triton")

HOPPER = Chip("cuda", 90, 132)
ROW_COUNTS = sorted({round(2 ** (step / 4)) for step in range(4 * 21)})


def matrix(*shape, dtype="bfloat16"):
    return Slot(1, shape, dtype)


def plan_layer(rows, width, total_dtype="bfloat16"):
    """Returns whether BLAS was called."""
    from fusedlayers.backends.triton import backend as kernels
    from fusedlayers.backends.triton.launch import Kernel
    from fusedlayers.backends.triton.matmul import linear

    plan = mock.Mock(chip=HOPPER, float32="float32", empty=lambda shape, dtype: Slot(1, shape, dtype))
    x, activation = matrix(rows.total, width), Activation("gelu", False, NO_DROPOUT)
    plan.matmul.return_value = x
    with mock.patch.object(Kernel, "launch"), mock.patch.object(linear, "gluon_kernel", mock.Mock):
        for columns in (width, 3 * width, 4 * width):
            weight, wide = matrix(columns, width), matrix(rows.total, columns)
            kernels.linear(plan, rows, x, weight, True)
            kernels.linear_added_to(plan, rows, x._replace(dtype=total_dtype), wide, weight, False)
            kernels.weight_gradient(plan, rows, wide, x, "float32")
            kernels.activated_linear(plan, rows, x, weight, True, None, activation, True)
            kernels.activated_linear_backward(plan, rows, x, weight, True, wide, activation, True, True)
        norm = NormWeights(None, None, 1e-5, False)
        kernels.norm_forward(plan, rows, kernels.cast_rows(plan, rows, x, "float32"), x, norm)
        partials = kernels.norm_backward(plan, rows, x, norm, NO_DROPOUT, True)
        kernels.finish_sums(plan, partials, [x] * 3, [width] * 3)
        kernels.sum_partials(plan, matrix(4, rows.total, width), x)
    return plan.matmul.called or plan.matmul_add.called or plan.matmul_over_rows.called


def count_plans(program):
    plans = []
    for count in ROW_COUNTS:
        if not any(guards(count) is not None for guards in plans):
            sizes = Sizes([count])
            program(*sizes.variables)
            plans.append(sizes.function([], guarded=True))
    return len(plans)


for_each_width = for_each(**{f"width_{width}": width for width in (128, 384, 768, 1024, 4096)})


class SizeClassTest(unittest.TestCase):
    @for_each_width
    def test_dense_rows(self, width):
        self.assertLessEqual(count_plans(lambda count: plan_layer(Rows(count), width)), 4)

    @for_each_width
    def test_packed_rows(self, width):
        self.assertLessEqual(count_plans(lambda count: plan_layer(Rows(count, True), width)), 3)

    def test_fixed_tiles_serve_every_row_count(self):
        rows = Rows(0, True, 4096, matrix(1, dtype="int32"))
        self.assertEqual(count_plans(lambda count: plan_layer(rows._replace(total=count), 768)), 1)

    @for_each(aligned=768, odd=765)
    def test_packed_rows_never_use_blas(self, width):
        for dtype in ("bfloat16", "float32"):
            count_plans(
                lambda count, dtype=dtype: self.assertFalse(plan_layer(Rows(count, True), width, dtype))
            )

    def test_large_dense_rows_use_blas(self):
        self.assertTrue(plan_layer(Rows(32768), 768))
