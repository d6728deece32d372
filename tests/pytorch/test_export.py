"""Export, tracing and transforms get plain ops, or an error that names the way out."""

import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedlayers import use_backend
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import SMALL, TorchTest, layer_inputs, patched, stock_encoder, stock_layer
from tests.support.environment import for_each


class PlainOpsTest(TorchTest):
    def setUp(self):
        self.stock = stock_layer()
        self.fused, self.src = patched(self.stock).eval(), layer_inputs()["src"].detach()
        self.expected = self.stock(self.src)
        self.enterContext(warnings.catch_warnings(action="ignore"))

    def assert_plain(self, graph):
        for name in (
            "fusedlayers::",
            "ops.fusedlayers",
            "PythonOp",
            "_native_multi_head_attention",
            "_transformer_encoder_layer_fwd",
        ):
            self.assertNotIn(name, str(graph))

    @for_each(strict=True, not_strict=False)
    def test_export_under_no_grad(self, strict):
        with self.on_triton(["portable"] * 2), torch.no_grad():
            program = torch.export.export(self.fused, (self.src,), strict=strict)
        self.assert_plain(program.graph)
        torch.testing.assert_close(program.module()(self.src), self.expected)

    def test_jit_trace_under_no_grad(self):
        with self.on_triton(["portable"] * 2), torch.no_grad():
            traced = torch.jit.trace(self.fused, self.src, check_trace=False)
        self.assert_plain(traced.inlined_graph)
        torch.testing.assert_close(traced(self.src), self.expected)

    def test_jit_script(self):
        torch.testing.assert_close(torch.jit.script(self.fused)(self.src), self.expected)

    @for_each(layer=stock_layer, stack=stock_encoder)
    def test_fx_keeps_the_kernels_and_runs_a_hook_once(self, build):
        stock = torch.nn.Sequential(build(SMALL))
        stock[0].register_forward_hook(lambda _, __, out: 2 * out)
        traced = torch.fx.symbolic_trace(patched(stock))
        with self.on_triton():
            torch.testing.assert_close(traced(self.src), stock(self.src))

    def test_vmap_and_grad(self):
        def gradient(layer):
            return torch.func.vmap(torch.func.grad(lambda x: layer(x).sin().sum()))(self.src)

        with self.on_triton(["portable"] * 2):
            torch.testing.assert_close(gradient(self.fused), gradient(self.stock))

    def test_functional_call_stays_on_the_kernels(self):
        weights = {name: parameter.detach() * 0.5 for name, parameter in self.stock.named_parameters()}
        with self.on_triton():
            out = torch.func.functional_call(self.fused, weights, self.src)
        torch.testing.assert_close(out, torch.func.functional_call(self.stock, weights, self.src))

    def test_double_backward_names_the_way_out(self):
        def second_derivative(layer):
            src = self.src.clone().requires_grad_()
            (grad,) = torch.autograd.grad(layer(src).sin().sum(), src, create_graph=True)
            return torch.autograd.grad(grad.square().sum(), src)[0]

        with use_backend("triton"), self.assertRaisesRegex(RuntimeError, r"use_backend\('portable'\)"):
            second_derivative(self.fused)
        with use_backend("portable"), sdpa_kernel(SDPBackend.MATH):
            torch.testing.assert_close(second_derivative(self.fused), second_derivative(self.stock))

    def test_jit_script_of_a_stack(self):
        stock = stock_encoder()
        torch.testing.assert_close(torch.jit.script(patched(stock))(self.src), stock(self.src))
        self.assertRaisesRegex(
            RuntimeError, "skip_padding", torch.jit.script, patched(stock, skip_padding=True)
        )


class PackedTransformTest(TorchTest):
    def setUp(self):
        stock, inputs = stock_encoder(), layer_inputs(SMALL._replace(padding="holes"))
        self.stock, self.fused = zeroing_padding(stock), patched(stock, skip_padding=True)
        self.src, self.padding = inputs["src"].detach(), inputs["src_key_padding_mask"]
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.enterContext(sdpa_kernel(SDPBackend.MATH))  # stock's only attention with all derivatives

    def per_sample_gradients(self, model):
        def loss(weights, src, padding):
            return torch.func.functional_call(model, weights, (src, None, padding)).sin().sum()

        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
        return gradients(dict(model.named_parameters()), self.src, self.padding)

    def jvp(self, model):
        return torch.func.jvp(lambda src: model(src, None, self.padding), (self.src,), (self.src.cos(),))

    def dual_numbers(self, model):
        forward_ad = torch.autograd.forward_ad
        with forward_ad.dual_level():
            out = model(forward_ad.make_dual(self.src, self.src.cos()), None, self.padding)
            return forward_ad.unpack_dual(out).tangent

    def hessian(self, model):
        def loss(shift):
            return model(self.src + shift[:, None, None] * self.src.cos(), None, self.padding).sin().sum()

        return torch.func.hessian(loss)(self.src.new_zeros(len(self.src)))

    @for_each(per_sample_gradients=per_sample_gradients, jvp=jvp, dual_numbers=dual_numbers, hessian=hessian)
    def test_stock_result_from(self, transform):
        with self.on_triton(["portable"] * 4):
            ours = transform(self, self.fused)
        torch.testing.assert_close(ours, transform(self, self.stock))

    def test_double_backward_names_the_way_out(self):
        def second_derivative(model):
            src = self.src.clone().requires_grad_()
            (grad,) = torch.autograd.grad(model(src, None, self.padding).sin().sum(), src, create_graph=True)
            return torch.autograd.grad(grad.square().mean(), [src, *model.parameters()])

        with use_backend("triton"), self.assertRaisesRegex(RuntimeError, r"use_backend\('portable'\)"):
            second_derivative(self.fused)
        with use_backend("portable"):
            torch.testing.assert_close(second_derivative(self.fused), second_derivative(self.stock))

    def test_a_trace_does_not_keep_the_example_s_padding(self):
        with self.on_triton(["portable"] * 4), torch.no_grad():
            inputs = {"src": self.src, "src_key_padding_mask": self.padding}
            traced = torch.jit.trace(self.fused.eval(), example_kwarg_inputs=inputs, check_trace=False)
        inputs["src_key_padding_mask"] = ~self.padding
        torch.testing.assert_close(traced(**inputs), self.stock(**inputs))
