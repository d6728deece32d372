"""The one autograd bridge: runs any core op on torch tensors.

Eager calls go through a plain `autograd.Function`, or through nothing when no gradient is wanted.
Under `torch.compile` or a dispatch mode the same op runs inside two custom ops.
NKI takes neither route: see `neuron.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from fusedlayers import dispatch
from fusedlayers.dispatch import NKI, PORTABLE, Call, Limits
from fusedlayers.ops.chain import (
    Bundled,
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
    run_forward_bundled,
)
from fusedlayers.ops.op import OPS, Layout, Op
from fusedlayers.runtime.planner import Planner
from fusedlayers_torch.host import PLAIN_TYPES, TorchHost, host_for

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def _run_while_compiling(function: _Callable) -> _Callable:
    """`torch.compiler.assume_constant_result`, less its slow import of Dynamo, which loads Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_run_while_compiling
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced by torch 2.11's Dynamo, this is true under compile too


def transform_in_progress(x: Tensor) -> str | None:
    """Why this call has to be made of torch's own ops, whichever back end is named."""
    if _is_exporting():
        return "the model is being exported"
    if torch.jit.is_tracing():
        return "the model is being traced"
    if x.is_meta:
        return "the tensors are on the meta device"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if type(x) not in PLAIN_TYPES:
        return "the input is a tensor subclass"
    return None


@_run_while_compiling
def record_portable(op: str, reason: str) -> None:
    """Note in the trace that `op` runs `portable`. Compiled code notes it once, as it compiles."""
    dispatch.record(Call(op, PORTABLE, reason))


@_run_while_compiling
def _choose(
    op: str, names: tuple[str, ...], device: torch.device, dtype: str, obstacle: str | None, limits: Limits
) -> tuple[str, str]:
    return dispatch.choose(op, names, host_for(device).chip, dtype, obstacle, limits)[1:]


def choose(op: type[Op], options: Any, inputs: Any) -> Call:
    obstacle = op.obstacle(options, inputs)
    limits = dispatch.limits(op.name, options, inputs, torch.is_grad_enabled())
    names, device = dispatch.named_backends, inputs.x.device
    return Call(op.name, *_choose(op.name, names, device, options.compute_dtype, obstacle, limits))


def run_op(op: type[Op], options: Any, inputs: Any) -> Any:
    """Run one op on kernels, or return None if the caller should run its `portable` form."""
    reason = transform_in_progress(inputs.x)
    for field, tensor in zip(op.Inputs._fields, inputs, strict=True):
        if reason is None and tensor is not None and type(tensor) not in PLAIN_TYPES:
            reason = f"{field} is a tensor subclass"  # such as a shard
    call = choose(op, options, inputs) if reason is None else Call(op.name, PORTABLE, reason)
    if call.backend == PORTABLE:
        record_portable(op.name, call.reason)
        return None
    tensors = made_contiguous(inputs, op.STRIDED, Tensor.contiguous)
    return run(tensors[0], [Stage(call, options, op.Inputs(*tensors))])


def fall_back(op: type[Op], x: Tensor, obstacle: str) -> None:
    """Note that `op` runs `portable` for want of a kernel. Raises if only kernel back ends are named."""
    reason = transform_in_progress(x)
    record_portable(
        op.name, reason or _choose(op.name, dispatch.named_backends, x.device, "", obstacle, ())[1]
    )


def is_traced() -> bool:
    """Whether something records torch's ops, and so has to see ours as custom ops."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def run(x: Tensor, stages: Sequence[Stage], move: Move | None = None) -> Any:
    """Run the stages' kernels, each on the result of the one before. Several results come as a tuple."""
    if stages[0].call.backend == NKI:
        return _run_on_neuron(x, stages)
    x = x.contiguous()
    if is_traced():
        for stage in between_moves(stages, move):
            x = _run_custom_op(x, *stage)
        return x
    host = host_for(x.device)
    seed = draw_seed(host) if needs_seed(stages) else None
    return run_chain(host, *link(x, seed, between_moves(stages, move)))


