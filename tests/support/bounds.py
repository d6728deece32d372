"""Makes Triton's interpreter refuse any address outside the tensors that a kernel was given."""

import contextlib
import threading
from unittest import mock

import numpy as np

from tests.support.cases import separate_buffers
from tests.support.environment import ON_GPU


def _extent(tensor):
    """The addresses of a torch or Paddle tensor's first byte, and of the byte after its last."""
    strides = tensor.strides if hasattr(tensor, "strides") else tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (0 if 0 in tensor.shape else span * tensor.element_size())


@contextlib.contextmanager
def checked_addresses():
    """Applies to plans that are made inside the context. On a GPU it does nothing."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from fusedlayers.backends.triton import launch

    make_step, running = launch.interpreted_step, threading.local()

    def make_checked_step(jit, plan, dtypes):
        step = make_step(jit, plan, dtypes)

        def checked(tensors, addresses, stream):
            extents = [_extent(tensors[place]) for place in plan.places if tensors[place] is not None]
            running.name, running.extents = jit.fn.__name__, np.array(extents, np.uint64)
            step(tensors, addresses, stream)

        return checked

    def checking(access, mask_index):
        def checked(*arguments, **keywords):
            used = arguments[0].data[
                np.broadcast_to(arguments[mask_index].data, arguments[0].data.shape) != 0
            ]
            if used.size:
                starts, ends = running.extents.T
                if not ((starts <= used.min()) & (used.max() < ends)).any():
                    raise IndexError(f"{running.name} goes outside its tensors in {access.__name__}")
            return access(*arguments, **keywords)

        return mock.patch.object(builder, access.__name__, checked)

    with (
        contextlib.nullcontext() if ON_GPU else separate_buffers(),
        mock.patch.object(launch, "interpreted_step", make_checked_step),
        checking(builder.create_masked_load, 1),
        checking(builder.create_masked_store, 2),
    ):
        yield
