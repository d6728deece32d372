"""What only a GPU can show."""

import unittest
from unittest import mock

import torch

from fusedlayers import dispatch
from fusedlayers.backends.protocols.common import NO_DROPOUT, Rows
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.ops import program
from fusedlayers.ops.op import MAX_WIDTH
from fusedlayers.runtime.cuda.launch import LaunchRun
from fusedlayers_torch import warm_up
from fusedlayers_torch.host import host_for
from tests.pytorch.support import (
    TorchTest,
    in_float64,
    layer_inputs,
    patched,
    random_tensor,
    randomized,
    results,
    stock_layer,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import LayerCase, fresh_plans
from tests.support.environment import for_each, needs_gpu
from tests.support.execute import execute

CASE = LayerCase(4, 128, 4, 64, 1024, padding="right")


@needs_gpu
class GpuTest(TorchTest):
    @for_each(padded=False, packed=True)
    def test_after_warm_up_no_size_plans_or_compiles(self, skip_padding):
        fused = patched(stock_layer(CASE, "bfloat16", 0.1), skip_padding=skip_padding)
        with self.on_triton(), mock.patch.object(program, "LOOKS_AHEAD", True), fresh_plans():
            warm_up(fused, **layer_inputs(CASE, "bfloat16"))
            with mock.patch.object(program, "Recording") as recording:
                for batch, length in ((1, 1), (1, 16), (3, 77), (16, 200), (70, 500), (300, 1000)):
                    results(fused, layer_inputs(CASE._replace(batch=batch, length=length), "bfloat16"))
        recording.assert_not_called()

    def test_graph_replays_follow_their_input_and_draw_new_masks(self):
        fused, inputs = patched(stock_layer(CASE, "bfloat16", 0.1)), layer_inputs(CASE, "bfloat16")
        graphs, outputs = {}, {}
        with self.on_triton(), torch.no_grad():
            for training in (True, False):
                fused.train(training)(**inputs)
                with torch.cuda.graph(graphs.setdefault(training, torch.cuda.CUDAGraph())):
                    outputs[training] = fused(**inputs)
            inputs["src"].neg_()
            inputs["src_key_padding_mask"].copy_(inputs["src_key_padding_mask"].flip(0))
            graphs[False].replay()
            self.assertTrue(torch.equal(outputs[False], fused(**inputs)))
        graphs[True].replay()
        first = outputs[True].clone()
        graphs[True].replay()
        self.assertFalse(torch.equal(first, outputs[True]))

    @for_each(with_gluon="3.9.0", without_gluon="0.0.0")
    def test_what_other_triton_versions_use(self, version):
        case = LayerCase(8, 512, 12, 64, 3072, padding="right")  # large enough for TMA descriptors
        with mock.patch("triton.__version__", version):
            self.assert_matches_stock(
                stock_layer(case, "bfloat16"), layer_inputs(case, "bfloat16"), "bfloat16"
            )

    def test_tritons_own_launcher_serves_where_the_driver_cannot(self):
        from fusedlayers.backends.triton import steps

        case = LayerCase(8, 512, 12, 64, 3072, padding="right")
        with (
            mock.patch.object(steps, "parameter_sizes", return_value=[]),
            mock.patch.object(LaunchRun, "__call__") as through_the_driver,
        ):
            self.assert_matches_stock(
                stock_layer(case, "bfloat16"), layer_inputs(case, "bfloat16"), "bfloat16"
            )
        through_the_driver.assert_not_called()

    def test_the_norm_at_the_width_limit(self):
        layer = randomized(torch.nn.LayerNorm(MAX_WIDTH)).cuda()
        inputs = {"input": random_tensor(5, MAX_WIDTH).requires_grad_()}
        upstream = random_tensor(5, MAX_WIDTH, dtype="bfloat16", seed=3).float()

        def launches(plan, slots):
            x, weight, bias, grad = slots
            kernels, norm = dispatch.load_backend("triton"), NormWeights(weight, bias, layer.eps, False)
            out, grad_x, stats = (plan.empty(shape, x.dtype) for shape in (x.shape, x.shape, (5, 2)))
            kernels.norm_forward(plan, Rows(5), x, out, norm, stats=stats)
            partials = kernels.norm_backward(
                plan, Rows(5), grad, norm, NO_DROPOUT, True, summed=x, stats=stats, grad_summed=grad_x
            )
            return [
                out,
                grad_x,
                *kernels.finish_sums(plan, partials, [weight, bias, None], [MAX_WIDTH] * 3)[:2],
            ]

        found = execute(
            host_for(upstream.device), launches, [inputs["input"], layer.weight, layer.bias, upstream]
        )
        stock = results(layer, inputs)
        ours = {name: values.double().cpu().numpy() for name, values in zip(stock, found, strict=True)}
        assert_accurate(ours, stock, results(layer.double(), in_float64(inputs)), "float32")

    def test_kernels_run_on_the_current_stream(self):
        fused, src = patched(stock_layer(CASE, "bfloat16")), layer_inputs(CASE, "bfloat16")["src"].detach()
        late = torch.zeros_like(src)
        with self.on_triton(), torch.no_grad():
            expected = fused(src)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**8)
                out = fused(late.copy_(src))
            torch.cuda.synchronize()
        self.assertTrue(torch.equal(out, expected))

    @unittest.skipUnless(torch.cuda.device_count() > 1, "needs two GPUs")
    def test_a_gpu_that_is_not_the_current_one(self):
        fused, src = patched(stock_layer(CASE)), layer_inputs(CASE)["src"]
        with self.on_triton():
            expected = results(fused, {"src": src})
            out = fused.to("cuda:1")(src.to("cuda:1"))
        torch.testing.assert_close(out.double().cpu(), torch.from_numpy(expected["output"]))
