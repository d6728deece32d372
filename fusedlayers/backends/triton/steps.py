"""Turns a kernel and its fixed arguments into a step of a plan."""

import ctypes
import operator
from typing import Any, NamedTuple, Self

import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedlayers.backends.triton import interpreter
from fusedlayers.runtime.cuda import driver
from fusedlayers.runtime.cuda.launch import (
    Address,
    Argument,
    KernelLaunch,
    LoadedKernel,
    Scalar,
    TensorMap,
    size_of,
)
from fusedlayers.runtime.plan import Step
from fusedlayers.runtime.planner import ABSENT

_STRUCT_CODES = {"i32": "i", "i64": "q", "u32": "I", "fp32": "f"}


class Compiled(NamedTuple):
    kernel: Any  # Triton's
    loaded: LoadedKernel | None = None  # if the CUDA driver can launch it without Triton's help
    parameter_sizes: list[int] | None = None

    @classmethod
    def load(cls, kernel: Any) -> Self:
        """Onto the current device."""
        metadata = kernel.metadata
        if metadata.target.backend != "cuda" or metadata.global_scratch_size or metadata.profile_scratch_size:
            kernel._init_handles()
            return cls(kernel)
        if triton.__version__.startswith("3.6.") and driver.describes_parameters():
            # `_init_handles` would also build a launcher with the C compiler, which slows a cold start.
            active = triton.runtime.driver.active
            arguments = (kernel.name, kernel.kernel, metadata.shared, active.get_current_device())
            function = ctypes.c_void_p(active.utils.load_binary(*arguments)[1])
        else:
            kernel._init_handles()
            function = ctypes.c_void_p(kernel.function)
        loaded = LoadedKernel(
            function, driver.created("cuCtxGetCurrent"), 32 * metadata.num_warps, metadata.shared
        )
        return cls(
            kernel, loaded, driver.parameter_sizes(function) if driver.describes_parameters() else None
        )


class Launch(NamedTuple):
    programs: int
    places: list[int]  # of the tensor arguments
    descriptors: dict[int, TensorDescriptor]  # by argument; their base is a placeholder
    rest: tuple[Any, ...]


def _with_base(descriptor: TensorDescriptor, address: int) -> TensorDescriptor:
    """A copy that skips the constructor, whose checks the original has passed."""
    copy = object.__new__(TensorDescriptor)
    vars(copy).update(vars(descriptor), base=interpreter.Buffer(address, descriptor.base.dtype))
    return copy


def interpreted_step(jit: Any, launch: Launch, dtypes: list[Any]) -> Step:
    def step(tensors: list[Any], addresses: list[Any], stream: int) -> None:
        pointers = [addresses[place] for place in launch.places]
        buffers = [
            dtype and interpreter.Buffer(pointer, dtype)
            for pointer, dtype in zip(pointers, dtypes, strict=True)
        ]
        for index, descriptor in launch.descriptors.items():
            buffers[index] = _with_base(descriptor, pointers[index])
        interpreter.run(jit, launch.programs, (*buffers, *launch.rest))

    return step


def compiled_step(compiled: Compiled, launch: Launch) -> Step:
    kernel, loaded, parameter_sizes = compiled
    if loaded is not None:
        arguments = _driver_arguments(kernel, launch)
        if list(map(size_of, arguments)) == parameter_sizes:  # or else Triton has changed how it passes them
            return KernelLaunch(loaded, launch.programs, arguments)

    programs, places, descriptors, rest = launch
    run, pick = kernel.run, operator.itemgetter(*places)
    fixed = (kernel.function, kernel.packed_metadata, None, None, None)  # no hooks

    def step(tensors: list[Any], addresses: list[Any], stream: int) -> None:
        pointers = list(pick(addresses))
        for index, descriptor in descriptors.items():
            pointers[index] = _with_base(descriptor, pointers[index])
        run(programs, 1, 1, stream, *fixed, *pointers, *rest)

    return step


def _driver_arguments(kernel: Any, launch: Launch) -> list[Argument]:
    arguments: list[Argument] = []
    layouts = iter(kernel.metadata.tensordesc_meta or ())
    for index, place in enumerate(launch.places):
        if index in launch.descriptors:
            descriptor, layout = launch.descriptors[index], next(layouts)
            shape, box = descriptor.shape, layout["block_size"]
            arguments.append(TensorMap(place, descriptor.base.dtype, shape, box, layout["swizzle"]))
            arguments += [Scalar("i", size) for size in shape] + [Scalar("q", shape[1]), Scalar("q", 1)]
        elif place != ABSENT:
            arguments.append(Address(place))
    types = list(kernel.src.signature.values())[len(launch.places) : -1]
    arguments += [Scalar(_STRUCT_CODES[kind], value) for kind, value in zip(types, launch.rest, strict=False)]
    return [*arguments, Scalar("Q", 0), Scalar("Q", 0)]  # the addresses of two scratch buffers
