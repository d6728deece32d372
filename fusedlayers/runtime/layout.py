"""Gives each recorded buffer its memory, and turns the recorded steps into a `Plan`.

A result is a tensor of its own, unless small ones are joined. What forward leaves for backward lies in one
more tensor, the *bundle*. Every other buffer is part of one allocation, which lasts for the call.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedlayers.runtime import arena
from fusedlayers.runtime.cuda.launch import KernelLaunch, LaunchRun, Term
from fusedlayers.runtime.host import DType, Host, Splitter, Tensor
from fusedlayers.runtime.plan import Action, Plan, View, evaluate
from fusedlayers.runtime.planner import Planner, Slot, Step, TensorCall
from fusedlayers.runtime.sizes import Size, Sizes

SHARES_MEMORY = True  # tests turn this off, so that a memory checker sees each buffer's bounds
MOST_JOINED_BYTES = 2**25  # a larger result, such as a vocabulary's gradient, must be free to go on its own


class Bundle(NamedTuple):
    whole: Slot
    offsets: dict[int, int]  # by buffer


def buffers_used(steps: Sequence[Step]) -> dict[int, tuple[int, int]]:
    """The first and last step of each buffer, in order of first use."""
    used: dict[int, tuple[int, int]] = {}
    for index, step in enumerate(steps):
        for slot in step.slots:
            if slot is not None:
                used[slot.buffer] = used.get(slot.buffer, (index,))[0], index
    return used


def bundle_of(planner: Planner, buffers: Sequence[int]) -> Bundle:
    offsets, size = arena.end_to_end(planner.bytes(planner.buffers[buffer]) for buffer in buffers)
    return Bundle(planner.empty((size // 4,), planner.int32), dict(zip(buffers, offsets, strict=True)))


class _Addressing:
    """Says where each slot lies, as terms of a call's values."""

    def __init__(self, tensors: Sequence[Slot], inside: dict[int, tuple[int, int]]) -> None:
        self.tensors, self.inside = tensors, inside
        self.indices = {slot.buffer: index for index, slot in enumerate(tensors)}
        self.sizes: list[Any] = [0]
        self._size_indices: dict[str, int] = {}

    def locate(self, slot: Slot) -> tuple[int, int]:
        """The index of the tensor that holds `slot`, and its offset there."""
        holder, offset = self.inside.get(slot.buffer, (slot.buffer, 0))
        return self.indices[holder], offset + slot.offset

    def size(self, size: int) -> Term:
        if not isinstance(size, Size):
            return Term(0, 0, size)
        if size.name not in self._size_indices:
            self._size_indices[size.name] = len(self.sizes)
            self.sizes.append(size)
        return Term(0, self._size_indices[size.name], 0)

    def address(self, slot: Slot) -> Term:
        """Addresses are counted from the end of the values, whose number of sizes is not known yet."""
        tensor, offset = self.locate(slot)
        return self.size(offset)._replace(address=tensor - len(self.tensors))

    def view(self, slot: Slot) -> View | int:
        """An index if `slot` is a whole tensor."""
        tensor, offset = self.locate(slot)
        whole = self.tensors[tensor]
        if whole.buffer == slot.buffer and repr(whole.shape) == repr(slot.shape):
            return tensor
        return View(tensor, [self.size(size) for size in (offset, *slot.shape)], slot.dtype)


