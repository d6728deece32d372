"""Runs an op on a framework's tensors. This is all that an autograd bridge calls."""

from collections.abc import Sequence
from typing import Any

from fusedlayers import dispatch
from fusedlayers.dispatch import Call
from fusedlayers.host import Host, Tensor
from fusedlayers.ops.op import OPS
from fusedlayers.plan import Planner, Slot, execute


def run_forward(
    host: Host, call: Call, options: Any, inputs: Sequence[Tensor | None], keep: bool
) -> list[Tensor | None]:
    """The result, followed with `keep` by the fields of the op's `Saved`."""
    results = execute(
        host, _plan_forward, (call.op, call.backend, options, keep), inputs, OPS[call.op].STRIDED
    )
    dispatch.record(call)
    return results


def run_backward(
    host: Host,
    call: Call,
    options: Any,
    inputs_and_saved: Sequence[Tensor | None],
    grad: Tensor,
    needed: tuple[bool, ...],
) -> list[Tensor | None]:
    """A gradient for each input that is `needed`, and None for the others."""
    arguments = (call.op, call.backend, options, needed)
    return execute(host, _plan_backward, arguments, (*inputs_and_saved, grad), OPS[call.op].STRIDED)


def _plan_forward(
    plan: Planner, slots: list[Slot | None], name: str, backend: str, options: Any, keep: bool
) -> list[Slot | None]:
    op = OPS[name](dispatch.load_backend(backend), plan, options, OPS[name].Inputs._make(slots))
    op.check()
    out, saved = op.forward(keep)
    return [out, *(saved or ())]


def _plan_backward(
    plan: Planner, slots: list[Any], name: str, backend: str, options: Any, needed: tuple[bool, ...]
) -> list[Slot | None]:
    inputs, saved = (
        OPS[name].Inputs._make(slots[: len(needed)]),
        OPS[name].Saved._make(slots[len(needed) : -1]),
    )
    wanted = [field for field, flag in zip(inputs._fields, needed, strict=True) if flag]
    grads = OPS[name](dispatch.load_backend(backend), plan, options, inputs).backward(
        slots[-1], saved, wanted
    )
    return [grads[field] if field in wanted else None for field in inputs._fields]
