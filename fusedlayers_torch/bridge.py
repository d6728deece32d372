"""The autograd bridge for eager calls: one node for each program, or none if no gradient is wanted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlayers.ops.program import Program, Tape, run_backward
from fusedlayers.runtime.host import Host
from fusedlayers_torch import compat


def run(program: Program, varying: tuple[str, ...], tensors: Sequence[Tensor]) -> Any:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return _apply((program, varying), *tensors)
    return one_or_several(on_device(program.host, program.forward, varying, tensors)[0])


def one_or_several(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def on_device(host: Host, function: Callable[..., Any], *arguments: Any) -> Any:
    if host.gpu is None or host.gpu == compat.current_gpu():
        return function(*arguments)
    with torch.cuda.device(host.gpu):
        return function(*arguments)


def backward(tape: Tape, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
    return on_device(tape.program.host, run_backward, tape, [*saved, *map(_in_memory, grads)], True)


def _in_memory(grad: Tensor) -> Tensor:
    """Autograd may hand over a gradient that is sparse, negated lazily, or zeros with no storage."""
    grad = grad if grad.layout == torch.strided else grad.to_dense()
    if not compat.has_storage(grad):
        raise RuntimeError(
            "the fused kernels take no batched gradients: for is_grads_batched, vectorize or vmap over "
            "backward, run forward under fusedlayers.use_backend('portable')"
        )
    if compat.is_zero_tensor(grad):
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad.resolve_neg().contiguous()


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused kernels have no second derivative: for create_graph=True, "
            "run forward under fusedlayers.use_backend('portable')"
        )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Program, tuple[str, ...]], *tensors: Tensor) -> Any:
        program, varying = call
        needed = ctx.needs_input_grad[1:]
        (*results, bundle), ctx.tape = on_device(program.host, program.forward, varying, tensors, needed)
        ctx.save_for_backward(*map(tensors.__getitem__, ctx.tape.recording.kept), bundle)
        return one_or_several(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        # Compiled autograd must not trace into the plan.
        function = torch.compiler.disable(backward) if torch.compiler.is_compiling() else backward
        return None, *function(ctx.tape, ctx.saved_tensors, grads)


_apply = compat.fast_apply(_Function)
