"""Makes Triton's interpreter refuse any address outside the tensors that a kernel was given."""

import contextlib
import threading
from unittest import mock

import numpy as np

from fusedlayers.runtime.planner import Planner
from tests.support.cases import fresh_plans


def _bytes_spanned(plan, slot):
    if slot is None:
        return 0
    if not slot.strides or any(isinstance(size, int) and not size for size in slot.shape):
        return plan.bytes(slot)
    span = 1 + sum((size - 1) * stride for size, stride in zip(slot.shape, slot.strides, strict=True))
    return plan.bytes(slot._replace(shape=(span,)))


@contextlib.contextmanager
def checked_addresses():
    """Applies to plans that are made inside the context. On a GPU it does nothing."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from fusedlayers.backends.triton.steps import interpreted_step

    add, running = Planner.add, threading.local()

    def add_checked(plan, load, slots, sizes=()):
        if getattr(load, "func", None) is not interpreted_step:
            return add(plan, load, slots, sizes)

        def step(addresses, values, stream):
            spans = zip(addresses, values[len(sizes) :], strict=True)
            extents = [(address, address + size) for address, size in spans if address is not None]
            running.name, running.extents = load.args[0].fn.__name__, np.array(extents, np.uint64)
            load()(addresses, values, stream)

        return add(plan, lambda: step, slots, [*sizes, *(_bytes_spanned(plan, slot) for slot in slots)])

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
        fresh_plans(),
        mock.patch.object(Planner, "add", add_checked),
        checking(builder.create_masked_load, 1),
        checking(builder.create_masked_store, 2),
    ):
        yield
