"""Builds torch layers and inputs from the shared cases, and compares them under the accuracy rule."""

import contextlib
import copy
import unittest
import warnings
from unittest import mock

import torch
from torch import nn

from fusedlayers import trace, use_backend
from fusedlayers_torch import patch_model
from fusedlayers_torch.host import TorchHost
from tests.support.accuracy import assert_accurate
from tests.support.cases import POISON, LayerCase, case_masks, fresh_plans, random_parameter, widest_gaps
from tests.support.environment import ON_GPU
from tests.support.seeds import rng

DEVICE = "cuda" if ON_GPU else "cpu"
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": nn.GELU("tanh"), "silu": nn.functional.silu}
SMALL = LayerCase(length=11)


def randomized(module, seed=0):
    generator = rng(seed)
    for name, parameter in module.named_parameters():
        values = random_parameter(name, parameter.shape, (1, *parameter.shape)[-1], generator)
        parameter.data.copy_(torch.as_tensor(values))
    return module


def stock_layer(case=SMALL, dtype="float32", dropout=0.0):
    activation = copy.deepcopy(ACTIVATIONS[case.activation])
    layer = nn.TransformerEncoderLayer(
        case.width,
        case.heads,
        case.ffn,
        dropout,
        activation,
        1e-5,
        case.batch_first,
        case.norm_first,
        case.bias,
    )
    return randomized(layer).to(DEVICE, getattr(torch, dtype))


def stock_encoder(case=SMALL, layer=None):
    with warnings.catch_warnings(action="ignore"):
        encoder = nn.TransformerEncoder(layer or stock_layer(case), 2, nn.LayerNorm(case.width))
    return randomized(encoder).to(DEVICE)


def patched(model, **options):
    model = copy.deepcopy(model)
    patch_model(model, **options)
    return model


def random_tensor(*shape, dtype="float32", seed=2):
    return torch.from_numpy(rng(seed).normal(size=shape)).to(DEVICE, getattr(torch, dtype))


def layer_inputs(case=SMALL, dtype="float32"):
    """Keyword arguments for a layer. The input and every learned mask want gradients."""
    shape = (case.batch, case.length) if case.batch_first else (case.length, case.batch)
    inputs = {"src": random_tensor(*shape, case.width, dtype=dtype).requires_grad_()}
    for name, values in zip(("src_key_padding_mask", "src_mask"), case_masks(case), strict=True):
        if values is not None:
            mask = torch.from_numpy(values).to(DEVICE)
            mask = mask.flatten(0, 1) if mask.dim() == 4 else mask
            if mask.is_floating_point():
                mask = mask.to(getattr(torch, dtype)).requires_grad_(bool(mask.isfinite().all()))
            inputs[name] = mask
    if case.mask == "causal":
        inputs["is_causal"] = True
    return inputs


def in_float64(inputs):
    return {
        name: value.detach().double().requires_grad_(value.requires_grad)
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for name, value in inputs.items()
    }


def avoid_relu_kink(layer, inputs):
    """Move each unit's bias so that no token's pre-activation is near zero.

    ReLU's gradient jumps there, so whichever of two sound implementations happened to round across
    zero would be charged an error that has nothing to do with its precision.
    """
    exact, seen = copy.deepcopy(layer).double(), []
    exact.linear1.register_forward_hook(lambda _, __, out: seen.append(out.detach().flatten(0, -2)))
    exact(**in_float64(inputs))
    layer.linear1.bias.data -= torch.from_numpy(widest_gaps(seen[0].cpu().numpy())).to(layer.linear1.bias)


def results(module, inputs, call=None):
    """The output and every gradient, as float64 arrays."""
    out = (module if call is None else call)(**inputs)
    leaves = {
        name: value
        for name, value in (*inputs.items(), *module.named_parameters())
        if getattr(value, "requires_grad", False)
    }
    found = {"output": out}
    if out.requires_grad:
        upstream = random_tensor(*out.shape, dtype="bfloat16", seed=3).to(out.dtype)  # exact in every dtype
        grads = torch.autograd.grad(out, list(leaves.values()), upstream, allow_unused=True)
        found |= {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}
    return {name: value.detach().double().cpu().numpy() for name, value in found.items()}


@contextlib.contextmanager
def poisoned_buffers():
    """Fresh float buffers hold NaN, so that reading what no kernel wrote shows."""

    def allocator(host, shape, dtype):
        poison = float("nan") if dtype.is_floating_point else 0x7F if dtype.itemsize == 1 else POISON
        return lambda: torch.full(shape, poison, dtype=dtype, device=host.device)

    with fresh_plans(), mock.patch.object(TorchHost, "allocator", allocator):
        yield


class TorchTest(unittest.TestCase):
    @contextlib.contextmanager
    def on_triton(self, expected=None):
        """Name Triton, and require that it served every op, or that the ops' back ends were `expected`."""
        with use_backend("triton"), trace() as calls:
            yield calls
        backends = [call.backend for call in calls]
        self.assertTrue(backends, "no op ran")
        self.assertEqual(backends, expected or ["triton"] * len(backends))

    @contextlib.contextmanager
    def warns(self, pattern):
        """`assertWarnsRegex` touches every loaded module, which makes some of transformers' raise."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
        self.assertRegex(" ".join(str(warning.message) for warning in caught), pattern)

    def assert_matches_stock(self, stock, inputs, dtype="float32", fused=None, call=None, expected=None):
        """`stock` must be in training mode, so that it takes its ordinary path."""
        fused = patched(stock) if fused is None else fused
        with self.on_triton(expected), poisoned_buffers():
            ours = results(fused, inputs, call)
        exact = results(copy.deepcopy(stock).double(), in_float64(inputs))
        assert_accurate(ours, results(stock, inputs), exact, dtype)
