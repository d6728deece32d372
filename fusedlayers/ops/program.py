"""Runs an op on a framework's tensors. This is all that an autograd bridge calls.

An op's inputs are *fixed*, such as parameters, or *varying*: those that `Op.axes` lists. A program serves one
layout of the fixed inputs, and any sizes of the varying ones.
"""

import contextlib
import functools
import operator
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedlayers import dispatch
from fusedlayers.dispatch import Call
from fusedlayers.ops.op import OPS, Layout
from fusedlayers.ops.recording import Recording
from fusedlayers.runtime import arena
from fusedlayers.runtime.host import Host, Tensor, TensorLayout, contiguous_strides
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import Sizes

LOOKS_AHEAD = os.environ.get("FUSEDLAYERS_LOOK_AHEAD") != "0"
CACHED_STEPS = 16384  # a step takes up to 2 KiB

Needed = tuple[bool, ...] | None  # which inputs want a gradient, the varying ones first


class Request(NamedTuple):
    op: str
    backend: str
    options: Any
    fixed: tuple[str, ...]  # the names of those inputs
    calls: tuple[Call, ...] = ()  # what `trace` lists for it


class Tape(NamedTuple):
    """What backward needs of a forward call, besides tensors."""

    program: "Program"
    varying: tuple[str, ...]
    layouts: tuple[TensorLayout, ...]  # of all the inputs
    needed: Needed
    misaligned: tuple[int, ...]
    recording: Recording
    variables: list[int]


def _misaligned(addresses: list[int]) -> tuple[int, ...]:
    if not functools.reduce(operator.or_, addresses, 0) % 16:
        return ()
    return tuple([index for index, address in enumerate(addresses) if address % 16])