def draw_seed(host: TorchHost) -> Tensor:
    """A tensor from torch's generator replays under checkpointing and changes at each graph replay."""
    return on_device(host, TorchHost.draw_seed)


def run_chain(host: TorchHost, chain: Chain, tensors: Sequence[Tensor | None]) -> Any:
    if _wants_gradients(tensors):
        return _apply((host, chain), *tensors)
    return returned(on_device(host, run_forward, chain, tensors, False), chain.results)


def _run_on_neuron(x: Tensor, stages: Sequence[Stage]) -> Tensor:
    from fusedlayers_torch.neuron import run_stage

    for stage in stages:
        x = run_stage(x, stage)
        _record(stage.call.op, NKI, stage.call.reason)
    return x


@_run_while_compiling
def _record(op: str, backend: str, reason: str) -> None:
    dispatch.record(Call(op, backend, reason))


def _wants_gradients(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _run_custom_op(x: Tensor, call: Call, options: Any, inputs: Any) -> Any:
    inputs = inputs._replace(x=x)
    if OPS[call.op].needs_seed(options):
        inputs = inputs._replace(seed=torch.randint(2**31, (2,), dtype=torch.int32, device=x.device))
    words = ",".join([call.op, call.backend, *(value for value in options if isinstance(value, str))])
    numbers = [float(value) for value in options if not isinstance(value, str)]
    fields = [index for index, tensor in enumerate(inputs) if tensor is not None]
    tensors = [inputs[index] for index in fields]
    results = _forward_op(tensors, fields, words, numbers, call.reason, _wants_gradients(tensors))
    return returned(results, OPS[call.op].results)


def on_device(host: TorchHost, function: Callable[..., Any], *arguments: Any) -> Any:
    if host.index is None or host.index == torch._C._cuda_getDevice():
        return function(host, *arguments)
    with torch.cuda.device(host.index):
        return function(host, *arguments)


def _backward(
    host: TorchHost,
    chain: Chain,
    kept: Sequence[Any],
    grads: Sequence[Tensor],
    needed: tuple[bool, ...],
    bundled: Bundled = (),
) -> list[Any]:
    if not all(map(torch._C._has_storage, grads)):
        raise RuntimeError(
            "the fused kernels take no batched gradients: for is_grads_batched, vectorize or vmap over "
            "backward, run forward under fusedlayers.use_backend('portable')"
        )
    kept = made_contiguous(kept, chain.strided, Tensor.contiguous)  # a saved-tensor hook may change strides
    with torch._C._DisableAutocast():  # backward may be called inside a region that forward was not in
        return on_device(
            host, run_backward, chain, kept, [grad.contiguous() for grad in grads], needed, bundled
        )


def _refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused kernels have no second derivative: for create_graph=True, "
            "run forward under fusedlayers.use_backend('portable')"
        )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[TorchHost, Chain], *tensors: Tensor | None) -> Any:
        host, chain = ctx.request = request
        results, ctx.bundled = on_device(host, run_forward_bundled, chain, tensors)
        ctx.save_for_backward(*kept_for_backward(chain, tensors, results))
        return returned(results, chain.results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_double_backward()
        host, chain = ctx.request
        backward = _backward
        if torch.compiler.is_compiling():  # compiled autograd, which must not trace into the plan
            backward = torch.compiler.disable(_backward)
        return None, *backward(host, chain, ctx.saved_tensors, grads, ctx.needs_input_grad[1:], ctx.bundled)


# Skips the Python half of `Function.apply`, which serves only torch.func.
_apply = super(torch.autograd.Function, _Function).apply  # type: ignore[misc]


class _Request(NamedTuple):
    """What `_run_custom_op` flattened into a custom op's arguments."""

    host: TorchHost
    call: Call
    options: Any
    inputs: Any

    @classmethod
    def decode(
        cls, tensors: list[Tensor], fields: list[int], words: str, numbers: list[float], reason: str = ""
    ) -> Self:
        name, backend, *texts = words.split(",")
        op, next_text, next_number = OPS[name], iter(texts).__next__, iter(numbers).__next__
        options = op.Options._make(
            next_text() if kind is str else kind(next_number())
            for kind in op.Options.__annotations__.values()
        )
        present = dict(zip(fields, tensors, strict=True))
        inputs = op.Inputs._make(present.get(index) for index in range(len(op.Inputs._fields)))
        return cls(host_for(tensors[0].device), Call(name, backend, reason), options, inputs)

    @property
    def results(self) -> int:
        return OPS[self.call.op].results

    def link(self) -> tuple[Chain, list[Any]]:
        return link(self.inputs.x, None, [Stage(self.call, self.options, self.inputs)])

    def layouts(self) -> list[Layout | None]:
        plan = Planner(self.host, 0, False)
        return OPS[self.call.op](
            dispatch.load_backend(self.call.backend), plan, self.options, self.inputs
        ).layouts()


@torch.library.custom_op("fusedlayers::forward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _forward_op(
    tensors: list[Tensor], fields: list[int], words: str, numbers: list[float], reason: str, keep: bool
) -> list[Tensor]:
    request = _Request.decode(tensors, fields, words, numbers, reason)
    return [
        tensor for tensor in on_device(request.host, run_forward, *request.link(), keep) if tensor is not None
    ]


@_forward_op.register_fake
def _forward_shapes(
    tensors: list[Tensor], fields: list[int], words: str, numbers: list[float], reason: str, keep: bool
) -> list[Tensor]:
    request = _Request.decode(tensors, fields, words, numbers)
    layouts = request.layouts()[: None if keep else request.results]
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in filter(None, layouts)]


