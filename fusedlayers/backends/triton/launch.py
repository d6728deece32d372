"""Compiles and launches kernels without going through Triton's JIT dispatch.

The JIT inspects every argument at every call and recompiles when an integer's divisibility changes.
Here a kernel is specialised only on its `Spec`, its dtypes and its pointers' alignment, so a new batch
size or length never compiles, and a launch is one dictionary look-up.

A kernel's parameters come in this order: tensors (or None), annotated scalars, then `spec`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedlayers.backends.triton import interpreter
from fusedlayers.host import Chip, Host, Tensor

_TRITON_TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int32": "i32",
    "int64": "i64",
    "bool": "u8",
}
_SCALAR_TYPES = {tl.int32.name: "i32", tl.int64.name: "i64", tl.uint32.name: "u32", tl.float32.name: "fp32"}
_ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "int64": 8, "bool": 1}


@dataclass(frozen=True, eq=False, kw_only=True)
class Spec:
    """A kernel's compile-time values. Hashed by identity: build each one in a cached function."""

    warps: int
    stages: int = 1
    registers: int = 0  # a cap for each thread, so that more programs fit on a multiprocessor
    ptx: bool = False  # whether the kernel may use inline PTX


class _Constants:
    """A spec as the compiler needs it, with each field a `tl.constexpr`."""

    def __init__(self, spec: Spec) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(spec).items()})
        self._text = repr(spec)

    def __repr__(self) -> str:
        return self._text  # Triton's disk cache is keyed on this


class Tiling(NamedTuple):
    """Asks for a contiguous matrix to be passed as a TMA descriptor."""

    shape: tuple[int, int]
    block: tuple[int, int]


def allows_ptx(host: Host) -> bool:
    return host.chip.vendor == "cuda" and not interpreter.ENABLED


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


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

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit = triton.jit(function)
        self.parameters = inspect.signature(function).parameters
        self.loaded: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def launch(
        self,
        host: Host,
        programs: int,
        tensors: Sequence[Tensor | None],
        scalars: Sequence[float],
        spec: Spec,
        tilings: Sequence[Tiling | None] = (),
    ) -> None:
        """Run `programs` programs on the current stream. `tilings` apply to the first tensors."""
        if not programs:
            return
        if interpreter.ENABLED:
            buffers = [None if tensor is None else _buffer(host, tensor) for tensor in tensors]
            _describe(host, buffers, tensors, tilings)
            interpreter.run(self.jit, programs, (*buffers, *scalars, spec))
            return

        key: list[Any] = [host, spec]
        pointers: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                key.append(None)
            else:
                pointer = tensor.data_ptr()
                pointers.append(pointer)
                key.append((tensor.dtype,) if pointer & 15 else tensor.dtype)
        loaded = self.loaded.get(tuple(key))
        if loaded is None:
            loaded = self.loaded[tuple(key)] = self._load(host, tensors, spec, tilings)
        if tilings:
            _describe(host, pointers, tensors, tilings)
        run, function, metadata, _ = loaded
        run(programs, 1, 1, host.stream(), function, metadata, None, None, None, *pointers, *scalars, spec)

    def source(
        self, host: Host, tensors: Sequence[Tensor | None], spec: Spec, tilings: Sequence[Tiling | None]
    ) -> ASTSource:
        """The specialisation of this kernel that a launch with these arguments runs."""
        signature, constants, hints = {}, {"spec": _Constants(spec)}, {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if name == "spec":
                signature[name] = "constexpr"
            elif index >= len(tensors):
                signature[name] = _SCALAR_TYPES[parameter.annotation.name]
            elif (tensor := tensors[index]) is None:
                signature[name], constants[name] = "constexpr", None  # type: ignore[assignment]
            else:
                element = _TRITON_TYPES[host.dtype_names[tensor.dtype]]
                if index < len(tilings) and (tiling := tilings[index]):
                    signature[name] = f"tensordesc<{element}{list(tiling.block)}>"
                else:
                    signature[name] = f"*{element}"
                    if tensor.data_ptr() % 16 == 0:
                        hints[(index,)] = [["tt.divisibility", 16]]
        return ASTSource(self.jit, signature, constants, hints)

    def _load(
        self, host: Host, tensors: Sequence[Tensor | None], spec: Spec, tilings: Sequence[Tiling | None]
    ) -> tuple[Any, ...]:
        compiled = compile_kernel(self.source(host, tensors, spec, tilings), host.chip, spec)
        with host.loading_kernels():
            run = compiled.run
        return run, compiled.function, compiled.packed_metadata, compiled  # the last keeps the code loaded


def _buffer(host: Host, tensor: Tensor) -> interpreter.Buffer:
    name = host.dtype_names[tensor.dtype]
    return interpreter.Buffer(tensor.data_ptr(), "uint8" if name == "bool" else name, _ITEM_SIZES[name])


def _describe(
    host: Host, arguments: list[Any], tensors: Sequence[Tensor | None], tilings: Sequence[Tiling | None]
) -> None:
    """Replace each tiled tensor's entry in `arguments` with its descriptor."""
    for index, tiling in enumerate(tilings):
        if tiling and tensors[index] is not None:
            shape, block = map(list, tiling)
            arguments[index] = TensorDescriptor(_buffer(host, tensors[index]), shape, [shape[1], 1], block)
