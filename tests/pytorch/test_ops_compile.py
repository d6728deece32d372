"""The stand-alone ops under torch.compile, export and torch.func."""

import warnings

import numpy as np
import torch

from fusedlayers import trace, use_backend
from fusedlayers_torch import functional
from tests.ops import cross_entropy, mhc
from tests.ops.harness import OpSuite
from tests.pytorch.op_calls import CALLS
from tests.pytorch.op_support import TorchOps
from tests.pytorch.ranks import EveryOp, token_batch
from tests.pytorch.test_compile import COMPILER, OpRecorder, zeroed_buffers
from tests.support.environment import for_each, require


class OpCompileTest(OpSuite, TorchOps):
    def setUp(self):
        torch.compiler.reset()

    @for_each(**CALLS)
    def test_one_graph_serves_all_sizes_of(self, call):
        compiled = torch.compile(call.fused, fullgraph=True, dynamic=True, backend=COMPILER)
        for stance, rows in (("default", 5), ("fail_on_recompile", 11)):
            with torch.compiler.set_stance(stance):
                self.assert_matches(compiled, call.formula, call.arguments(rows))

    def test_a_changing_divisor_compiles_once(self):
        def both(logits, labels, n_valid):
            loss = functional.cross_entropy(logits, labels, n_valid=n_valid)
            return loss, *functional.cross_entropy_with_grad(logits, labels, n_valid)

        compiled = torch.compile(both, fullgraph=True, dynamic=True, backend=COMPILER)
        for stance, n_valid in (("default", 9), ("fail_on_recompile", 13)):
            tensors = self.tensors(cross_entropy.arguments(5, 29, n_valid=n_valid))
            with torch.compiler.set_stance(stance), self.served_by():
                torch.testing.assert_close(compiled(**tensors), both(**tensors), rtol=0, atol=0)

    def test_an_unused_result(self):
        def first_of(function):
            return lambda x, phi, b, alphas: function(x, phi, b, alphas)[1]

        pre, plain = CALLS["mhc"].fused.args[0], CALLS["mhc"].formula.args[0]
        compiled = torch.compile(first_of(pre), fullgraph=True, backend=COMPILER)
        self.assert_matches(compiled, first_of(plain), mhc.pre_arguments(5, 3, 16))

    @for_each(**CALLS)
    def test_opcheck_passes_for(self, call):
        with self.served_by(), OpRecorder() as recorder:
            self.results(call.fused, call.arguments(3))
        self.assertEqual(
            {op.name() for op, _ in recorder.calls}, {"fusedlayers::run", "fusedlayers::run_backward"}
        )
        for op, arguments in recorder.calls:
            is_forward = op.name() == "fusedlayers::run"
            leaves = torch.utils._pytree.tree_map_only(
                torch.Tensor,
                lambda x, on=is_forward: x.detach().requires_grad_(on and x.requires_grad),
                arguments,
            )
            with torch.set_grad_enabled(is_forward), zeroed_buffers():
                torch.library.opcheck(op, leaves)

    @for_each(**CALLS)
    def test_export_gives_plain_ops_for(self, call):
        class Model(torch.nn.Module):
            def forward(self, tensors):
                return call.fused(**tensors)

        tensors = self.tensors(call.arguments(5))
        with use_backend("triton"):
            program = torch.export.export(Model(), (tensors,))
        self.assertNotIn("fusedlayers", " ".join(str(node.target) for node in program.graph.nodes))
        torch.testing.assert_close(program.module()(tensors), call.formula(**tensors))

    def model_and_inputs(self, length=11):
        return EveryOp().cpu(), tuple(x.detach().cpu() for x in token_batch(length=length).values())

    def test_a_trace_and_onnx_runtime_serve_other_lengths(self):
        require("onnxscript")
        require("onnxruntime")
        import onnxruntime

        (model, example), (_, other) = self.model_and_inputs(), self.model_and_inputs(7)
        with self.served_by("portable"), torch.no_grad():
            expected = model(*other)
        with use_backend("triton"), warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.testing.assert_close(torch.jit.trace(model, example, check_trace=False)(*other), expected)
            lengths = [{1: torch.export.Dim.DYNAMIC}] * 3
            exported = torch.onnx.export(model.eval(), example, dynamic_shapes=lengths, verbose=False)
        runtime = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
        (out,) = runtime.run(
            None, {x.name: value.numpy() for x, value in zip(runtime.get_inputs(), other, strict=True)}
        )
        torch.testing.assert_close(torch.from_numpy(out), expected)

    def test_scripting_gives_the_stock_loss_or_names_the_way_out(self):
        tensors = self.tensors(cross_entropy.arguments(5, 29)).values()
        with warnings.catch_warnings(action="ignore"):
            scripted = torch.jit.script(functional.FusedCrossEntropyLoss(reduction="sum"))
            for module in EveryOp().children():
                self.assertRaisesRegex(RuntimeError, "use torch.export", torch.jit.script, module)
        torch.testing.assert_close(scripted(*tensors), self.stock_cross_entropy(*tensors, reduction="sum"))

    @for_each(**CALLS)
    def test_torch_func_differentiates(self, call):
        tensors = self.tensors(call.arguments(5))
        name, first = next(iter(tensors.items()))

        def gradient(function):
            return torch.func.grad(lambda x: function(**tensors | {name: x}).square().sum())(first.detach())

        with use_backend("triton"), trace() as calls:
            found = gradient(call.fused)
        self.assertEqual({call.reason for call in calls}, {"a torch.func transform is active"})
        np.testing.assert_allclose(self.array(found), self.array(gradient(call.formula)), 1e-4, 1e-4)
