"""Runs a few launcher calls on real tensors, outside any op."""

from fusedlayers.runtime.host import contiguous_strides
from fusedlayers.runtime.layout import lay_out
from fusedlayers.runtime.planner import Planner
from fusedlayers.runtime.sizes import Sizes


def execute(host, program, inputs, strided=()):
    """The tensors for the slots that `program(plan, slots)` returns. `strided` holds indices of `inputs`."""
    plan, slots = Planner(host, host.allows_tf32()), []
    for index, tensor in enumerate(inputs):
        if tensor is None:
            slots.append(None)
            continue
        ((shape, dtype, _, strides),), (address,) = host.layouts([tensor]), host.addresses([tensor])
        strides = strides if index in strided else contiguous_strides(shape)
        slots.append(plan.given(shape, dtype, address % 16 == 0, strides))
    results = program(plan, slots)
    present = [tensor for tensor in inputs if tensor is not None]
    finished = lay_out(plan, Sizes([]), plan.steps, list(filter(None, slots)), list(results))
    return finished.run(present, host.addresses(present), [])
