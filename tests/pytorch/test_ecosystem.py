"""The kernels under torch's tools for training and serving: checkpointing, loss scaling and threads."""

import contextlib
import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from fusedlayers.ops.program import release_plans
from fusedlayers_torch import FusedTransformerEncoder
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    in_float64,
    layer_inputs,
    patched,
    random_tensor,
    randomized,
    results,
    stock_encoder,
    stock_layer,
)
from tests.pytorch.test_compile import OpRecorder
from tests.support.accuracy import assert_accurate
from tests.support.environment import for_each
from tests.support.seeds import shifted
from tests.support.thorough import if_thorough

PADDED = SMALL._replace(padding="right", heads=1)
KEEPING_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


def accumulated(model, inputs):
    """As `results`, but through `backward`, which reentrant checkpointing needs."""
    out = model(**inputs)
    out.backward(random_tensor(*out.shape, seed=3))
    return [out, inputs["src"].grad, *(parameter.grad for parameter in model.parameters())]


class CheckpointTest(TorchTest):
    @for_each(
        reentrant={"checkpoint_impl": CheckpointImpl.REENTRANT},
        not_reentrant={},
        **if_thorough(selective={"context_fn": KEEPING_PRODUCTS}),
    )
    def test_wrapped_layers_of_a_packed_stack(self, options):
        layer, norm = stock_layer(PADDED, dropout=0.3), torch.nn.LayerNorm(PADDED.width, device=DEVICE)
        plain = randomized(FusedTransformerEncoder(layer, 2, norm, skip_padding=True))
        wrapped, found = copy.deepcopy(plain), []
        for index, layer in enumerate(wrapped.layers):
            wrapped.layers[index] = checkpoint_wrapper(layer, **options)
        plain.layers[0].register_forward_hook(lambda *_: None)  # so that it too draws a seed for each layer
        # Selective checkpointing is a dispatch mode, under which seeds are drawn in another way.
        mode = OpRecorder() if "context_fn" in options else contextlib.nullcontext()
        for model, blocks, context in ((plain, 4, mode), (wrapped, 8, contextlib.nullcontext())):
            torch.manual_seed(shifted(0))
            with self.on_triton(["triton"] * blocks), context:
                found.append(accumulated(model, layer_inputs(PADDED)))
        # A reentrant checkpoint first runs as inference, whose products sum in another order.
        torch.testing.assert_close(*found, atol=1e-4 if "checkpoint_impl" in options else 0, rtol=0)

    def test_a_stack_of_layers_in_unknown_wrappers_still_gives_zeros(self):
        stock = stock_encoder(PADDED)
        fused = patched(stock, skip_padding=True)
        for layer in fused.layers:
            layer.forward = functools.partial(type(layer).forward, layer)  # as Accelerate's hooks do
        self.assert_matches_stock(zeroing_padding(stock), layer_inputs(PADDED), fused=fused)


def scaled_step(layer, scale):
    """Whether the scaler took the step, and the unscaled gradients."""
    scaler, inputs = torch.amp.GradScaler(DEVICE, scale), layer_inputs(PADDED)
    optimizer = torch.optim.SGD([inputs["src"], *layer.parameters()], 0.1)
    before = layer.linear1.weight.clone()
    with torch.autocast(DEVICE, torch.float16):
        out = layer(**inputs)
    scaler.scale((out * random_tensor(*out.shape, dtype="bfloat16", seed=3)).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    stepped = not torch.equal(layer.linear1.weight, before)
    assert scaler.get_scale() == (scale if stepped else scale / 2)
    found = {"output": out} | {
        name: leaf.grad for name, leaf in (("src", inputs["src"]), *layer.named_parameters())
    }
    return stepped, {name: value.detach().double().cpu().numpy() for name, value in found.items()}


class AutocastTest(TorchTest):
    def test_a_scaled_step_has_the_stock_gradients(self):
        stock = zeroing_padding(stock_layer(PADDED))
        exact = results(copy.deepcopy(stock).double(), in_float64(layer_inputs(PADDED)))
        with self.on_triton():
            stepped, ours = scaled_step(patched(stock_layer(PADDED), skip_padding=True), 64.0)
        self.assertTrue(stepped)
        assert_accurate(ours, scaled_step(stock, 64.0)[1], exact, "float16")

    @for_each(
        in_backward=(2.0**20, None, 0),
        in_a_key=(1.0, "self_attn.in_proj_bias", PADDED.width),
        in_a_value=(1.0, "self_attn.in_proj_bias", -1),
        before_the_activation=(1.0, "linear1.bias", 0),
    )
    def test_an_overflow_reaches_the_scaler(self, variant):
        scale, name, index = variant
        stock = stock_layer(PADDED._replace(activation="relu"), dropout=0.1)
        if name:
            stock.get_parameter(name).data[index] = 1e5  # finite in fp32 only
        with self.on_triton():
            self.assertFalse(scaled_step(patched(stock, skip_padding=True), scale)[0])
        self.assertFalse(scaled_step(stock, scale)[0])

    def test_backward_inside_autocast_after_a_forward_outside(self):
        src = layer_inputs()["src"]
        with self.on_triton():
            out = patched(stock_layer())(src).sin().sum()
        (expected,) = torch.autograd.grad(out, src, retain_graph=True)
        with torch.autocast(DEVICE, torch.float16):
            torch.testing.assert_close(torch.autograd.grad(out, src)[0], expected, atol=0, rtol=0)


class ServingTest(TorchTest):
    @for_each(padded=False, packed=True)
    def test_inference_mode_and_training_after_it(self, skip_padding):
        stock = stock_layer(PADDED)
        fused = patched(stock, skip_padding=skip_padding)
        stock = zeroing_padding(stock) if skip_padding else stock
        for mode in (torch.inference_mode, torch.enable_grad):
            with mode():
                self.assert_matches_stock(stock, layer_inputs(PADDED), fused=fused)

    def test_threads_share_a_layer_but_not_their_modes(self):
        fused = patched(stock_layer(PADDED), skip_padding=True)
        autocast = functools.partial(torch.autocast, DEVICE, torch.float16)
        jobs = [(torch.enable_grad, 5), (torch.enable_grad, 13), (torch.inference_mode, 13), (autocast, 9)]
        start = threading.Barrier(len(jobs))

        def serve(mode, length):
            with mode():
                return results(fused, layer_inputs(PADDED._replace(length=length)))

        def serve_together(job):
            start.wait()
            return serve(*job)

        with self.on_triton(["triton"] * 4 * len(jobs)), ThreadPoolExecutor(len(jobs)) as pool:
            expected = [serve(*job) for job in jobs]
            release_plans()  # so that the threads also plan at the same time
            np.testing.assert_equal(list(pool.map(serve_together, jobs)), expected)
