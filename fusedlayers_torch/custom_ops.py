"""The autograd bridge under `torch.compile` or a dispatch mode: any program as a pair of custom ops.

The request travels as text, so that a compiled graph which is cached on disk stands alone.
The text holds our version, so that another release does not load that graph.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlayers import __version__
from fusedlayers.ops import request_text
from fusedlayers.ops.op import OPS
from fusedlayers.ops.program import Program, Request, declared_layouts, program_for
from fusedlayers.runtime.host import TensorLayout
from fusedlayers.runtime.layout import MOST_JOINED_BYTES
from fusedlayers_torch import bridge, compat, modes
from fusedlayers_torch.host import host_for


class _Decoded:
    """A request's text, and its latest program. A guard is far cheaper than reading each weight's layout."""

    def __init__(self, text: str) -> None:
        self.request, self.varying, _ = request_text.decode(text)
        self._latest: tuple[weakref.ref[Program], Callable[..., bool]] | None = None

    def program(self, tensors: Sequence[Tensor]) -> Program:
        host, fixed, latest = host_for(tensors[0].device), tensors[len(self.varying) :], self._latest
        program = latest[0]() if latest and latest[1](*fixed) else None
        if program is None or program.host is not host:
            program = program_for(host, self.request, fixed)
            if self.varying and fixed:  # the other ops' sizes may change at each call
                self._latest = weakref.ref(program), compat.layout_guard(fixed)
        return program


_decode = functools.lru_cache(maxsize=1024)(_Decoded)


@compat.run_while_compiling
def _encode(lists: list[Any]) -> str:
    """Dynamo cannot pass a named tuple that the traced code has built."""
    return request_text.encode(lists)


def run(request: Request, varying: tuple[str, ...], tensors: list[Tensor]) -> Any:
    needed = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
    text = _encode(request_text.as_lists((request, varying, __version__), modes.constant))
    results = _forward(tensors, text, needed)
    return bridge.one_or_several(results[:-1] if any(needed) else results)


def _program(tensors: Sequence[Tensor], text: str) -> tuple[Program, tuple[str, ...]]:
    decoded = _decode(text)
    return decoded.program(tensors), decoded.varying


def _fixed_layouts(tensors: Sequence[Tensor]) -> tuple[TensorLayout, ...]:
    """Of tensors that may be fake."""
    return tuple((tuple(map(int, x.shape)), x.dtype, x.device, ()) for x in tensors)


@torch.library.custom_op("fusedlayers::run", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _forward(tensors: list[Tensor], text: str, needed: list[bool]) -> list[Tensor]:
    program, varying = _program(tensors, text)
    flags = tuple(needed) if any(needed) else None
    return bridge.on_device(program.host, program.forward, varying, tensors, flags)[0]


@_forward.register_fake
def _forward_shapes(tensors: list[Tensor], text: str, needed: list[bool]) -> list[Tensor]:
    request, varying, host = _decode(text).request, _decode(text).varying, host_for(tensors[0].device)
    if varying:
        given = [(x.shape, x.dtype, x.device, x.stride()) for x in tensors[: len(varying)]]
        fixed, flags = _fixed_layouts(tensors[len(varying) :]), tuple(needed) if any(needed) else None
        layouts = Program(host, request, fixed).traced_layouts(varying, given, flags)
    else:
        layouts = declared_layouts(host, request, tensors, any(needed))
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts]


@functools.lru_cache(maxsize=1024)
def _group(first_fixed: int, fixed: tuple[TensorLayout, ...], needed: tuple[bool, ...]) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    for index in itertools.compress(range(len(needed)), needed):
        key: Any = index
        if index >= first_fixed:
            shape, dtype = fixed[index - first_fixed][:2]
            size = math.prod(shape) * dtype.itemsize
            if 0 < size <= MOST_JOINED_BYTES and size % 16 == 0:  # optimisers want aligned gradients
                key = dtype, len(shape) > 1
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _groups(tensors: Sequence[Tensor], text: str, needed: list[bool]) -> list[list[int]]:
    """The inputs whose gradients share each result of backward. A compiled graph spends time on each."""
    count = len(_decode(text).varying) or len(tensors)
    return _group(count, _fixed_layouts(tensors[count:]), tuple(needed))


def _end_to_end(parts: list[Tensor]) -> Tensor:
    """With no copy if they lie so at the start of their buffer, as a plan's matrices mostly do."""
    first = parts[0]
    *starts, end = itertools.accumulate([part.nbytes for part in parts], initial=first.data_ptr())
    size, found = end - starts[0], list(map(Tensor.data_ptr, parts))
    if first.storage_offset() or size > first.untyped_storage().nbytes() or starts != found:
        return compat.flatten(parts)
    return compat.reinterpret(first, (size // first.itemsize,), (1,), 0)


@torch.library.custom_op("fusedlayers::run_backward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _backward(
    grads: list[Tensor], bundle: Tensor, tensors: list[Tensor], text: str, needed: list[bool]
) -> list[Tensor]:
    program, varying = _program(tensors, text)
    tape = bridge.on_device(program.host, program.bind, varying, tensors, tuple(needed))[0]
    saved = [*map(tensors.__getitem__, tape.recording.kept), bundle]
    found: list[Any] = bridge.backward(tape, saved, grads)
    results, taken = [], {grad.data_ptr() for grad in (*grads, bundle)}
    groups = _group(len(varying), program.fixed, tuple(needed)) if varying else _groups(tensors, text, needed)
    for group in groups:
        if len(group) > 1:
            results.append(_end_to_end([found[index] for index in group]))
            continue
        # A custom op's results may share no memory, but a gradient may be a part of a larger one,
        # and the terms of a sum have the same one.
        grad = found[group[0]]
        is_shared = grad.data_ptr() in taken or grad.untyped_storage().nbytes() > grad.nbytes
        results.append(grad.clone() if is_shared else grad)
        taken.add(grad.data_ptr())
    return results


@_backward.register_fake
def _backward_shapes(
    grads: list[Tensor], bundle: Tensor, tensors: list[Tensor], text: str, needed: list[bool]
) -> list[Tensor]:
    groups = [[tensors[index] for index in group] for group in _groups(tensors, text, needed)]
    return [
        group[0].new_empty(sum(map(Tensor.numel, group)) if len(group) > 1 else group[0].shape)
        for group in groups
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.text, ctx.needed = inputs
    results = OPS[_decode(ctx.text).request.op].results
    ctx.layouts = [(result.shape, result.dtype) for result in output[:results]]
    ctx.save_for_backward(*tensors, *output[results:])
    ctx.mark_non_differentiable(*output[results:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    bridge.refuse_double_backward()
    *tensors, bundle = ctx.saved_tensors
    upstream = [
        bundle.new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(grads, ctx.layouts, strict=False)
    ]
    results = _backward(upstream, bundle, tensors, ctx.text, ctx.needed)
    found: dict[int, Tensor] = {}
    for group, result in zip(_groups(tensors, ctx.text, ctx.needed), results, strict=True):
        parts = result.split([tensors[index].numel() for index in group]) if len(group) > 1 else [result]
        found |= {index: part.view(tensors[index].shape) for index, part in zip(group, parts, strict=True)}
    return list(map(found.get, range(len(tensors)))), None, None


_forward.register_autograd(_differentiate, setup_context=_save)
