"""Compiles a model's kernels ahead of its first real call."""

from typing import Any

import paddle
from paddle import nn

from fusedlayers.adapter.buffers import keep_bindings
from fusedlayers_paddle.layer_inputs import check_model


def warm_up(model: nn.Layer, /, *example_inputs: Any, **kwargs: Any) -> None:
    """Compile what calls like this one will need, forward and backward, at other sizes too.

    Call it as the real calls will be made: in the same mode, and under the same `auto_cast` and `no_grad`.
    Give it the same kinds of mask, and a batch of at least two, since a batch of one may be broadcast.
    It runs `model` once, and leaves its buffers, its gradients and the random generators as they were.
    """
    check_model(model)
    generators = {device: paddle.get_rng_state(device) for device in ("cpu", paddle.get_device())}
    # A batch norm holds its statistics as parameters.
    statistics = [
        tensor
        for layer in model.sublayers(True)
        if "BatchNorm" in type(layer).__name__
        for tensor in layer.parameters()
        if tensor.stop_gradient
    ]
    states = [(tensor, tensor.detach().clone()) for tensor in (*model.buffers(), *statistics)]
    bindings = [keep_bindings(layer) for layer in model.sublayers(True)]
    try:
        model(*example_inputs, **kwargs)
    finally:
        for restore in bindings:
            restore()
        with paddle.no_grad():
            for tensor, values in states:
                paddle.assign(values, tensor)
        for device, state in generators.items():
            paddle.set_rng_state(state, device)
