"""torch.compile keeps the kernels; export, tracing and transforms get plain ops."""

import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedlayers import use_backend
from tests.environment import ON_GPU, for_each
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    layer_inputs,
    patched,
    results,
    stock_encoder,
    stock_layer,
)

MASKED = SMALL._replace(padding="bias", mask="float")
COMPILER = "inductor" if ON_GPU else "aot_eager"


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusedlayers":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


class CompileTest(TorchTest):
    def setUp(self):
        torch.compiler.reset()

    @for_each(post_norm=MASKED, pre_norm=SMALL._replace(norm_first=True, mask="causal", batch_first=False))
    def test_fullgraph_keeps_the_kernels(self, case):
        stock = stock_layer(case)
        fused = patched(stock)
        compiled = torch.compile(fused, fullgraph=True, backend=COMPILER)
        self.assert_matches_stock(
            stock, layer_inputs(case), fused=fused, call=compiled, expected=["triton"] * 2
        )
        with torch.no_grad():
            self.assert_matches_stock(stock, layer_inputs(case), fused=fused, call=compiled)

    def test_dynamic_shapes_compile_once(self):
        stock = stock_layer()
        fused = patched(stock)
        compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend=COMPILER)
        for stance, batch, length in (("default", 3, 7), ("fail_on_recompile", 5, 19)):
            with torch.compiler.set_stance(stance):
                inputs = layer_inputs(SMALL._replace(batch=batch, length=length, padding="right"))
                self.assert_matches_stock(stock, inputs, fused=fused, call=compiled)

    def test_compiled_dropout_changes_between_calls(self):
        compiled = torch.compile(patched(stock_layer(dropout=0.2)), fullgraph=True, backend=COMPILER)
        with self.on_triton():
            self.assertFalse(torch.equal(compiled(**layer_inputs()), compiled(**layer_inputs())))

    def test_compiled_code_follows_the_named_back_end(self):
        compiled = torch.compile(patched(stock_layer()), fullgraph=True, backend="aot_eager")
        with use_backend("portable"):
            portable = compiled(**layer_inputs())
        with self.on_triton():
            torch.testing.assert_close(compiled(**layer_inputs()), portable)

    def test_the_custom_ops_pass_opcheck(self):
        with self.on_triton(), OpRecorder() as recorder:
            results(patched(stock_layer(MASKED, dropout=0.1)), layer_inputs(MASKED))
        self.assertEqual(len(recorder.calls), 4)
        for op, arguments in recorder.calls:
            with torch.set_grad_enabled(op.name().endswith("forward")):
                arguments = torch.utils._pytree.tree_map_only(
                    torch.Tensor,
                    lambda t: t.detach().requires_grad_(t.requires_grad and torch.is_grad_enabled()),
                    arguments,
                )
                torch.library.opcheck(
                    op, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
                )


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
        with use_backend("portable"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            torch.testing.assert_close(second_derivative(self.fused), second_derivative(self.stock))

    def test_backward_inside_autocast_after_a_forward_outside(self):
        src = self.src.clone().requires_grad_()
        with self.on_triton():
            out = self.fused(src).sin().sum()
        (expected,) = torch.autograd.grad(out, src, retain_graph=True)
        with torch.autocast(DEVICE, torch.float16):
            torch.testing.assert_close(torch.autograd.grad(out, src)[0], expected, atol=0, rtol=0)

    def test_jit_script_of_a_stack(self):
        stock = stock_encoder()
        torch.testing.assert_close(torch.jit.script(patched(stock))(self.src), stock(self.src))
        self.assertRaisesRegex(
            RuntimeError, "skip_padding", torch.jit.script, patched(stock, skip_padding=True)
        )