class Program:
    def __init__(self, host: Host, request: Request, fixed: tuple[TensorLayout, ...]) -> None:
        self.host, self.request, self.fixed = host, request, fixed
        self.op = OPS[request.op]
        self.step_count = 0
        self._axes = self.op.axes(request.options)
        self._recordings: dict[Any, list[Recording]] = {}
        self._latest: tuple[Any, Any] = None, None  # a call's form, and its tape
        _all_programs.add(self)

    def _abstract(
        self, names: Sequence[str], layouts: Sequence[TensorLayout]
    ) -> tuple[tuple[Any, ...], dict[Any, int]]:
        """The layouts with a label in place of each open size and stride, and the labels' values."""
        values: dict[Any, int] = {}
        forms = []
        for name, (shape, dtype, device, strides) in zip(names, layouts, strict=False):
            if 0 in shape:
                return tuple(layouts[: len(names)]), {}
            form = [
                label if label != "." and values.setdefault(label, size) == size else size
                for label, size in zip(self._axes[name].ljust(len(shape), "."), shape, strict=False)
            ]
            labels = [f"{name} {axis}" for axis in range(len(shape))] if name in self.op.STRIDED else []
            values.update(zip(labels, strides, strict=False))
            forms.append((tuple(form), dtype, device, tuple(labels)))
        return tuple(forms), values

    def _record(self, key: tuple[Any, ...], values: dict[Any, int]) -> Recording:
        varying, forms, needed, misaligned, allows_tf32 = key
        sizes, plan = Sizes(list(values.values())), Planner(self.host, allows_tf32)
        symbols, inputs = dict(zip(values, sizes.variables, strict=True)), {}
        named = zip((*varying, *self.request.fixed), (*forms, *self.fixed), strict=True)
        for index, (name, (form, dtype, device, steps)) in enumerate(named):
            if device != self.host.device:
                raise RuntimeError(f"{name} is not a plain tensor on {self.host.device}, as the others are")
            shape, strides = (tuple([symbols.get(size, size) for size in sizes]) for sizes in (form, steps))
            strides = strides if name in self.op.STRIDED else contiguous_strides(shape)
            inputs[name] = plan.given(shape, dtype, index not in misaligned, strides)
        kernels = dispatch.load_backend(self.request.backend)
        op = self.op(kernels, plan, self.request.options, self.op.inputs_from(inputs))
        return Recording(op, sizes, inputs, needed, self.request.calls)

    def tape(
        self, varying: tuple[str, ...], layouts: tuple[TensorLayout, ...], needed: Needed, misaligned: Any
    ) -> Tape:
        forms, values = self._abstract(varying, layouts)
        key, variables = (varying, forms, needed, misaligned, self.host.allows_tf32()), list(values.values())
        for recording in self._recordings.get(key, ()):
            if recording.fits(*variables) is not None:
                break
        else:
            recording = self._add(key, values)
        return Tape(self, varying, layouts, needed, misaligned, recording, variables)

    def _add(self, key: tuple[Any, ...], values: dict[Any, int]) -> Recording:
        """On a GPU the first call records every size class, so that all their kernels compile together."""
        added = [self._record(key, values)]
        is_first = all((known[0], known[2]) != (key[0], key[2]) for known in self._recordings)
        if values and is_first and self.host.gpu is not None and LOOKS_AHEAD:
            for sizes in self.op.other_sizes():
                other = {label: sizes.get(label, value) for label, value in values.items()}
                if all(recording.fits(*other.values()) is None for recording in added):
                    with contextlib.suppress(ValueError):  # these sizes do not suit a fixed one
                        added.append(self._record(key, other))
        self._recordings[key] = [*self._recordings.get(key, ()), *added]
        _cache.grow(self, sum(recording.step_count for recording in added))
        return added[0]

    def bind(
        self, varying: tuple[str, ...], tensors: Sequence[Tensor], needed: Needed
    ) -> tuple[Tape, list[int]]:
        """Also the tensors' addresses."""
        host = self.host
        layouts, addresses = host.layouts(tensors[: len(varying)]), host.addresses(tensors)
        if not all(addresses):
            _refuse_missing_memory((*varying, *self.request.fixed), layouts + self.fixed, addresses)
        form = layouts, varying, needed, _misaligned(addresses), host.allows_tf32()
        latest, tape = self._latest
        if form != latest:
            tape = self.tape(varying, layouts + self.fixed, needed, form[3])
            self._latest = form, tape
        return tape, addresses

    def forward(
        self, varying: tuple[str, ...], tensors: Sequence[Tensor], needed: Needed = None
    ) -> tuple[list[Tensor], Tape]:
        """`tensors` are contiguous, but for `Op.STRIDED`. With `needed`, the bundle follows the results."""
        tape, addresses = self.bind(varying, tensors, needed)
        results = tape.recording.plan("forward").run(tensors, addresses, tape.variables)
        dispatch.record_all(tape.recording.calls)
        return results, tape

    def traced_layouts(
        self, varying: tuple[str, ...], layouts: Sequence[TensorLayout], needed: Needed
    ) -> list[Layout]:
        """Of what `forward` returns, for a compiler whose sizes may be symbols of its own."""
        forms, values = self._abstract(varying, layouts)
        forms = tuple(
            (tuple(size if isinstance(size, str) else int(size) for size in form), *rest)
            for form, *rest in forms
        )
        examples = next(iter(self.op.other_sizes()))
        key = varying, forms, needed, (), self.host.allows_tf32()
        recording = self._record(key, {label: examples.get(label, 1) for label in values})
        return recording.result_layouts(list(values.values()))


