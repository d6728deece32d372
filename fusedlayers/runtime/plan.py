"""A finished plan, and replaying it on real tensors.

A plan holds no tensor. A call fills one list of *values*: a zero, the plan's symbolic sizes, and the address
of each tensor that is passed in or allocated. Every argument of every step is a `Term` of that list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedlayers.runtime.cuda.launch import Term
from fusedlayers.runtime.host import DType, Host, Splitter, Tensor
from fusedlayers.runtime.sizes import SizeFunction

# Called with the tensors, the values and the stream.
Action = Callable[[list[Tensor], list[int], int], None]


def evaluate(terms: Sequence[Term | None], values: list[int]) -> list[Any]:
    return [term and values[term.address] + values[term.size] + term.constant for term in terms]


class View(NamedTuple):
    """A contiguous part of one of a call's tensors."""

    tensor: int
    offset_and_shape: list[Term]
    dtype: DType

    def of(self, host: Host, tensors: list[Tensor], values: list[int]) -> Tensor:
        offset, *shape = evaluate(self.offset_and_shape, values)
        return host.view(tensors[self.tensor], offset, tuple(shape), self.dtype)


@dataclass(slots=True)
class Plan:
    host: Host
    sizes: SizeFunction
    # Allocated tensors follow the given ones: first those of a fixed shape, then the others.
    allocators: list[Callable[[], Tensor]]
    sized_allocations: list[tuple[list[Term], DType]]
    actions: list[Action]
    # Results that are parts of a tensor follow the allocated ones: first those of a fixed shape and place.
    splits: list[tuple[int, Splitter]]
    views: list[View]
    results: list[int]  # indices of tensors, or -1 for None
    _latest: Any = None  # some variables, and the values and allocators that follow from them

    def run(self, given: Sequence[Tensor], addresses: list[int], variables: Sequence[int]) -> list[Any]:
        """`given` must have the layouts that were planned for, and `variables` must pass the guards."""
        host, latest = self.host, self._latest
        if latest is None or latest[0] != variables:
            sizes = self.sizes(*variables)
            sized = [
                host.allocator(tuple(evaluate(shape, sizes)), dtype)
                for shape, dtype in self.sized_allocations
            ]
            latest = self._latest = variables, sizes, self.allocators + sized
        created = [allocate() for allocate in latest[2]]
        tensors, values = [*given, *created], latest[1] + addresses + host.addresses(created)
        stream = host.stream()
        for action in self.actions:
            action(tensors, values, stream)
        for whole, split in self.splits:
            tensors += split(tensors[whole])
        tensors += [view.of(host, tensors, values) for view in self.views]
        tensors.append(None)
        return list(map(tensors.__getitem__, self.results))
