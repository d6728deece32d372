"""Degenerate sizes that random problems found, and backward passes that torch transforms."""

import torch

from fusedlayers import use_backend
from tests.pytorch.support import TorchTest, layer_inputs, patched, random_tensor, stock_layer
from tests.support.cases import LayerCase
from tests.support.environment import for_each


class EdgeTest(TorchTest):
    def test_a_lone_key_gives_its_masks_no_gradient(self):
        case = LayerCase(2, 1, 1, 37, 16, padding="bias", mask="float")
        self.assert_matches_stock(stock_layer(case), layer_inputs(case))

    @for_each(one=1, two=2)
    def test_a_16_bit_norm_of_width(self, width):
        case = LayerCase(3, 7, 1, width, 60)
        self.assert_matches_stock(stock_layer(case, "float16"), layer_inputs(case, "float16"), "float16")

    def test_a_saved_tensor_hook_that_changes_strides(self):
        stock = stock_layer()
        fused = patched(stock)

        def hooked(src):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: torch.stack([x, x], -1), lambda x: x[..., 0]
            ):
                return fused(src)

        self.assert_matches_stock(stock, layer_inputs(), fused=fused, call=hooked)

    def test_batched_gradients_name_the_way_out(self):
        stock, src = stock_layer(), layer_inputs()["src"]
        upstream = random_tensor(3, *src.shape)

        def batched(layer):
            return torch.autograd.grad(layer(src), src, upstream, is_grads_batched=True)

        def mapped(layer):
            out = layer(src)
            return torch.func.vmap(lambda grad: torch.autograd.grad(out, src, grad))(upstream)

        for gradients in (batched, mapped):
            with use_backend("triton"), self.assertRaisesRegex(RuntimeError, r"use_backend\('portable'\)"):
                gradients(patched(stock))
            with use_backend("portable"):
                torch.testing.assert_close(gradients(patched(stock)), gradients(stock))

    def test_compiled_autograd_after_an_eager_forward(self):
        stock, src = stock_layer(), layer_inputs()["src"]
        with self.on_triton():
            out = patched(stock)(src).sin().sum()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                ours = torch.autograd.grad(out, src)
        torch.testing.assert_close(ours, torch.autograd.grad(stock(src).sin().sum(), src))
