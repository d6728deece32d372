"""Works out an op's allocations and launches once for each set of shapes.

Choosing tiles and building arguments takes several times longer than the launches themselves, so ops
never touch real tensors. They run on a `Planner` and its `Slot` placeholders, and the resulting plan is
cached. A plan holds no tensor and no address, so all layers of one shape share it.

A buffer that only kernels see needs no tensor of its own, and becomes part of one allocation for the call.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from fusedlayers.runtime import arena
from fusedlayers.runtime.cuda import cublaslt
from fusedlayers.runtime.host import DType, Host, Tensor
from fusedlayers.runtime.plan import Part, Plan, PlanStage, Step, with_launch_runs

# Called with a planner, a slot or None for each tensor, and the static arguments. Returns the results.
Program = Callable[..., Sequence["Slot | None"]]

ABSENT = 0  # the index whose tensor and address are always None
_ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "int64": 8, "bool": 1}


class Slot(NamedTuple):
    """Stands for a tensor while an op is planned."""

    place: int
    shape: tuple[int, ...]
    dtype: DType
    aligned: bool = True  # to 16 bytes
    strides: tuple[int, ...] = ()  # given only for inputs that need not be contiguous


def places(slots: Sequence[Slot | None]) -> list[int]:
    return [ABSENT if slot is None else slot.place for slot in slots]


class Planner:
    """Records what an op asks for. Its tensor methods mirror those of `Host`."""

    shares_allocations = True  # tests turn this off, so that a memory checker sees each buffer's bounds

    def __init__(self, host: Host, inputs: int, allows_tf32: bool) -> None:
        self.host, self.allows_tf32, self.inputs = host, allows_tf32, inputs
        self.chip, self.dtypes, self.float32, self.int32 = host.chip, host.dtypes, host.float32, host.int32
        self.size = 1 + inputs
        self._stages = [PlanStage([], [], None, [])]
        self._first_use: dict[int, int] = {}
        self._last_use: dict[int, int] = {}
        self._unplaced: dict[int, Slot] = {}  # from `empty`
        self._needs_tensor: set[int] = set()
        self._parts: dict[int, tuple[Slot, Part]] = {}  # of inputs
        self._splits: list[tuple[Step, Slot]] = []
        self._to_bundle: list[Slot | None] | None = None

    def _new_slot(self, shape: Sequence[int], dtype: DType) -> Slot:
        self.size += 1
        return Slot(self.size - 1, tuple(shape), dtype)

    def add(self, step: Step, used: Sequence[Slot | None]) -> None:
        for place in places(used):
            self._first_use.setdefault(place, len(self._stages))
            self._last_use[place] = len(self._stages)
        self._stages.append(PlanStage([], [], step, []))

    def empty(self, shape: Sequence[int], dtype: DType) -> Slot:
        slot = self._new_slot(shape, dtype)
        self._unplaced[slot.place] = slot
        return slot

    def bundle(self, results: Sequence[Slot | None]) -> None:
        """Where possible, return these as parts of one tensor, which comes after all other results."""
        self._to_bundle = list(results)

    def part_of(self, bundle: Slot, part: Part) -> Slot:
        """What an earlier plan put into `bundle`, which is an input of this one."""
        slot = self._new_slot(part.shape, part.dtype)._replace(aligned=bundle.aligned)
        self._parts[slot.place] = bundle, part
        self._stages[0].parts.append((slot.place, bundle.place, part.offset))
        return slot

    def finish(self, results: Sequence[Slot | None]) -> Plan:
        """Give each buffer its memory, and release every tensor but the results after its last use."""
        for step, whole in self._splits:
            self.add(step, (whole,))
        returned = places([self._as_tensor(slot) for slot in results])
        to_bundle = set(places(self._to_bundle or ()))
        bundled, temporary = [], []
        for place, slot in self._unplaced.items():
            if place in self._needs_tensor or not self.shares_allocations:
                self._allocate(slot, self._first_use.get(place, 0))
            elif place in to_bundle:
                bundled.append(slot)
            elif place in returned:
                self._allocate(slot, self._first_use.get(place, 0))
            elif place in self._first_use:
                temporary.append(slot)
        for place, stage in self._last_use.items():
            if place not in returned and (place in self._needs_tensor or not self.shares_allocations):
                self._stages[stage].releases.append(place)

        temporary.sort(key=lambda slot: self._first_use[slot.place])
        self._share(temporary, lambda place: (self._first_use[place], self._last_use[place]))
        bundle, parts = self._share(bundled, lambda place: (0, 0))
        found = tuple((index, parts[place]) for index, place in enumerate(returned) if place in parts)
        last = [] if self._to_bundle is None else [bundle]
        return Plan(
            self.host,
            with_launch_runs(self._stages),
            [None] * (self.size - 1 - self.inputs),
            returned + last,
            found,
        )

    def _allocate(self, slot: Slot, stage: int) -> None:
        self._stages[stage].allocations.append((slot.place, self.host.allocator(slot.shape, slot.dtype)))

    def _share(
        self, slots: list[Slot], steps: Callable[[int], tuple[int, int]]
    ) -> tuple[int, dict[int, Part]]:
        """The place of one allocation that holds `slots`, and where each lies in it."""
        if not slots:
            return ABSENT, {}
        offsets, size = arena.arrange(arena.Lifetime(*steps(slot.place), self.bytes(slot)) for slot in slots)
        whole, parts = self._new_slot((size // 4,), self.int32), {}
        self._allocate(whole, 0)
        for slot, offset in zip(slots, offsets, strict=True):
            self._stages[0].parts.append((slot.place, whole.place, offset))
            parts[slot.place] = Part(offset, slot.shape, slot.dtype)
        return whole.place, parts

    def bytes(self, slot: Slot) -> int:
        return math.prod(slot.shape) * _ITEM_SIZES[self.host.dtype_names[slot.dtype]]

    def _as_tensor(self, slot: Slot | None) -> Slot | None:
        if slot is None or slot.place not in self._parts:
            return slot
        bundle, part = self._parts[slot.place]
        return self._call(functools.partial(self.host.view, *part), (bundle,), slot.shape, slot.dtype)

    def _call(
        self,
        function: Callable[..., Tensor],
        sources: Sequence[Slot | None],
        shape: Sequence[int],
        dtype: DType,
    ) -> Slot:
        sources = [self._as_tensor(slot) for slot in sources]
        result = self._new_slot(shape, dtype)
        target, indices = result.place, places(sources)

        def step(tensors: list[Any], addresses: list[Any], stream: int) -> None:
            tensors[target] = tensor = function(*[tensors[index] for index in indices])
            addresses[target] = tensor.data_ptr()

        self._needs_tensor.update(indices, [target])
        self.add(step, sources)
        return result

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
        """Equal parts, to be returned: no kernel may read them."""
        if parts == 1:
            return [x]
        shape = list(x.shape)
        shape[axis] //= parts
        results, split = [self._new_slot(shape, x.dtype) for _ in range(parts)], self.host.split

        def step(tensors: list[Any], addresses: list[Any], stream: int) -> None:
            tensors[results[0].place : results[-1].place + 1] = split(tensors[x.place], parts, axis)

        self._needs_tensor.add(x.place)
        self._splits.append((step, x))  # last, where it breaks no run of launches
        return results

    def blas_product(
        self,
        left: Slot,
        right: Slot,
        transposed: tuple[bool, bool],
        out_shape: Sequence[int],
        dtype: DType,
        bias: Slot | None = None,
        addend: Slot | None = None,
    ) -> Slot | None:
        """`left @ right + bias + addend` from cuBLASLt itself, or None where only the framework's will do.

        Leading axes count as rows.
        """
        library, names = self.host.cublaslt, self.host.dtype_names
        given = [slot for slot in (left, right, bias, addend) if slot]
        if library is None or not all(slot.aligned and math.prod(slot.shape) for slot in given):
            return None
        if any(slot and slot.dtype != dtype for slot in (bias, addend)):
            return None
        described = ((left.shape, left.dtype), (right.shape, right.dtype), (out_shape, dtype))
        matrices = tuple(
            cublaslt.Matrix(math.prod(shape[:-1]), shape[-1], names[kind], flag)
            for (shape, kind), flag in zip(described, (*transposed, False), strict=True)
        )
        product = cublaslt.product_for(library, matrices, bias is not None, self.allows_tf32)
        if not product.supported:
            return None
        out = self.empty(out_shape, dtype)
        workspace = self.empty((-(-product.workspace // 4),), self.int32) if product.workspace else None
        used = (left, right, out, bias, addend, workspace)
        pick = operator.itemgetter(*places(used))
        self.add(lambda tensors, addresses, stream: product(pick(addresses), stream), used)
        return out

    def matmul(self, x: Slot, weight: Slot, transpose: bool, bias: Slot | None) -> Slot:
        shape = math.prod(x.shape[:-1]), weight.shape[0 if transpose else 1]
        return self.blas_product(x, weight, (False, transpose), shape, x.dtype, bias) or self._call(
            functools.partial(self.host.matmul, transpose), (x, weight, bias), shape, x.dtype
        )

    def matmul_add(self, total: Slot, x: Slot, weight: Slot, transpose: bool) -> Slot:
        layout = total.shape, total.dtype
        return self.blas_product(x, weight, (False, transpose), *layout, addend=total) or self._call(
            functools.partial(self.host.matmul_add, transpose), (total, x, weight), *layout
        )

    def matmul_over_rows(self, left: Slot, right: Slot, dtype: DType) -> Slot:
        shape = left.shape[-1], right.shape[-1]
        return self.blas_product(left, right, (True, False), shape, dtype) or self.cast(
            self._call(self.host.matmul_over_rows, (left, right), shape, left.dtype), dtype
        )


@functools.lru_cache(maxsize=1024)
def make_plan(
    host: Host,
    program: Program,
    arguments: tuple[Hashable, ...],
    allows_tf32: bool,
    aligned: tuple[bool | None, ...],  # None for an absent input
    layouts: tuple[tuple[Sequence[int], DType], ...],  # of the others
    strides: tuple[tuple[int, tuple[int, ...]], ...],  # by index
) -> Plan:
    planner, slots = Planner(host, len(aligned), allows_tf32), []
    remaining, strides_at = iter(layouts), dict(strides)
    for index, flag in enumerate(aligned):
        shape, dtype = ((), None) if flag is None else next(remaining)
        slots.append(
            None if flag is None else Slot(index + 1, tuple(shape), dtype, flag, strides_at.get(index, ()))
        )
    return planner.finish(program(planner, slots, *arguments))


def plan_for(
    host: Host,
    program: Program,
    arguments: tuple[Hashable, ...],
    inputs: Sequence[Tensor | None],
    strided: Collection[int] = (),
) -> tuple[Plan, list[Any]]:
    """The plan for `inputs`, and their addresses. They are contiguous but for those at `strided`."""
    addresses: list[Any] = [None if tensor is None else tensor.data_ptr() for tensor in inputs]
    aligned = tuple([None if address is None else not address & 15 for address in addresses])
    layouts = host.layouts([tensor for tensor in inputs if tensor is not None])
    strides = tuple([(index, host.strides(inputs[index])) for index in strided if inputs[index] is not None])
    return make_plan(host, program, arguments, host.allows_tf32(), aligned, layouts, strides), addresses


def execute(
    host: Host,
    program: Program,
    arguments: tuple[Hashable, ...],
    inputs: Sequence[Tensor | None],
    strided: Collection[int] = (),
) -> list[Tensor | None]:
    plan, addresses = plan_for(host, program, arguments, inputs, strided)
    return plan.run(inputs, addresses)
