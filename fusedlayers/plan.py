"""Works out an op's allocations and launches once for each set of shapes, then replays them.

Choosing tiles and building arguments takes several times longer than the launches themselves, so ops
never touch real tensors. They run on a `Planner` and its `Slot` placeholders, and the resulting plan is
cached. A plan holds no tensor and no address, so all layers of one shape share it.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from fusedlayers.host import DType, Host, Tensor

# Called with the plan's tensors and their addresses, both indexed by slot, and the stream.
Step = Callable[[list[Any], list[Any], int], None]
# Called with a planner, a slot or None for each tensor, and the static arguments. Returns the results.
Program = Callable[..., Sequence["Slot | None"]]

ABSENT = 0  # the index whose tensor and address are always None


class Slot(NamedTuple):
    """Stands for a tensor while an op is planned."""

    place: int
    shape: tuple[int, ...]
    dtype: DType
    aligned: bool = True  # to 16 bytes
    strides: tuple[int, ...] = ()  # given only for inputs that need not be contiguous


def places(slots: Sequence[Slot | None]) -> list[int]:
    return [ABSENT if slot is None else slot.place for slot in slots]


class _Stage(NamedTuple):
    allocations: list[tuple[int, Callable[[], Tensor]]]
    step: Step | None
    releases: list[int]


class Planner:
    """Records what an op asks for. Its tensor methods mirror those of `Host`."""

    def __init__(self, host: Host, inputs: int, allows_tf32: bool) -> None:
        self.host, self.allows_tf32 = host, allows_tf32
        self.chip, self.dtypes, self.float32, self.int32 = host.chip, host.dtypes, host.float32, host.int32
        self.size = 1 + inputs
        self.stages: list[_Stage] = []
        self._allocations: list[tuple[int, Callable[[], Tensor]]] = []
        self._last_use: dict[int, _Stage] = {}

    def _new_slot(self, shape: Sequence[int], dtype: DType) -> Slot:
        self.size += 1
        return Slot(self.size - 1, tuple(shape), dtype)

    def add(self, step: Step | None, used: Sequence[Slot | None]) -> None:
        stage = _Stage(self._allocations, step, [])
        self.stages.append(stage)
        self._allocations = []
        self._last_use.update(dict.fromkeys(places(used), stage))

    def finish(self, results: Sequence[Slot | None]) -> None:
        """Release every other tensor after its last use."""
        if self._allocations:
            self.add(None, ())
        kept = set(places(results))
        for place, stage in self._last_use.items():
            if place not in kept:
                stage.releases.append(place)

    def _call(
        self,
        function: Callable[..., Tensor],
        sources: Sequence[Slot | None],
        shape: Sequence[int],
        dtype: DType,
    ) -> Slot:
        result = self._new_slot(shape, dtype)
        target, indices = result.place, places(sources)

        def step(tensors: list[Any], addresses: list[Any], stream: int) -> None:
            tensors[target] = tensor = function(*[tensors[index] for index in indices])
            addresses[target] = tensor.data_ptr()

        self.add(step, sources)
        return result

    def empty(self, shape: Sequence[int], dtype: DType) -> Slot:
        slot = self._new_slot(shape, dtype)
        self._allocations.append((slot.place, self.host.allocator(slot.shape, dtype)))
        return slot

    def zeros(self, shape: Sequence[int], dtype: DType) -> Slot:
        return self._call(functools.partial(self.host.zeros, shape, dtype), (), shape, dtype)

    def cast(self, x: Slot, dtype: DType) -> Slot:
        if x.dtype == dtype:
            return x
        return self._call(functools.partial(self.host.cast, dtype=dtype), (x,), x.shape, dtype)

    def contiguous(self, x: Slot) -> Slot:
        """A contiguous copy of a strided input."""
        return self._call(functools.partial(self.host.slice, 0, 0, x.shape[0]), (x,), x.shape, x.dtype)

    def split(self, x: Slot, parts: int, axis: int) -> list[Slot]:
        if parts == 1:
            return [x]
        shape = list(x.shape)
        size = shape[axis] = shape[axis] // parts
        takes = (functools.partial(self.host.slice, axis, part * size, size) for part in range(parts))
        return [self._call(take, (x,), shape, x.dtype) for take in takes]

    def matmul(self, x: Slot, weight: Slot, transpose: bool, bias: Slot | None) -> Slot:
        shape = math.prod(x.shape[:-1]), weight.shape[0 if transpose else 1]
        return self._call(functools.partial(self.host.matmul, transpose), (x, weight, bias), shape, x.dtype)

    def matmul_add(self, total: Slot, x: Slot, weight: Slot, transpose: bool) -> Slot:
        return self._call(
            functools.partial(self.host.matmul_add, transpose), (total, x, weight), total.shape, total.dtype
        )

    def matmul_over_rows(self, left: Slot, right: Slot) -> Slot:
        return self._call(
            self.host.matmul_over_rows, (left, right), (left.shape[-1], right.shape[-1]), left.dtype
        )


@functools.lru_cache(maxsize=1024)
def make_plan(
    host: Host, program: Program, arguments: tuple[Hashable, ...], allows_tf32: bool, *layouts: tuple | None
) -> tuple[list[_Stage], list[None], list[int]]:
    """The stages, a None for each tensor that they create, and the results' places."""
    planner = Planner(host, len(layouts), allows_tf32)
    slots = [None if layout is None else Slot(place, *layout) for place, layout in enumerate(layouts, 1)]
    results = program(planner, slots, *arguments)
    planner.finish(results)
    return planner.stages, [None] * (planner.size - 1 - len(slots)), places(results)


def execute(
    host: Host,
    program: Program,
    arguments: tuple[Hashable, ...],
    inputs: Sequence[Tensor | None],
    strided: Collection[int] = (),
) -> list[Tensor | None]:
    """Run `program` on `inputs`, which are contiguous except for those at the indices `strided`."""
    addresses: list[Any] = [None, *[None if tensor is None else tensor.data_ptr() for tensor in inputs]]
    layouts: list[Any] = [
        None if tensor is None else (tuple(tensor.shape), tensor.dtype, not address & 15)
        for tensor, address in zip(inputs, addresses[1:], strict=True)
    ]
    for index in strided:
        if layouts[index] is not None:
            layouts[index] += (host.strides(inputs[index]),)
    stages, created, results = make_plan(host, program, arguments, host.allows_tf32(), *layouts)

    tensors = [None, *inputs, *created]
    addresses += created
    stream = host.stream()
    for allocations, step, releases in stages:
        for place, allocate in allocations:
            tensors[place] = tensor = allocate()
            addresses[place] = tensor.data_ptr()
        if step is not None:
            step(tensors, addresses, stream)
        for place in releases:
            tensors[place] = None
    return [tensors[place] for place in results]
