"""Training in CUDA graphs and on side streams. Without a GPU, the same steps run eagerly."""

import copy
from unittest import mock

import torch
from torch._dynamo.utils import counters

from fusedlayers import trace
from fusedlayers_torch.framework import TORCH
from tests.pytorch.support import (
    DEVICE,
    TorchTest,
    layer_inputs,
    patched,
    random_tensor,
    results,
    stock_layer,
)
from tests.support.cases import LayerCase
from tests.support.environment import ON_GPU, for_each
from tests.support.seeds import shifted
from tests.support.thorough import on_gpu_or_thorough

CASE = LayerCase(4, 100, 2, 16, 72, padding="right") if ON_GPU else LayerCase(2, 5, 1, padding="right")
STREAMS = torch.get_device_module(DEVICE)


def on_a_side_stream(work):
    stream = STREAMS.Stream()
    STREAMS.synchronize()
    with STREAMS.stream(stream):
        result = work()
    STREAMS.synchronize()
    return result


def captured(step):
    """A function that replays `step`, and returns what it returned."""
    if not ON_GPU:  # as under capture, the token count is never read
        return mock.patch.object(TORCH, "may_synchronize", lambda x: False)(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay():
        graph.replay()
        return result

    return replay


def after_a_delay(values):
    """A copy that holds NaN for 50 ms, which is what a kernel on any other stream would read."""
    late = torch.full_like(values, torch.nan)
    if ON_GPU:
        torch.cuda._sleep(10**8)
    return late.copy_(values)


@on_gpu_or_thorough
class StreamTest(TorchTest):
    @for_each(padded=False, packed=True)
    def test_a_captured_training_step_is_the_eager_one_with_fresh_dropout(self, skip_padding):
        graphed = patched(stock_layer(CASE, dropout=0.2), skip_padding=skip_padding)
        eager, inputs = copy.deepcopy(graphed), layer_inputs(CASE)
        inputs["src"].requires_grad_(False)
        target = random_tensor(*inputs["src"].shape, seed=3)

        def trainer(layer):
            optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)

            def step():
                optimizer.zero_grad()
                out = layer(**inputs)
                (out - target).square().mean().backward()
                optimizer.step()
                return [out.detach(), *(parameter.grad for parameter in layer.parameters())]

            torch.manual_seed(shifted(0))
            on_a_side_stream(step)  # compiles the kernels and makes the optimizer's state
            return step

        with self.on_triton():
            replay, step = captured(trainer(graphed)), trainer(eager)
            found = []
            for run in (replay, step):
                # Only once, so the second steps agree only if both draw new masks.
                torch.manual_seed(shifted(1))
                found.append([[tensor.clone() for tensor in run()] for _ in range(2)])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(graphed.state_dict(), eager.state_dict())

    def test_reduce_overhead_replays_the_kernels_with_fresh_dropout(self):
        torch.compiler.reset()
        counters.clear()
        fused, inputs = patched(stock_layer(CASE, dropout=0.2), skip_padding=True), layer_inputs(CASE)
        options = {"mode": "reduce-overhead"} if ON_GPU else {"backend": "aot_eager"}
        compiled = torch.compile(fused, fullgraph=True, **options)

        def step():
            torch.compiler.cudagraph_mark_step_begin()
            return results(fused, inputs, compiled)

        torch.manual_seed(shifted(0))
        with self.on_triton():
            first = step()
            for _ in range(3 if ON_GPU else 0):  # the graphs are recorded on the second call
                step()
            torch.manual_seed(shifted(0))
            with trace() as calls:
                again, later = step(), step()
        self.assertEqual(counters["inductor"]["cudagraph_skips"], 0)
        self.assertEqual(len(calls), 0 if ON_GPU else 4)  # a replay runs no Python
        torch.testing.assert_close(again, first, atol=1e-5, rtol=1e-5)
        self.assertGreater(abs(later["output"] - again["output"]).max(), 0.1)

    def test_forward_and_backward_stay_on_a_side_stream(self):
        fused, inputs = patched(stock_layer(CASE)), layer_inputs(CASE)
        src, upstream = inputs.pop("src").detach(), random_tensor(CASE.batch, CASE.length, CASE.width, seed=3)

        def step():
            x = after_a_delay(src).requires_grad_()
            out = fused(x, **inputs)
            return out.detach(), *torch.autograd.grad(out, [x, *fused.parameters()], after_a_delay(upstream))

        with self.on_triton():
            expected = step()  # first, because compiling would outlast the delays
            torch.testing.assert_close(on_a_side_stream(step), expected)
