"""Stacks whose products apply the norms. Off Hopper, two other kernels stand in for that one."""

import contextlib
from unittest import mock

import torch
from torch import nn

from fusedlayers.backends.triton import backend as kernels
from fusedlayers.backends.triton.launch import allows_own_ordering
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import DEVICE, TorchTest, layer_inputs, patched, randomized, stock_layer
from tests.support.cases import LayerCase, fresh_plans
from tests.support.environment import DTYPES, ON_GPU, for_each

CASE = LayerCase(7, 300, 12, 64, 1536) if ON_GPU else LayerCase(2, 7, 1, 16, 24)
DTYPE = DTYPES[-1]


@contextlib.contextmanager
def normed_products():
    """Collects each one's result."""
    found, one_kernel = [], kernels.normed_linear

    def normed_linear(plan, rows, x, weight, transposed, norm, residual, summed, stats):
        if allows_own_ordering(plan):
            out = one_kernel(plan, rows, x, weight, transposed, norm, residual, summed, stats)
        else:
            branch, out = (
                kernels.linear(plan, rows, x, weight, transposed),
                plan.empty(residual.skip.shape, x.dtype),
            )
            kernels.norm_forward(plan, rows, branch, out, norm, residual, summed=summed, stats=stats)
        found.append(out)
        return out

    with fresh_plans(), mock.patch.object(kernels, "normed_linear", normed_linear):
        yield found


class NormedProductTest(TorchTest):
    @for_each(
        post_norm=CASE,
        packed_post_norm=CASE._replace(padding="holes"),
        pre_norm=CASE._replace(norm_first=True),
        packed_pre_norm=CASE._replace(norm_first=True, padding="right"),
    )
    def test_a_stack_matches_stock(self, case):
        encoder = nn.TransformerEncoder(stock_layer(case), 2, enable_nested_tensor=False)
        stock = randomized(encoder).to(DEVICE, getattr(torch, DTYPE))
        fused, inputs = patched(stock, skip_padding=bool(case.padding)), layer_inputs(case, DTYPE)
        stock = zeroing_padding(stock) if case.padding else stock
        for mode in (torch.enable_grad, torch.no_grad):
            with self.subTest(mode.__name__), mode(), normed_products() as found:
                self.assert_matches_stock(stock, inputs, DTYPE, fused)
                self.assertTrue(any(found))
