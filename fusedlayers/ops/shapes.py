"""Checks a stand-alone op's shapes against each other while it is planned, so at no cost to a later call.

The public functions have checked forward's arguments already. Backward needs this: an assignment to
`tensor.data`, or a hook on saved tensors, can give it other shapes than forward had.
"""

from collections.abc import Sequence
from typing import Any

from fusedlayers.ops.op import Op
from fusedlayers.runtime.planner import Slot


def require_shape(op: Op, name: str, slot: Slot | None, *allowed: Sequence[int]) -> None:
    if slot is not None and tuple(slot.shape) not in map(tuple, allowed):
        choices = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
        raise RuntimeError(
            f"{op.name}: {name} has shape {list(slot.shape)}, but the other tensors need {choices}. "
            "Was a tensor replaced between forward and backward?"
        )


def require_forward_shapes(op: Op, grads: Sequence[Slot], saved: Any) -> None:
    """The results' gradients and the `saved` tensors must be what forward would make of these inputs."""
    names = ["a result's gradient"] * len(grads) + [f"what was saved as {name}" for name in saved._fields]
    for name, slot, layout in zip(names, (*grads, *saved), op.layouts(), strict=True):
        if layout is not None:
            require_shape(op, name, slot, layout[0])
