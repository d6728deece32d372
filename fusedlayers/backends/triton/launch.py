"""Compiles kernels and adds their launches to a plan, without going through Triton's JIT dispatch.

The JIT inspects every argument at every call and recompiles when an integer's divisibility changes.
Here a kernel is specialised only on its `Spec`, its dtypes and its pointers' alignment, so a new batch
size or length never compiles.

A kernel's parameters come in this order: tensors (or None), annotated scalars, then `spec`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fusedlayers.backends.triton import interpreter
from fusedlayers.backends.triton.compiling import Compilation
from fusedlayers.backends.triton.steps import CONSTANTS, Launch, compiled_step, interpreted_step
from fusedlayers.runtime.host import FP8, Chip
from fusedlayers.runtime.planner import Planner, Slot

_TRITON_TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    FP8: "fp8e4nv",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
    "bool": "u8",
}
_SCALAR_TYPES = {tl.int32.name: "i32", tl.int64.name: "i64", tl.uint32.name: "u32", tl.float32.name: "fp32"}
_CHECKED_VERSIONS = ("3.6.",)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A kernel's compile-time values."""

    warps: int
    stages: int = 1
    registers: int = 0  # a cap for each thread, so that more programs fit on a multiprocessor
    ptx: bool = False  # whether the kernel may use inline PTX


class _Constants:
    """A spec as the compiler needs it, with each field a `tl.constexpr`. A field may be a dataclass too."""

    def __init__(self, spec: Any) -> None:
        for name, value in vars(spec).items():
            vars(self)[name] = tl.constexpr(_Constants(value) if is_dataclass(value) else value)
        self._text = repr(spec)

    def __repr__(self) -> str:
        return self._text  # Triton's disk cache is keyed on this


class Tiling(NamedTuple):
    """Asks for a contiguous matrix to be passed as a TMA descriptor."""

    shape: tuple[int, int]
    block: tuple[int, int]


def allows_ptx(plan: Planner) -> bool:
    return plan.chip.vendor == "cuda" and not interpreter.ENABLED


def allows_own_ordering(plan: Planner) -> bool:
    """For Gluon kernels that order their own accesses to global memory, which only a GPU can check."""
    return (
        plan.chip.is_hopper and not interpreter.ENABLED and triton.__version__.startswith(_CHECKED_VERSIONS)
    )


def cdiv(count: int, size: int) -> int:
    return (count + (size - 1)) // size


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def compile_kernel(source: ASTSource, chip: Chip, spec: Spec) -> Any:
    warp_size = 64 if str(chip.arch).startswith("gfx9") else 32
    options = {"num_warps": spec.warps, "num_stages": spec.stages, "enable_fp_fusion": True}
    if spec.registers:
        options["maxnreg"] = spec.registers
    return triton.compile(source, target=GPUTarget(chip.vendor, chip.arch, warp_size), options=options)


class Kernel:
    """Decorates a kernel in place of `triton.jit`."""

    make_jit: Any = staticmethod(triton.jit)
    make_source: Any = ASTSource

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit = self.make_jit(function)
        self.parameters = inspect.signature(function).parameters
        self._scalar_types = [
            _SCALAR_TYPES[parameter.annotation.name]
            for parameter in self.parameters.values()
            if getattr(parameter.annotation, "name", None) in _SCALAR_TYPES
        ]
        self._compiled: dict[tuple[Any, ...], Compilation] = {}

    def launch(
        self,
        plan: Planner,
        programs: int,
        tensors: Sequence[Slot | None],
        scalars: Sequence[float],
        spec: Spec,
        tilings: Sequence[Tiling] = (),
    ) -> None:
        """Plan a launch of `programs` programs. `tilings` apply to the first tensors."""
        if isinstance(programs, int) and not programs:  # a symbolic size is never zero
            return
        dtypes = [slot and plan.host.dtype_names[slot.dtype] for slot in tensors]
        blocks = {index: tiling.block for index, tiling in enumerate(tilings) if tensors[index]}
        typed = list(zip(self._scalar_types, scalars, strict=True))
        launch = Launch(dtypes, blocks, [value if kind == "fp32" else kind for kind, value in typed], spec)
        sizes: list[Any] = [programs, *(size for index in blocks for size in tilings[index].shape)]
        sizes += [*(value for kind, value in typed if kind != "fp32"), *CONSTANTS]
        if interpreter.ENABLED:
            plan.add(functools.partial(interpreted_step, self.jit, launch), tensors, sizes)
            return

        types = [dtype and f"*{_TRITON_TYPES[dtype]}" for dtype in dtypes]
        for index, block in blocks.items():
            types[index] = self.descriptor_type(dtypes[index], list(block))
        aligned = [
            index for index, slot in enumerate(tensors) if slot and slot.aligned and index not in blocks
        ]
        key, chip, gpu = (plan.chip, spec, *types, *aligned), plan.chip, plan.host.gpu
        if key not in self._compiled:
            source = self._source(types, aligned, spec)
            self._compiled[key] = Compilation(source, functools.partial(compile_kernel, chip=chip, spec=spec))
        compiled = self._compiled[key]
        plan.add(lambda: compiled_step(compiled.result(), gpu, launch), tensors, sizes)

    def descriptor_type(self, dtype: Any, block: list[int]) -> str:
        return f"tensordesc<{_TRITON_TYPES[dtype]}{block}>"

    def _source(self, types: Sequence[str | None], aligned: Sequence[int], spec: Spec) -> ASTSource:
        signature = dict(zip(self.parameters, [*types, *self._scalar_types, None], strict=True))
        constants = dict.fromkeys(name for name, kind in signature.items() if kind is None) | {
            "spec": _Constants(spec)
        }
        hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
        return self.make_source(self.jit, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
