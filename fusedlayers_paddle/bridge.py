"""The autograd bridge: one `PyLayer` for each program, with guards on its weak points."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from fusedlayers.ops.program import Program, Tape, run_backward
from fusedlayers_paddle import compat


def run(program: Program, varying: tuple[str, ...], tensors: Sequence[Tensor]) -> Any:
    trainable = [tensor for tensor in tensors if not tensor.stop_gradient] if paddle.is_grad_enabled() else []
    if not trainable:
        return _one_or_several(on_device(program.host, program.forward, varying, tensors)[0])

    # As separate arguments, tensors that a `paddle.grad` call does not ask about would make it raise.
    # And the context would keep the frozen ones, which `recompute` has to free.
    node, needed = _Node(), tuple([not tensor.stop_gradient for tensor in tensors])
    out = _Function.apply(node, lambda: (program, varying, tensors, needed), trainable)
    for result in (out,) if program.op.results == 1 else out:
        result.register_hook(functools.partial(_refuse_second_backward, weakref.ref(node)))
    return out


def on_device(host: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    with paddle.device.device_guard(host.place), compat.autocast_off():
        return function(*arguments)


def contiguous(x: Tensor) -> Tensor:
    """`Tensor.contiguous` would change the caller's tensor in place."""
    return x if x.is_contiguous() else x.clone()


def _one_or_several(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class _Node:
    """What backward needs, besides tensors. After forward only the context refers to it."""

    tape: Tape
    versions: list[int]  # of the kept inputs

    def name(self, index: int) -> str:
        return (*self.tape.varying, *self.tape.program.request.fixed)[index]


def _refuse_second_backward(node: weakref.ref[_Node], grad: Tensor) -> None:
    """Paddle frees the context after one backward even with `retain_graph`, and a second would crash."""
    if node() is None:
        raise RuntimeError(
            "the fused kernels allow one backward for each forward: for retain_graph=True, "
            "run forward under fusedlayers.use_backend('portable')"
        )


class _Function(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, node: _Node, call: Callable[[], Any], trainable: list[Tensor]) -> Any:
        program, varying, tensors, needed = call()
        (*results, bundle), node.tape = on_device(program.host, program.forward, varying, tensors, needed)
        kept = [tensors[index] for index in node.tape.recording.kept]
        ctx.node, node.versions = node, [tensor.inplace_version for tensor in kept]
        ctx.save_for_backward(*kept, bundle)
        return _one_or_several(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> list[Tensor]:
        if paddle.is_grad_enabled():
            raise RuntimeError("the fused kernels have no second derivative, so create_graph=True is refused")
        node, tape, saved = ctx.node, ctx.node.tape, ctx.saved_tensor()
        for index, tensor, version in zip(tape.recording.kept, saved, node.versions, strict=False):
            if tensor.inplace_version > version:
                raise RuntimeError(f"{node.name(index)} was changed in place between forward and backward")

        grads = on_device(tape.program.host, run_backward, tape, [*saved, *map(contiguous, upstream)])
        results, seen = [], set(map(id, upstream))
        for index, grad in enumerate(grads):
            if grad is None:
                continue
            if grad.shape != (shape := list(tape.layouts[index][0])):  # Paddle would accept it
                raise RuntimeError(f"{node.name(index)} has shape {shape}, but its gradient {grad.shape}")
            # Paddle adds to a gradient in place, so the terms of a sum cannot share one.
            results.append(grad.clone() if id(grad) in seen else grad)
            seen.add(id(grad))
        return results
