"""Turns a kernel and its fixed arguments into a step of a plan."""

import inspect
import operator
from typing import Any, NamedTuple

import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedlayers.backends.triton import interpreter
from fusedlayers.replay import Step

_MAX_ENCODED_DESCRIPTORS = 8192
_encoded_descriptors: dict[tuple[int, str], list[Any]] = {}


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


def compiled_step(compiled: Any, launch: Launch) -> Step:
    metadata = compiled.metadata
    if triton.__version__.startswith("3.6.") and metadata.target.backend == "cuda":
        if not (metadata.global_scratch_size or metadata.profile_scratch_size):
            return _direct_step(compiled, launch)
    programs, places, descriptors, rest = launch
    run, pick = compiled.run, operator.itemgetter(*places)
    kernel = (compiled.function, compiled.packed_metadata, None, None, None)  # no hooks

    def step(tensors: list[Any], addresses: list[Any], stream: int) -> None:
        pointers = list(pick(addresses))
        for index, descriptor in descriptors.items():
            pointers[index] = _with_base(descriptor, pointers[index])
        run(programs, 1, 1, stream, *kernel, *pointers, *rest)

    return step


def _direct_step(compiled: Any, launch: Launch) -> Step:
    """Calls the C launcher, whose arguments differ between Triton versions, and reuses encoded descriptors.

    Encoding a product's descriptors anew takes three times as long as launching it.
    """
    from triton.backends.nvidia.driver import make_tensordesc_arg

    programs, places, descriptors, rest = launch
    launcher, pick = compiled.run, operator.itemgetter(*places)
    flags = (launcher.launch_cooperative_grid, launcher.launch_pdl)
    kernel = (
        compiled.function,
        *flags,
        None,
        None,
        compiled.packed_metadata,
        None,
        None,
        None,
    )  # no scratch or hooks
    run = launcher.launch
    if not descriptors:
        return lambda tensors, addresses, stream: run(
            programs, 1, 1, stream, *kernel, *pick(addresses), *rest
        )

    run = inspect.getclosurevars(run).nonlocals["launcher"]  # beneath the wrapper that encodes
    encodings = [
        (index, descriptor, layout, f"{descriptor.shape}{layout}")
        for (index, descriptor), layout in zip(
            descriptors.items(), compiled.metadata.tensordesc_meta, strict=True
        )
    ][::-1]  # from the right, since each expands to several arguments

    def step(tensors: list[Any], addresses: list[Any], stream: int) -> None:
        pointers = list(pick(addresses))
        for index, descriptor, layout, name in encodings:
            key = (pointers[index], name)
            encoded = _encoded_descriptors.get(key)
            if encoded is None:
                if len(_encoded_descriptors) >= _MAX_ENCODED_DESCRIPTORS:
                    _encoded_descriptors.clear()
                encoded = _encoded_descriptors[key] = make_tensordesc_arg(
                    _with_base(descriptor, key[0]), layout
                )
            pointers[index : index + 1] = encoded
        run(programs, 1, 1, stream, *kernel, *pointers, *rest)

    return step
