"""Builds Paddle layers and inputs from the shared cases, and compares them under the accuracy rule."""

import contextlib
import copy
import functools
import unittest
from unittest import mock

import numpy as np
import paddle
from paddle import nn

from fusedlayers import trace, use_backend
from fusedlayers_paddle import patch_model
from fusedlayers_paddle.host import PaddleHost
from tests.support.accuracy import assert_accurate
from tests.support.cases import POISON, LayerCase, case_masks, fresh_plans, random_parameter, widest_gaps
from tests.support.environment import ON_GPU
from tests.support.seeds import rng

SMALL = LayerCase(length=11)


def tensor(values, dtype="float32", trainable=False):
    result = paddle.to_tensor(values).astype(dtype)
    result.stop_gradient = not trainable
    return result


def random_tensor(*shape, dtype="float32", seed=2, trainable=False):
    return tensor(rng(seed).normal(size=shape), dtype, trainable)


def randomized(layer, seed=0):
    generator = rng(seed)
    for name, parameter in layer.named_parameters():
        values = random_parameter(name, parameter.shape, parameter.shape[0], generator)
        parameter.set_value(tensor(values, parameter.dtype))
    return layer


def stock_layer(case=SMALL, dtype="float32", dropout=0.0):
    layer = nn.TransformerEncoderLayer(
        case.width,
        case.heads,
        case.ffn,
        dropout,
        case.activation.removesuffix("_tanh"),
        normalize_before=case.norm_first,
        bias_attr=None if case.bias else False,
    )
    if case.activation == "gelu_tanh":
        layer.activation = functools.partial(nn.functional.gelu, approximate=True)
    return randomized(layer).to(dtype=dtype)


def stock_stack(layers=2):
    return randomized(nn.TransformerEncoder(stock_layer(), layers))


def keep_mask(lengths, length=None):
    """[batch, 1, 1, length], true at the first `lengths` positions."""
    return paddle.to_tensor(np.arange(length or max(lengths)) < np.array(lengths)[:, None, None, None])


def copied(model):
    """`deepcopy` makes frozen parameters trainable."""
    twin = copy.deepcopy(model)
    for new, old in zip(twin.parameters(), model.parameters(), strict=True):
        new.stop_gradient = old.stop_gradient
    return twin


def patched(model, **options):
    model = copied(model)
    patch_model(model, **options)
    return model


def layer_inputs(case=SMALL, dtype="float32"):
    """Keyword arguments for a layer, with the case's masks as one of Paddle's, in which True means keep."""
    inputs = {"src": random_tensor(case.batch, case.length, case.width, dtype=dtype, trainable=True)}
    padding, mask = case_masks(case)
    masks = [
        values for values in (None if padding is None else padding[:, None, None], mask) if values is not None
    ]
    if masks and all(values.dtype == bool for values in masks):
        keep = ~functools.reduce(np.logical_or, masks)
        # float64 would see through the -1e9 of a wholly masked row, so such rows keep their first key.
        keep[..., 0] |= ~keep.any(-1)
        inputs["src_mask"] = paddle.to_tensor(keep)
    elif masks:
        total = sum(masks)
        inputs["src_mask"] = tensor(total, dtype, trainable=bool(np.isfinite(total).all()))
    return inputs


def widened(inputs, dtype):
    return {
        name: tensor(value.detach(), dtype, not value.stop_gradient) if value.is_floating_point() else value
        for name, value in inputs.items()
    }


def avoid_relu_kink(layer, inputs):
    """Move each unit's bias so that no rounding carries a token across the jump in ReLU's gradient."""
    exact, seen = copied(layer).to(dtype="float64"), []
    exact.linear1.register_forward_post_hook(lambda _, __, out: seen.append(out.flatten(0, -2).numpy()))
    exact(**widened(inputs, "float64"))
    bias = layer.linear1.bias
    bias.set_value(tensor(bias.astype("float64").numpy() - widest_gaps(seen[0]), bias.dtype))


def results(layer, inputs, call=None):
    """The output and every gradient, as float64 arrays."""
    out = (call or layer)(**inputs)
    leaves = {name: value for name, value in (*inputs.items(), *layer.named_parameters())}
    leaves = {name: value for name, value in leaves.items() if not value.stop_gradient}
    found = {"output": out}
    if not out.stop_gradient:
        for leaf in leaves.values():
            leaf.clear_gradient(False)
        out.backward(random_tensor(*out.shape, dtype="bfloat16", seed=3).astype(out.dtype))  # exact in all
        found |= {name: leaf.grad for name, leaf in leaves.items()}
    return {name: value.astype("float64").numpy() for name, value in found.items()}


def exact_results(layer, inputs):
    return results(copied(layer).to(dtype="float64"), widened(inputs, "float64"))


def stock_results(layer, inputs, dtype):
    """Paddle has no 16-bit arithmetic on the CPU. There the layer runs in fp32, and what passes between
    its sublayers is rounded, both ways. That is less rounding than the real thing, so a stricter bound.
    """
    if ON_GPU or dtype == "float32":
        return results(layer, inputs)

    def rounded(value):
        return value.astype(dtype).astype("float32")

    layer = copied(layer).to(dtype="float32")
    for child in layer.sublayers(include_self=True):
        child.register_forward_post_hook(lambda _, __, out: rounded(out))
        if not child.sublayers():
            child.register_forward_pre_hook(lambda _, arguments: tuple(map(rounded, arguments)))
    found = results(layer, widened(inputs, "float32"))
    return {name: values.astype(dtype).astype("float64") for name, values in found.items()}


@contextlib.contextmanager
def poisoned_buffers():
    """Fresh float buffers hold NaN, so that reading what no kernel wrote shows."""

    def allocator(host, shape, dtype):
        return lambda: paddle.full(shape, POISON if dtype == paddle.int32 else float("nan"), dtype)

    with fresh_plans(), mock.patch.object(PaddleHost, "allocator", allocator):
        yield


class PaddleTest(unittest.TestCase):
    @contextlib.contextmanager
    def on_triton(self, expected=None):
        """Name Triton, and require that it served every op, or that the ops' back ends were `expected`."""
        with use_backend("triton"), trace() as calls:
            yield calls
        self.assertNotEqual(calls, [], "no op ran")
        self.assertEqual([call.backend for call in calls], expected or ["triton"] * len(calls))

    def assert_matches_stock(self, stock, inputs, dtype="float32", fused=None, expected=None):
        with self.on_triton(expected), poisoned_buffers():
            ours = results(fused or patched(stock), inputs)
        exact = exact_results(stock, inputs)
        assert_accurate(ours, stock_results(stock, inputs, dtype), exact, dtype)
        return ours, exact

    def assert_close(self, found, expected, tolerance=1e-5):
        """Each array is within `tolerance` of its largest value, or of 1."""
        self.assertEqual(found.keys(), expected.keys())
        for name, values in expected.items():
            allowed = tolerance * max(1, np.abs(values).max())
            np.testing.assert_allclose(found[name], values, 0, allowed, equal_nan=False, err_msg=name)
