"""torch.compile keeps the kernels, as custom ops."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fusedlayers import trace, use_backend
from fusedlayers_torch import compat
from fusedlayers_torch.host import TorchHost
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    layer_inputs,
    patched,
    poisoned_buffers,
    results,
    stock_encoder,
    stock_layer,
)
from tests.support.environment import ON_GPU, for_each
from tests.support.seeds import shifted
from tests.support.thorough import THOROUGH, if_thorough, thorough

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


@contextlib.contextmanager
def zeroed_buffers():
    def allocator(host, shape, dtype):
        return lambda: torch.zeros(shape, dtype=dtype, device=host.device)

    with poisoned_buffers(), mock.patch.object(TorchHost, "allocator", allocator):  # the first resets plans
        yield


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

    def test_autocast_breaks_no_graph(self):
        fused = patched(stock_layer())
        compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
        with self.on_triton(), torch.autocast(DEVICE, torch.float16):
            torch.testing.assert_close(compiled(**layer_inputs()), fused(**layer_inputs()), rtol=0, atol=0)

    def test_numbers_that_cross_a_graph_break_stay_constant(self):
        stock = stock_layer()
        stock.self_attn.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        fused = patched(stock)
        compiled = torch.compile(fused, dynamic=True, backend="aot_eager")
        with use_backend("triton"), trace() as calls:
            expected, found = fused(**layer_inputs()), compiled(**layer_inputs())
        self.assertEqual(calls[-1][:2], ("mlp", "triton"))
        torch.testing.assert_close(found, expected)

    def test_one_request_serves_layers_of_other_sizes(self):
        for case in (SMALL, SMALL._replace(ffn=SMALL.ffn + 16)):
            stock = stock_layer(case)
            with OpRecorder():
                self.assert_matches_stock(stock, layer_inputs(case))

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

    @for_each(of_a_child=("linear2", "forward"), of_the_layer=("", "_ff_block"))
    def test_a_method_that_is_replaced_after_compiling_is_called(self, place):
        stock, (path, name) = stock_layer(), place
        fused = patched(stock)
        compiled = torch.compile(fused, fullgraph=True, backend="eager")
        with use_backend("triton", "portable"), torch.no_grad():
            compiled(**layer_inputs())
            for layer in (stock, fused):
                setattr(layer.get_submodule(path), name, lambda x: x[..., :1])
            torch.testing.assert_close(compiled(**layer_inputs()), stock(**layer_inputs()))

    @for_each(training=torch.enable_grad, **if_thorough(inference=torch.inference_mode))
    def test_a_packed_stack_compiles_once_for_all_shapes(self, mode):
        stock = stock_encoder()
        del stock.layers[1:]  # each layer takes seconds to trace
        fused = patched(stock, skip_padding=True)
        compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend=COMPILER)
        for stance, batch, length in (("default", 3, 7), ("fail_on_recompile", 2, 19)):
            inputs = layer_inputs(SMALL._replace(batch=batch, length=length, padding="holes"))
            with torch.compiler.set_stance(stance), mode():
                self.assert_matches_stock(zeroing_padding(stock), inputs, fused=fused, call=compiled)

    @for_each(adjacent=(32, {1}), with_gaps=(20, {1, 2}))
    def test_weights_gradients_are_copied_only_to_close_gaps(self, variant):
        width, copied_ranks = variant
        case = SMALL._replace(heads=1, head_size=width)
        stock = stock_layer(case)
        fused = patched(stock)
        compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
        with mock.patch.object(compat, "flatten", wraps=compat.flatten) as flatten:
            self.assert_matches_stock(stock, layer_inputs(case), fused=fused, call=compiled)
        self.assertEqual({call.args[0][0].dim() for call in flatten.call_args_list}, copied_ranks)

    @thorough
    def test_checkpointing_inside_the_graph_replays_dropout(self):
        fused, found = patched(stock_layer(dropout=0.3)), []
        for call in (lambda src: fused(src), lambda src: checkpoint(fused, src, use_reentrant=False)):
            torch.manual_seed(shifted(0))
            with self.on_triton():
                found.append(
                    results(fused, layer_inputs(), torch.compile(call, fullgraph=True, backend="aot_eager"))
                )
        np.testing.assert_equal(*found)

    @for_each(padded=(MASKED, False, 2), packed=(SMALL._replace(padding="holes", norm_first=True), True, 3))
    def test_the_custom_ops_pass_opcheck(self, variant):
        case, skip_padding, count = variant
        case = case._replace(heads=1)
        with self.on_triton(), OpRecorder() as recorder:
            results(patched(stock_layer(case, dropout=0.1), skip_padding=skip_padding), layer_inputs(case))
        self.assertEqual(len(recorder.calls), count)
        quick = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
        for op, arguments in recorder.calls:
            # opcheck compares whole results, among them the unwritten ends of padded rows of statistics.
            with torch.set_grad_enabled(op.name() == "fusedlayers::run"), zeroed_buffers():
                arguments = torch.utils._pytree.tree_map_only(
                    torch.Tensor,
                    lambda t: t.detach().requires_grad_(t.requires_grad and torch.is_grad_enabled()),
                    arguments,
                )
                torch.library.opcheck(op, arguments, **({} if skip_padding or THOROUGH else quick))