@torch.library.custom_op("fusedlayers::backward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _backward_op(
    grads: list[Tensor],
    saved: list[Tensor],
    tensors: list[Tensor],
    fields: list[int],
    words: str,
    numbers: list[float],
    needed: list[int],
) -> list[Tensor]:
    request, remaining = _Request.decode(tensors, fields, words, numbers), iter(saved)
    chain, linked = request.link()
    kept = [*linked, None, *(layout and next(remaining) for layout in request.layouts()[request.results :])]
    wanted = [index and index + 1 for index in needed]  # the chain has a place for a seed after `x`
    flags = tuple(index in wanted for index in range(len(linked)))
    found = _backward(request.host, chain, kept, grads, flags)
    # A custom op's results may share no memory, but parts of a joined weight are views of one gradient,
    # and the terms of a sum have the same one.
    results = [grads[0]]
    for grad in map(found.__getitem__, wanted):
        shared = any(grad is other for other in results) or grad.untyped_storage().nbytes() > grad.nbytes
        results.append(grad.clone() if shared else grad)
    return results[1:]


@_backward_op.register_fake
def _backward_shapes(
    grads: list[Tensor],
    saved: list[Tensor],
    tensors: list[Tensor],
    fields: list[int],
    words: str,
    numbers: list[float],
    needed: list[int],
) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in needed]


def _save_for_backward_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, *ctx.request = inputs[:4]
    results = OPS[inputs[2].partition(",")[0]].results
    ctx.layouts = [(result.shape, result.dtype) for result in output[:results]]
    ctx.save_for_backward(*tensors, *output[results:])
    ctx.mark_non_differentiable(*output[results:])
    ctx.set_materialize_grads(False)


def _differentiate_op(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    fields, words, numbers = ctx.request
    _refuse_double_backward()
    kept = ctx.saved_tensors
    tensors, saved = list(kept[: len(fields)]), list(kept[len(fields) :])
    needed = [index for index, flag in enumerate(ctx.needs_input_grad[0]) if flag]
    upstream = [
        tensors[0].new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(grads, ctx.layouts, strict=False)
    ]
    found = dict(
        zip(needed, _backward_op(upstream, saved, tensors, fields, words, numbers, needed), strict=True)
    )
    for_numbers: Any = None if numbers else []  # torch takes an empty list for a list of tensors
    return [found.get(index) for index in range(len(fields))], None, None, for_numbers, None, None


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_backward_op)
