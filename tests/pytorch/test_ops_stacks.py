"""The stand-alone ops under autocast, checkpointing, threads, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from fusedlayers import use_backend
from tests.ops.harness import OpSuite
from tests.pytorch.op_calls import CALLS
from tests.pytorch.op_support import TorchOps
from tests.pytorch.support import DEVICE
from tests.support.accuracy import assert_accurate
from tests.support.environment import DTYPES, ON_GPU, for_each, needs_gpu

ROWS = 1500 if ON_GPU else 3


def leaves(tensors):
    return [tensor for tensor in tensors.values() if tensor.requires_grad]


class OpStackTest(OpSuite, TorchOps):
    @for_each(**CALLS)
    def test_autocast_of(self, call):
        def cast(function):
            return torch.autocast(DEVICE, torch.float16)(function)

        with self.served_by():
            found = self.results(cast(call.fused), call.arguments(ROWS))
        stock = self.results(cast(call.formula), call.arguments(ROWS))
        exact = self.results(call.formula, call.arguments(ROWS), "float64")
        self.assertEqual(found["output 0"].dtype, torch.float32)
        assert_accurate(*map(self.arrays, (found, stock, exact)), "float16")

    @for_each(**CALLS)
    def test_an_overflow_reaches_the_scaler_from(self, call):
        for scale, finite in ((1.0, True), (2.0**100, False)):
            tensors = self.tensors(call.arguments(3, "float16"), "float32")
            optimizer, scaler = torch.optim.SGD(leaves(tensors)), torch.amp.GradScaler(DEVICE, scale)
            narrow = {name: x.half() if x.is_floating_point() else x for name, x in tensors.items()}
            with self.served_by():
                scaler.scale(call.fused(**narrow).float().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            self.assertEqual(scaler.get_scale(), scale if finite else scale / 2)

    @for_each(**CALLS)
    def test_checkpointing_of(self, call):
        found = []
        for reentrant in (None, True, False):
            tensors = self.tensors(call.arguments(3))
            with self.served_by():
                if reentrant is None:
                    out = call.fused(**tensors)
                else:
                    out = checkpoint(call.fused, *tensors.values(), use_reentrant=reentrant)
                out.square().sum().backward()
            found.append([self.array(leaf.grad) for leaf in leaves(tensors)])
        np.testing.assert_equal(found[1:], found[:1] * 2)

    @for_each(**CALLS)
    def test_a_retained_graph_and_inference_mode_of(self, call):
        tensors = self.tensors(call.arguments(3))
        with self.served_by():
            out = call.fused(**tensors)
            first, second = (
                torch.autograd.grad(out.sum(), leaves(tensors), retain_graph=True) for _ in range(2)
            )
            self.assertRaisesRegex(
                RuntimeError, "portable", torch.autograd.grad, out.sum(), leaves(tensors), create_graph=True
            )
            with torch.inference_mode():
                torch.testing.assert_close(call.fused(**tensors), out)
        torch.testing.assert_close(first, second, rtol=0, atol=0)

    @for_each(**CALLS)
    def test_threads_and_repeats_give_equal_bits_in(self, call):
        def on_a_side_stream(_):
            with torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
                return self.arrays(self.results(call.fused, call.arguments(ROWS, DTYPES[-1])))

        self.addCleanup(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)
        with self.served_by(), ThreadPoolExecutor(2) as pool:
            first, *others = pool.map(on_a_side_stream, range(100 if ON_GPU else 2))
        np.testing.assert_equal(others, [first] * len(others))

    @for_each(**CALLS)
    def test_devices_of(self, call):
        tensors = self.tensors(call.arguments(3))
        on_meta = {name: tensor.to("meta") for name, tensor in tensors.items()}
        with use_backend("triton"):
            self.assertEqual(call.fused(**on_meta).shape, call.formula(**tensors).shape)
            for name in list(tensors)[1:]:
                self.assertRaisesRegex(
                    ValueError, "must be on the device of", call.fused, **tensors | {name: on_meta[name]}
                )

    @needs_gpu
    @for_each(**CALLS)
    def test_a_captured_graph_follows_new_inputs_in(self, call):
        """Capture fails if anything waits for the GPU."""
        tensors = self.tensors(call.arguments(ROWS, "bfloat16"))

        def step():
            out = call.fused(**tensors)
            return out.detach(), torch.autograd.grad(out.square().sum(), leaves(tensors))

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with self.served_by():
            with torch.cuda.stream(stream):
                step()
            with torch.cuda.graph(graph, stream=stream):
                replayed = step()
            for tensor in tensors.values():
                if tensor.is_floating_point():
                    tensor.data.mul_(0.5)
                else:
                    tensor[: ROWS // 2] = -100
            graph.replay()
            torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
