"""One call of each stand-alone op, for the suites that put them through torch's machinery."""

import functools
from typing import NamedTuple

import torch.nn.functional as F

from fusedlayers_torch import functional
from tests.ops import ada_norm, cross_entropy, mhc
from tests.ops.harness import Draws


class OpCall(NamedTuple):
    fused: object
    formula: object
    arguments: object  # called with a number of rows and a dtype


def _modulated(function, x, projected):
    return function(x, *projected.chunk(3, -1), unit_offset=True)


def _modulated_arguments(rows, dtype="float32"):
    draw = Draws(dtype)
    return {"x": draw(2, rows, 24), "projected": draw(2, 72)}


def _connected(pre, post, x, phi, b, alphas):
    x_res, x_layer, h_post = pre(x, phi, b, alphas)
    return post(x_layer.tanh(), h_post, x_res)


def _fused_pre(x, phi, b, alphas):
    return mhc.fused_pre(functional, x, phi, b, alphas, sinkhorn_repeat=2)


def _plain_pre(x, phi, b, alphas):
    return mhc.pre_formula(x, phi, b, alphas, 2)


def _loss(function, logits, labels):
    return function(logits, labels, label_smoothing=0.1)


def _projected_arguments(rows, dtype="float32"):
    draw = Draws(dtype)
    labels = draw.labels(27, rows)
    labels[1::3] = -100
    return {"x": draw(rows, 16), "weight": draw(27, 16, scale=0.4), "bias": draw(27), "labels": labels}


def _fused_projected(x, weight, bias, labels):
    return functional.linear_cross_entropy(x, weight, labels, linear_bias=bias)


def _plain_projected(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight, bias), labels)


CALLS = {
    "ada_layer_norm_zero": OpCall(
        functools.partial(_modulated, functional.ada_layer_norm_zero),
        functools.partial(_modulated, ada_norm.formula),
        _modulated_arguments,
    ),
    "cross_entropy": OpCall(
        functools.partial(_loss, functional.cross_entropy),
        functools.partial(_loss, F.cross_entropy),
        lambda rows, dtype="float32": cross_entropy.arguments(rows, 29, dtype),
    ),
    "linear_cross_entropy": OpCall(_fused_projected, _plain_projected, _projected_arguments),
    "mhc": OpCall(
        functools.partial(_connected, _fused_pre, functional.mhc_post),
        functools.partial(_connected, _plain_pre, mhc.post_formula),
        lambda rows, dtype="float32": mhc.pre_arguments(rows, 3, 16, dtype=dtype),
    ),
}