def lay_out(
    planner: Planner,
    sizes: Sizes,
    steps: Sequence[Step],
    given: Sequence[Slot],
    results: Sequence[Slot | None],
    bundle: Bundle | None = None,
    joins: bool = False,
) -> Plan:
    """A plan that takes a tensor for each of `given`. A `bundle` is among those, or among the results.

    If it `joins`, results of a fixed shape share one allocation, which costs the host less than many.
    Its matrices come first, in the order of `results`, so that they can be handed on as one tensor.
    """
    inside = {buffer: (bundle.whole.buffer, at) for buffer, at in bundle.offsets.items()} if bundle else {}
    placed = {*inside, *(slot.buffer for slot in given)}
    own = {
        slot.buffer: planner.buffers[slot.buffer] for slot in results if slot and slot.buffer not in placed
    }
    temporary = {
        buffer: arena.Lifetime(*span, planner.bytes(planner.buffers[buffer]))
        for buffer, span in buffers_used(steps).items()
        if buffer not in placed and buffer not in own
    }
    allocated = list(own.values())
    joined = [slot for slot in allocated if _is_fixed(slot) and planner.bytes(slot) <= MOST_JOINED_BYTES]
    if joins and len(joined) > 1 and SHARES_MEMORY:
        matrices = {slot.buffer for slot in results if slot and len(slot.shape) > 1}
        joined.sort(key=lambda slot: slot.buffer not in matrices)
        whole, parts = bundle_of(planner, [slot.buffer for slot in joined])
        inside |= {buffer: (whole.buffer, at) for buffer, at in parts.items()}
        allocated = [whole, *(slot for slot in allocated if slot.buffer not in parts)]
    if temporary and SHARES_MEMORY:
        offsets, size = arena.arrange(list(temporary.values()))
        allocated.append(planner.empty((size // 4,), planner.int32))
        inside |= {buffer: (allocated[-1].buffer, at) for buffer, at in zip(temporary, offsets, strict=True)}
    else:
        allocated += [planner.buffers[buffer] for buffer in temporary]
    sized = [slot for slot in allocated if not _is_fixed(slot)]
    fixed = list(filter(_is_fixed, allocated))

    addressing, host = _Addressing([*given, *fixed, *sized], inside), planner.host
    actions = _actions(host, steps, addressing)
    shapes = [(list(map(addressing.size, slot.shape)), slot.dtype) for slot in sized]
    found = _results(host, addressing, results)
    allocators = [host.allocator(slot.shape, slot.dtype) for slot in fixed]
    return Plan(host, sizes.function(addressing.sizes), allocators, shapes, actions, *found)


def _is_fixed(slot: Slot) -> bool:
    return not any(isinstance(size, Size) for size in slot.shape)


def _results(
    host: Host, addressing: _Addressing, results: Sequence[Slot | None]
) -> tuple[list[tuple[int, Splitter]], list[View], list[int]]:
    """The last three fields of a `Plan`."""
    indices, views = [-1] * len(results), {}
    parts: dict[tuple[int, DType], dict[int, list[int]]] = {}  # each result's offset and shape
    for place, slot in enumerate(results):
        found = -1 if slot is None else addressing.view(slot)
        if not isinstance(found, View):
            indices[place] = found
        elif any(term.size for term in found.offset_and_shape):
            views[place] = found
        else:
            constants = [term.constant for term in found.offset_and_shape]
            parts.setdefault((found.tensor, found.dtype), {})[place] = constants
    for index, place in enumerate(itertools.chain(*parts.values(), views), len(addressing.tensors)):
        indices[place] = index
    splits = []
    for (tensor, dtype), own in parts.items():
        offsets, shapes = [part[0] for part in own.values()], [tuple(part[1:]) for part in own.values()]
        splits.append((tensor, host.splitter(offsets, shapes, dtype)))
    return splits, list(views.values()), indices


def _actions(host: Host, steps: Sequence[Step], addressing: _Addressing) -> list[Action]:
    """Consecutive launches on an NVIDIA GPU become one action."""
    actions: list[Action] = []
    loaded: list[tuple[Any, Step]] = [(step.load(), step) for step in steps]
    for are_launches, group in itertools.groupby(loaded, lambda pair: isinstance(pair[0], KernelLaunch)):
        launches = []
        for call, (_, slots, sizes) in group:
            if isinstance(call, TensorCall):
                views = [None if slot is None else addressing.view(slot) for slot in slots]
                actions.append(_on_tensors(host, call.function, views))
                continue
            addresses = [slot and addressing.address(slot) for slot in slots]
            terms = list(map(addressing.size, sizes))
            if are_launches:
                launches.append((call, addresses, terms))
            else:
                actions.append(_on_addresses(call, addresses, terms))
        if launches:
            actions.append(LaunchRun(launches))
    return actions


def _on_addresses(call: Callable[..., None], addresses: list[Term | None], sizes: list[Term]) -> Action:
    return lambda tensors, values, stream: call(evaluate(addresses, values), evaluate(sizes, values), stream)


def _on_tensors(host: Host, function: Callable[..., None], views: list[View | int | None]) -> Action:
    def action(tensors: list[Tensor], values: list[int], stream: int) -> None:
        function(
            *[
                view.of(host, tensors, values)
                if isinstance(view, View)
                else None
                if view is None
                else tensors[view]
                for view in views
            ]
        )

    return action
