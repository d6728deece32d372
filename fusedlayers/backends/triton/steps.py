"""Turns a kernel and its arguments into a step of a plan."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from triton.tools.tensor_descriptor import TensorDescriptor

from fusedlayers.backends.triton import interpreter
from fusedlayers.runtime.cuda import driver
from fusedlayers.runtime.cuda.launch import (
    Address,
    Argument,
    Float,
    Integer,
    KernelLaunch,
    TensorMap,
    size_of,
)
from fusedlayers.runtime.planner import AddressCall

_INTEGER_BYTES = {"i32": 4, "u32": 4, "i64": 8}
CONSTANTS, _ZERO, _ONE = (0, 1), -2, -1  # two last sizes of every step, and their indices


class Launch(NamedTuple):
    """Its step's sizes are the grid, the rows and columns of each descriptor, the integers and CONSTANTS."""

    dtypes: list[Any]  # of the tensor arguments; None for an absent one
    blocks: dict[int, tuple[int, int]]  # of those that are passed as TMA descriptors
    scalars: list[Any]  # a float, or the type of an integer
    spec: Any


def _python_arguments(
    launch: Launch, pointers: list[Any], addresses: list[Any], sizes: list[int]
) -> list[Any]:
    remaining = iter(sizes[1:])
    for index, block in launch.blocks.items():
        base, shape = (
            interpreter.Buffer(addresses[index], launch.dtypes[index]),
            [next(remaining), next(remaining)],
        )
        pointers[index] = TensorDescriptor(base, shape, [shape[1], 1], list(block))
    scalars = [next(remaining) if isinstance(scalar, str) else scalar for scalar in launch.scalars]
    return [*pointers, *scalars, launch.spec]


def interpreted_step(jit: Any, launch: Launch) -> AddressCall:
    def step(addresses: list[Any], sizes: list[int], stream: int) -> None:
        pairs = zip(addresses, launch.dtypes, strict=True)
        pointers = [dtype and interpreter.Buffer(address, dtype) for address, dtype in pairs]
        interpreter.run(jit, sizes[0], _python_arguments(launch, pointers, addresses, sizes))

    return step


def compiled_step(kernel: Any, gpu: Any, launch: Launch) -> KernelLaunch | AddressCall:
    """Triton's own launcher serves AMD GPUs, and a Triton release that passes arguments in another way."""
    metadata = kernel.metadata
    if metadata.target.backend == "cuda" and not (
        metadata.global_scratch_size or metadata.profile_scratch_size
    ):
        arguments = list(_driver_arguments(kernel, launch))
        if list(map(size_of, arguments)) == parameter_sizes(kernel):
            return KernelLaunch(
                gpu, _loaded(kernel, gpu), 32 * metadata.num_warps, metadata.shared, arguments
            )

    run = kernel.run
    fixed = (kernel.function, kernel.packed_metadata, None, None, None)  # no hooks
    return lambda addresses, sizes, stream: run(
        sizes[0], 1, 1, stream, *fixed, *_python_arguments(launch, list(addresses), addresses, sizes)
    )


@functools.cache
def _loaded(kernel: Any, gpu: int) -> int:
    return driver.load_kernel(gpu, kernel.kernel, kernel.name, kernel.metadata.shared)


@functools.cache
def parameter_sizes(kernel: Any) -> list[int]:
    """In bytes, as the kernel's PTX declares them."""
    declared = kernel.asm["ptx"].partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param\b.*?\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", declared)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def _driver_arguments(kernel: Any, launch: Launch) -> Iterator[Argument]:
    layouts, size = iter(kernel.metadata.tensordesc_meta or ()), 1
    for index, dtype in enumerate(launch.dtypes):
        if index in launch.blocks:
            layout = next(layouts)
            yield TensorMap(index, size, size + 1, dtype, layout["block_size"], layout["swizzle"])
            yield from (Integer(size, 4), Integer(size + 1, 4), Integer(size + 1, 8), Integer(_ONE, 8))
            size += 2
        elif dtype is not None:
            yield Address(index)
    for scalar in launch.scalars:
        yield Integer(size, _INTEGER_BYTES[scalar]) if isinstance(scalar, str) else Float(scalar)
        size += isinstance(scalar, str)
    yield from [Integer(_ZERO, 8)] * 2  # the addresses of two scratch buffers