def declared_layouts(host: Host, request: Request, tensors: Sequence[Tensor], keep: bool) -> list[Layout]:
    """As `Program.traced_layouts`, for an op whose inputs are all fixed."""
    kind, plan = OPS[request.op], Planner(host, False)
    inputs = kind.inputs_from(dict(zip(request.fixed, tensors, strict=True)))
    layouts: list[Any] = kind(None, plan, request.options, inputs).layouts()
    saved = [plan.bytes(Slot(0, *layout)) for layout in layouts[kind.results :] if layout]
    return layouts[: kind.results] + [((arena.end_to_end(saved)[1] // 4,), plan.int32)] * keep


def _refuse_missing_memory(names: Sequence[str], layouts: Sequence[Any], addresses: list[int]) -> None:
    for name, layout, address in zip(names, layouts, addresses, strict=True):
        if not address and 0 not in layout[0]:
            raise RuntimeError(f"{name} has no memory of its own, or that memory was freed")


def run_backward(tape: Tape, tensors: list[Tensor], joins: bool = False) -> list[Tensor | None]:
    """A gradient for each input that needs one, from the kept inputs, the bundle and the results' gradients.

    A hook on saved tensors, or an assignment to a parameter's data, may have changed any of them.
    If it `joins`, the parameters' gradients are parts of one allocation.
    """
    program, recording = tape.program, tape.recording
    host, count = program.host, len(recording.kept)
    *results, bundle = recording.result_layouts(tape.variables)
    expected = [tape.layouts[index] for index in recording.kept]
    expected += [
        (shape, dtype, host.device, contiguous_strides(shape)) for shape, dtype in (bundle, *results)
    ]
    layouts, addresses = list(host.layouts(tensors)), host.addresses(tensors)
    if layouts != expected or not all(addresses) or _misaligned(addresses):
        names = [(*tape.varying, *program.request.fixed)[index] for index in recording.kept]
        names += ["what forward saved", *["the result's gradient"] * len(results)]
        _refuse_missing_memory(names, layouts, addresses)
        for name, found, layout in zip(names, layouts, expected, strict=True):
            if found[:3] != layout[:3]:
                raise RuntimeError(f"backward needs {name} as {layout[:3]}, but it is {found[:3]}")
        tape, tensors = _fitted(tape, names, tensors, count)
        addresses = host.addresses(tensors)
    plan = tape.recording.plan("joined backward" if joins and tape.varying else "backward")
    return plan.run(tensors, addresses, tape.variables)


def _fitted(tape: Tape, names: list[str], tensors: list[Tensor], count: int) -> tuple[Tape, list[Tensor]]:
    """A strided input gets a plan for its new strides. Any other tensor is copied if it does not fit."""
    program, tensors = tape.program, list(tensors)
    host, layouts, misaligned = program.host, list(tape.layouts), set(tape.misaligned)
    found = zip(names, host.layouts(tensors), host.addresses(tensors), strict=True)
    for place, (name, layout, address) in enumerate(found):
        (shape, dtype, _, strides), index = layout, tape.recording.kept[place] if place < count else -1
        steps = zip(shape, strides, contiguous_strides(shape), strict=True)
        if name in program.op.STRIDED:
            layouts[index] = layout
            misaligned |= {index} if address % 16 else set()
        elif (address % 16 and index not in misaligned) or any(n > 1 and a != b for n, a, b in steps):
            source, tensors[place] = tensors[place], host.allocator(tuple(shape), dtype)()
            host.copy(tensors[place], source)
    program = _cache.find(host, program.request, tuple(layouts[len(tape.varying) :]))
    return program.tape(tape.varying, tuple(layouts), tape.needed, tuple(sorted(misaligned))), tensors


class _Cache:
    """The programs that were used last. A module also holds the ones that it runs."""

    def __init__(self) -> None:
        self.programs: OrderedDict[tuple[Any, ...], Program] = OrderedDict()
        self.step_count, self.lock = 0, threading.Lock()

    def find(self, host: Host, request: Request, fixed: tuple[TensorLayout, ...]) -> Program:
        key = host, request, fixed
        with self.lock:
            program = self.programs.pop(key, None) or Program(*key)
            self.programs[key] = program
        return program

    def grow(self, program: Program, steps: int) -> None:
        with self.lock:
            program.step_count += steps
            self.step_count += steps
            if self.step_count > CACHED_STEPS:
                self.step_count = sum(program.step_count for program in self.programs.values())
                while self.step_count > CACHED_STEPS * 3 // 4 and len(self.programs) > 1:
                    self.step_count -= self.programs.popitem(last=False)[1].step_count


_cache = _Cache()
_all_programs: weakref.WeakSet[Program] = weakref.WeakSet()


def program_for(host: Host, request: Request, fixed: Sequence[Tensor]) -> Program:
    return _cache.find(host, request, host.layouts(fixed))


def release_plans() -> None:
    """Drop every plan and its CUDA graph. Later calls plan again, with the kernels that are compiled."""
    with _cache.lock:
        _cache.programs.clear()
        _cache.step_count = 0
        for program in list(_all_programs):
            program._recordings, program._latest, program.step_count = {}, (None, None), 0


def release_unused_plans() -> None:
    """Drop the plans that no module holds."""
    with _cache.lock:
        _cache.programs.clear()
        _cache.step_count = 0
