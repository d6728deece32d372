"""Compiles kernels and adds their launches to a plan.

A kernel is specialised on its spec, its dtypes and which tensors are None; sizes and strides are run-time
values. It is called through the C entry point of the library that TileLang builds, with plain addresses
and the framework's stream, so no tensor is converted and torch and Paddle take the same path.

A kernel's parameters come in this order: the block, the spec, tensors (or None), then annotated scalars.
"""

import ctypes
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import tilelang
import tilelang.language as T
from tilelang.language.eager.builder import Builder

from fusedlayers.backends.tilelang.block import CUDA_HELPERS, Array, Block
from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Planner, Slot

Int = Annotated[Any, "int32"]
Long = Annotated[Any, "int64"]
Float = Annotated[Any, "float32"]

_C_TYPES: dict[str, Any] = {"int32": ctypes.c_int32, "int64": ctypes.c_int64, "float32": ctypes.c_float}
_ANY_LENGTH = 2**48  # tensors are passed as flat arrays, and the kernels keep within them
PASS_CONFIGS = {
    "arith.z3_rlimit": 1,  # no index here needs the solver, whose attempts take most of a compile
    "tl.disable_safe_memory_legalize": True,  # the kernels have their own guards
    "tl.disable_loop_unswitching": True,  # it would only lengthen the code
    "tl.disable_shared_memory_reuse": True,  # so that the barriers in the source are all that is needed
    "tl.disable_warp_specialized": True,  # the kernels give each thread its work themselves
}
# Division and roots within 2 ulps, as in Triton. The exact ones branch, which holds up a warp's other work.
NVCC_FLAGS = ["--prec-div=false", "--prec-sqrt=false"]

DTypes = tuple[str | None, ...]


def target(chip: Chip) -> Any:
    if chip.vendor == "cpu":
        return "c"
    return {"kind": "cuda", "arch": f"sm_{chip.arch}{'a' * chip.is_hopper}"}


def dtype_names(plan: Planner, tensors: Sequence[Slot | None]) -> DTypes:
    return tuple(None if slot is None else plan.host.dtype_names[slot.dtype] for slot in tensors)


def load_library(function: Any, chip: Chip, flags: Sequence[str]) -> ctypes.CDLL:
    """From TileLang's disk cache, if it is there."""
    compiled = tilelang.compile(
        function,
        target=target(chip),
        execution_backend="cython",
        pass_configs=dict(PASS_CONFIGS),
        compile_flags=None if chip.vendor == "cpu" else list(flags),
    )
    return compiled.adapter.lib


class Kernel:
    """Decorates a kernel in place of `T.prim_func`. Its spec is hashable, and has `threads`."""

    nvcc_flags: Sequence[str] = NVCC_FLAGS

    def __init__(self, function: Callable[..., None], name: str = "") -> None:
        self.name = name or function.__name__.strip("_")
        self._parameters = list(inspect.signature(function).parameters.values())[2:]
        self._body = T.macro(function)
        self._libraries: dict[tuple[Chip, Any, DTypes], ctypes.CDLL] = {}

    def _scalar_types(self, dtypes: DTypes) -> list[str]:
        return [parameter.annotation.__metadata__[0] for parameter in self._parameters[len(dtypes) :]]

    def prim_func(self, chip: Chip, spec: Any, dtypes: DTypes) -> Any:
        """Takes the tensors that are not None, the scalars, and the number of programs."""
        names, builder = [parameter.name for parameter in self._parameters], Builder()
        with builder.prim_func(self.name):
            tensors = [
                dtype and Array(T.arg(name, T.Tensor((_ANY_LENGTH,), dtype)))
                for name, dtype in zip(names, dtypes, strict=False)
            ]
            scalars = [
                T.arg(name, T.Var(name, dtype))
                for name, dtype in zip(names[len(dtypes) :], self._scalar_types(dtypes), strict=True)
            ]
            programs = T.arg("programs", T.Var("programs", "int32"))
            with builder.with_frame(T.Kernel(programs, threads=spec.threads)) as program:
                block = Block(program, programs, spec.threads, chip.vendor != "cpu")
                if block.on_gpu:
                    T.import_source(CUDA_HELPERS)
                    if int(chip.arch) >= 90:  # TileLang lets each launch overlap the kernel before it
                        T.evaluate(T.pdl_sync())
                self._body(block, spec, *tensors, *scalars)
        return builder.get()

    def launch(
        self,
        plan: Planner,
        programs: int,
        spec: Any,
        tensors: Sequence[Slot | None],
        scalars: Sequence[float],
    ) -> None:
        if not programs:
            return
        dtypes = dtype_names(plan, tensors)
        key = (plan.chip, spec, dtypes)
        if key not in self._libraries:
            self._libraries[key] = load_library(self.prim_func(*key), plan.chip, self.nvcc_flags)
        library, given = self._libraries[key], [slot for slot in tensors if slot]
        kinds = [_C_TYPES[name] for name in (*self._scalar_types(dtypes), "int32")]
        numbers = [kind(value) for kind, value in zip(kinds, (*scalars, programs), strict=True)]
        # The CPU's entry point has no stream, and C lets it ignore that last argument.
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(given), *kinds, ctypes.c_void_p)
        call = signature(("call", library))

        def step(addresses: list[Any], sizes: list[int], stream: int) -> None:
            if call(*addresses, *numbers, stream):
                raise RuntimeError(f"{self.name} did not launch: {library.get_last_error().decode()}")

        plan.add(lambda: step, given)


class ExactKernel(Kernel):
    """With exactly rounded division, for a long chain of them."""

    nvcc_flags = ()
