"""The one autograd bridge: runs any core ops on Paddle tensors, and guards `PyLayer`'s weak points."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.jit.marker import force_dynamic

from fusedlayers import dispatch
from fusedlayers.dispatch import PORTABLE, Call
from fusedlayers.ops.chain import (
    Chain,
    Move,
    Stage,
    between_moves,
    kept_for_backward,
    link,
    made_contiguous,
    needs_seed,
    returned,
    run_backward,
    run_forward,
)
from fusedlayers.ops.op import OPS, Op
from fusedlayers.runtime.host import CPU
from fusedlayers_paddle.host import PaddleHost, contiguous, host_for
from fusedlayers_paddle.precision import autocast_off

STATIC_GRAPH = "a static graph is being built"


def untranslated(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `to_static` run `method` as it is written, so it has to test `paddle.in_dynamic_mode()`.

    A full graph calls it on symbolic tensors. The bytecode translator ends its graph and calls it on real
    ones, and is switched off meanwhile: it would otherwise go on to translate the core.
    """

    @functools.wraps(method)
    def call(*arguments: Any) -> Any:
        translator = paddle.base.core.set_eval_frame(None)
        try:
            return method(*arguments)
        finally:
            paddle.base.core.set_eval_frame(translator)

    return force_dynamic(paddle.jit.not_to_static(call))


def record_portable(op: str, reason: str) -> None:
    """Note in the trace that `op` runs `portable`. A static graph notes it once, as it is built."""
    dispatch.record(Call(op, PORTABLE, reason))


def choose(op: type[Op], options: Any, inputs: Any) -> Call:
    host = host_for(inputs.x)
    obstacle = _storage_obstacle(host, inputs) or op.obstacle(options, inputs)
    chip = host.chip if host else CPU
    limits = dispatch.limits(op.name, options, inputs, paddle.is_grad_enabled())
    return dispatch.choose(op.name, dispatch.named_backends, chip, options.compute_dtype, obstacle, limits)


def fall_back(op: type[Op], obstacle: str) -> str:
    """The reason to give for running `portable`. Raises if only kernel back ends are named."""
    call = dispatch.choose(op.name, dispatch.named_backends, CPU, "", obstacle)
    return call.reason if obstacle in call.reason else obstacle


def run_op(op: type[Op], options: Any, inputs: Any) -> Any:
    """Run one op on kernels, or return None if the caller should run its `portable` form."""
    call = choose(op, options, inputs)
    if call.backend == PORTABLE:
        dispatch.record(call)
        return None
    return run(inputs.x, [Stage(call, options, inputs)])


def run(x: Tensor, stages: Sequence[Stage], move: Move | None = None) -> Any:
    """Run the stages' kernels, each on the result of the one before. Several results come as a tuple."""
    host: Any = host_for(x)
    seed = on_device(host, PaddleHost.draw_seed) if needs_seed(stages) else None
    chain, linked = link(x, seed, between_moves(stages, move))
    tensors = made_contiguous(linked, chain.strided, contiguous)
    trainable = [tensor for tensor in tensors if tensor is not None and not tensor.stop_gradient]
    if not (trainable and paddle.is_grad_enabled()):
        return returned(on_device(host, run_forward, chain, tensors, False), chain.results)

    # As separate arguments, tensors that a `paddle.grad` call does not ask about would make it raise.
    request = _Request(host, chain, tensors)
    out = _Function.apply(request, lambda: tensors, trainable)
    for result in (out,) if chain.results == 1 else out:
        result.register_hook(_refusing_second_backward(weakref.ref(request)))
    return out


def _storage_obstacle(host: PaddleHost | None, inputs: Any) -> str | None:
    """Paddle's own ops move tensors between devices and gather shards; a kernel reads one address."""
    place = inputs.x.place
    if host is None:
        return f"there are no kernels for {place}"
    for field, tensor in zip(inputs._fields, inputs, strict=True):
        if tensor is None:
            continue
        if tensor.is_dist() or not tensor.is_dense():
            return f"{field} is not a dense tensor on one device"
        if not tensor._is_initialized() and 0 not in tensor.shape:
            return f"{field} holds no data"
        if not tensor.place._equals(place):
            return f"the input is on {place}, but {field} is on {tensor.place}"
    return None


def on_device(host: PaddleHost, function: Callable[..., Any], *arguments: Any) -> Any:
    with paddle.device.device_guard(host.place), autocast_off():
        return function(host, *arguments)


class _Request:
    """Holds no tensor, so that `recompute` can free them. After forward only the context refers to it."""

    def __init__(self, host: PaddleHost, chain: Chain, tensors: list[Any]) -> None:
        self.host, self.chain = host, chain
        self.needed = tuple([tensor is not None and not tensor.stop_gradient for tensor in tensors])
        self.shapes = [
            tensor.shape if flag else None for tensor, flag in zip(tensors, self.needed, strict=True)
        ]

    def name(self, index: int) -> str:
        names = ["the input", "the seed"]
        for call, _, fields in self.chain.links:
            names += [f"{call.op}'s {OPS[call.op].Inputs._fields[field]}" for field in fields]
        return names[index] if index < len(names) else "a saved tensor"


def _refusing_second_backward(request: weakref.ref[_Request]) -> Callable[[Tensor], None]:
    """Paddle frees the context after one backward even with `retain_graph`, and a second would crash."""

    def check(grad: Tensor) -> None:
        if request() is None:
            raise RuntimeError(
                "the fused kernels allow one backward for each forward: for retain_graph=True, "
                "run forward under fusedlayers.use_backend('portable')"
            )

    return check


class _Function(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, request: _Request, hidden_tensors: Callable[[], list[Any]], trainable: list[Tensor]
    ) -> Any:
        tensors = hidden_tensors()
        results = on_device(request.host, run_forward, request.chain, tensors, True)
        kept = kept_for_backward(request.chain, tensors, results)
        ctx.request = request
        ctx.versions = [None if tensor is None else tensor.inplace_version for tensor in kept]
        ctx.save_for_backward(*[tensor for tensor in kept if tensor is not None])
        return returned(results, request.chain.results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> list[Tensor]:
        if paddle.is_grad_enabled():
            raise RuntimeError("the fused kernels have no second derivative, so create_graph=True is refused")
        request, remaining = ctx.request, iter(ctx.saved_tensor())
        kept = [None if version is None else next(remaining) for version in ctx.versions]
        for index, tensor in enumerate(kept):
            if tensor is not None and tensor.inplace_version > ctx.versions[index]:
                raise RuntimeError(f"{request.name(index)} was changed in place between forward and backward")

        kept = made_contiguous(kept, request.chain.strided, contiguous)  # a hook may change strides
        upstream = tuple(map(contiguous, upstream))
        grads = on_device(request.host, run_backward, request.chain, kept, upstream, request.needed)
        for index, found in enumerate(grads):
            if found is not None and found.shape != (
                shape := request.shapes[index]
            ):  # Paddle would accept it
                raise RuntimeError(f"{request.name(index)} has shape {shape}, but its gradient {found.shape}")
        # Paddle adds to a gradient in place, so the terms of a sum cannot share one.
        results: list[Tensor] = []
        for found in grads:
            if found is not None:
                results.append(found.clone() if any(found is other for other in results) else found)
        return results
