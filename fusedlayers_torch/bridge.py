"""The one autograd bridge: runs any core op on torch tensors.

Eager calls go through a plain `autograd.Function`, or through nothing when no gradient is wanted.
Under `torch.compile` or a dispatch mode the same op runs inside two custom ops.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from fusedlayers import dispatch
from fusedlayers.dispatch import PORTABLE, Call
from fusedlayers.ops.calls import run_backward, run_forward
from fusedlayers.ops.op import OPS, Layout, Op
from fusedlayers.plan import Planner
from fusedlayers_torch.host import TorchHost, host_for

_Callable = TypeVar("_Callable", bound=Callable[..., Any])
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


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
    if type(x) not in _PLAIN_TYPES:
        return "the input is a tensor subclass"
    return None


@_run_while_compiling
def record_portable(op: str, reason: str) -> None:
    """Note in the trace that `op` runs `portable`. Compiled code notes it once, as it compiles."""
    dispatch.record(Call(op, PORTABLE, reason))


@_run_while_compiling
def _choose(
    op: str, names: tuple[str, ...], device: torch.device, dtype: str, obstacle: str | None
) -> tuple[str, str]:
    if device.type not in ("cuda", "cpu"):
        obstacle = f"there are no kernels for {device.type} devices"
    return dispatch.choose(op, names, host_for(device).chip, dtype, obstacle)[1:]


def run_fused(op: type[Op], options: Any, inputs: Any) -> Tensor | None:
    """Run `op` on kernels, or return None if the caller should run its `portable` form."""
    device = inputs.x.device
    backend, reason = _choose(
        op.name, dispatch.named_backends, device, options.compute_dtype, op.obstacle(options, inputs)
    )
    if backend == PORTABLE:
        record_portable(op.name, reason)
        return None
    keep = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in inputs if tensor is not None])
    # A seed tensor from torch's generator replays under checkpointing and changes at each graph replay.
    needs_seed = op.needs_seed(options)
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        if needs_seed:
            inputs = inputs._replace(seed=torch.randint(2**31, (2,), dtype=torch.int32, device=device))
        words = ",".join([op.name, backend, *(value for value in options if isinstance(value, str))])
        numbers = [float(value) for value in options if not isinstance(value, str)]
        fields = [index for index, tensor in enumerate(inputs) if tensor is not None]
        return _forward_op([inputs[index] for index in fields], fields, words, numbers, reason, keep)[0]

    host, call = host_for(device), Call(op.name, backend, reason)
    if needs_seed:
        inputs = inputs._replace(seed=_on_device(host, TorchHost.draw_seed))
    if keep:
        return _Function.apply((host, call, options), *inputs)
    return _on_device(host, run_forward, call, options, inputs, False)[0]


def _on_device(host: TorchHost, function: Callable[..., Any], *arguments: Any) -> Any:
    if host.index is None or host.index == torch._C._cuda_getDevice():
        return function(host, *arguments)
    with torch.cuda.device(host.index):
        return function(host, *arguments)


def _backward(
    host: TorchHost, call: Call, options: Any, tensors: Sequence[Any], grad: Tensor, needed: tuple[bool, ...]
) -> list[Any]:
    with torch._C._DisableAutocast():  # backward may be called inside a region that forward was not in
        return _on_device(host, run_backward, call, options, tensors, grad.contiguous(), needed)


def _refuse_double_backward(op: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"the {op} kernels have no second derivative: for create_graph=True, "
            "run forward under fusedlayers.use_backend('portable')"
        )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[TorchHost, Call, Any], *inputs: Tensor | None) -> Tensor:
        host, call, options = ctx.request = request
        out, *saved = _on_device(host, run_forward, call, options, inputs, True)
        ctx.save_for_backward(*inputs, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        host, call, options = ctx.request
        _refuse_double_backward(call.op)
        return None, *_backward(host, call, options, ctx.saved_tensors, grad, ctx.needs_input_grad[1:])


class _Request(NamedTuple):
    """What `run_fused` flattened into a custom op's arguments."""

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

    def layouts(self) -> list[Layout | None]:
        plan = Planner(self.host, 0, False)
        return OPS[self.call.op](
            dispatch.load_backend(self.call.backend), plan, self.options, self.inputs
        ).layouts()


@torch.library.custom_op("fusedlayers::forward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _forward_op(
    tensors: list[Tensor], fields: list[int], words: str, numbers: list[float], reason: str, keep: bool
) -> list[Tensor]:
    host, *request = _Request.decode(tensors, fields, words, numbers, reason)
    return [tensor for tensor in _on_device(host, run_forward, *request, keep) if tensor is not None]  # type: ignore[arg-type]


@_forward_op.register_fake
def _forward_shapes(
    tensors: list[Tensor], fields: list[int], words: str, numbers: list[float], reason: str, keep: bool
) -> list[Tensor]:
    layouts = _Request.decode(tensors, fields, words, numbers).layouts()[: None if keep else 1]
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in filter(None, layouts)]


@torch.library.custom_op("fusedlayers::backward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _backward_op(
    grad: Tensor,
    saved: list[Tensor],
    tensors: list[Tensor],
    fields: list[int],
    words: str,
    numbers: list[float],
    needed: list[int],
) -> list[Tensor]:
    host, call, options, inputs = request = _Request.decode(tensors, fields, words, numbers)
    remaining, wanted = iter(saved), [fields[index] for index in needed]
    kept = [layout and next(remaining) for layout in request.layouts()[1:]]
    grads = _backward(
        host, call, options, (*inputs, *kept), grad, tuple(field in wanted for field in range(len(inputs)))
    )
    return [grads[field] for field in wanted]


@_backward_op.register_fake
def _backward_shapes(
    grad: Tensor,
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
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_op(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    fields, words, numbers = ctx.request
    _refuse_double_backward(words.split(",")[0])
    kept = ctx.saved_tensors
    tensors, saved = list(kept[: len(fields)]), list(kept[len(fields) :])
    needed = [index for index, flag in enumerate(ctx.needs_input_grad[0]) if flag]
    found = dict(
        zip(needed, _backward_op(grads[0], saved, tensors, fields, words, numbers, needed), strict=True)
    )
    return [found.get(index) for index in range(len(fields))], None, None, None, None, None


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_backward_op)
