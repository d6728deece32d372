"""Runs ops on a framework's tensors, each feeding the next, as one plan and one autograd node.

This is all that an autograd bridge calls. A chain's tensors are `x`, the seed or None, and then each
op's other inputs. Ops in one chain share the seed, and so must use different dropout sites. Only the
last op may have several results.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from fusedlayers import dispatch
from fusedlayers.dispatch import Call
from fusedlayers.ops.op import OPS, Op
from fusedlayers.runtime.host import Host, Tensor
from fusedlayers.runtime.plan import Part
from fusedlayers.runtime.planner import Planner, Slot, execute, plan_for


class Stage(NamedTuple):
    call: Call
    options: Any
    inputs: Any  # its `x` is ignored; a `seed` of its own replaces the chain's


Bundled = tuple[tuple[int, Part], ...]
Move = Callable[[bool], Stage]  # the stage that packs (True) or unpacks (False)


def between_moves(stages: Sequence[Stage], move: Move | None) -> Sequence[Stage]:
    return stages if move is None else [move(True), *stages, move(False)]


def needs_seed(stages: Sequence[Stage]) -> bool:
    return any([OPS[call.op].needs_seed(options) for call, options, _ in stages])


class Chain(NamedTuple):
    links: tuple[tuple[Call, Any, tuple[int, ...]], ...]  # call, options, and which inputs are given
    strided: tuple[int, ...]  # indices of the tensors that need not be contiguous
    results: int


def link(x: Tensor, seed: Tensor | None, stages: Sequence[Stage]) -> tuple[Chain, list[Tensor | None]]:
    tensors, links, strided = [x, seed], [], []
    for call, options, inputs in stages:
        fields = [field for field, tensor in enumerate(inputs) if field and tensor is not None]
        for field in OPS[call.op].STRIDED:
            if field in fields:
                strided.append(len(tensors) + fields.index(field))
        tensors += [inputs[field] for field in fields]
        links.append((call, options, tuple(fields)))
    return Chain(tuple(links), tuple(strided), OPS[call.op].results), tensors


def made_contiguous(
    tensors: Sequence[Tensor | None], strided: Collection[int], contiguous: Callable[[Tensor], Tensor]
) -> list[Any]:
    return [
        tensor if tensor is None or index in strided else contiguous(tensor)
        for index, tensor in enumerate(tensors)
    ]


def run_forward(host: Host, chain: Chain, tensors: Sequence[Tensor | None], keep: bool) -> list[Any]:
    """The results, followed with `keep` by each op's `x` (None for the first) and its `Saved` fields."""
    results = execute(host, _plan_forward, (chain, keep, False), tensors, chain.strided)
    _record(chain)
    return results


def run_forward_bundled(
    host: Host, chain: Chain, tensors: Sequence[Tensor | None]
) -> tuple[list[Any], Bundled]:
    """As `run_forward` with `keep`, but most of what is kept lies in one more tensor, which comes last.

    The second result tells `run_backward` where.
    """
    plan, addresses = plan_for(host, _plan_forward, (chain, True, True), tensors, chain.strided)
    results = plan.run(tensors, addresses)
    _record(chain)
    return results, plan.bundled


def _record(chain: Chain) -> None:
    for call, _, _ in chain.links:
        if OPS[call.op].traced:
            dispatch.record(call)


def returned(results: Sequence[Tensor], count: int) -> Any:
    """What a caller gets of `run_forward`'s list: one result, or a tuple of several."""
    return results[0] if count == 1 else tuple(results[:count])


def kept_for_backward(
    chain: Chain, tensors: Sequence[Tensor | None], results: Sequence[Any]
) -> tuple[Any, ...]:
    """What `run_backward` takes as `kept`, given the tensors and results of `run_forward`."""
    x = tensors[0] if OPS[chain.links[0][0].op].backward_reads_x else None
    return x, *tensors[1:], *results[chain.results :]


def run_backward(
    host: Host,
    chain: Chain,
    kept: Sequence[Any],
    grads: Sequence[Tensor],
    needed: tuple[bool, ...],
    bundled: Bundled = (),
) -> list[Any]:
    """A gradient for each of the chain's tensors that is `needed`, and None for the others."""
    return execute(host, _plan_backward, (chain, needed, bundled), (*kept, *grads), chain.strided)


def _inputs(chain: Chain) -> Iterator[tuple[Call, Any, dict[str, int]]]:
    """For each op, the index among the chain's tensors of each input but `x`."""
    start = 2
    for call, options, fields in chain.links:
        names = OPS[call.op].Inputs._fields
        indices = {"seed": 1} if "seed" in names else {}
        yield call, options, indices | {names[field]: index for index, field in enumerate(fields, start)}
        start += len(fields)


def _build(
    plan: Planner, call: Call, options: Any, x: Slot | None, indices: dict[str, int], slots: list[Any]
) -> Op:
    op = OPS[call.op]
    given = {name: slots[index] for name, index in indices.items()} | {"x": x}
    return op(
        dispatch.load_backend(call.backend), plan, options, op.Inputs._make(map(given.get, op.Inputs._fields))
    )


def _plan_forward(
    plan: Planner, slots: list[Any], chain: Chain, keep: bool, bundle: bool
) -> list[Slot | None]:
    x: Any = slots[0]
    kept: list[Slot | None] = []
    previous: Op | None = None
    for call, options, indices in _inputs(chain):
        op = _build(plan, call, options, x, indices, slots)
        op.check()
        kept.append(x if previous and op.backward_reads_x and not op.recomputes_x(previous) else None)
        x, saved = op.forward(keep)
        kept += saved or ()
        previous = op
    if bundle:
        plan.bundle(kept)
    results = [x] if chain.results == 1 else x
    return [*results, *kept] if keep else list(results)


def _plan_backward(
    plan: Planner, slots: list[Any], chain: Chain, needed: tuple[bool, ...], bundled: Bundled
) -> list[Slot | None]:
    for index, part in bundled:
        slots[len(needed) + index - chain.results] = plan.part_of(slots[-chain.results - 1], part)
    kept = iter(slots[len(needed) :])
    ops, x_needed = [], needed[0]
    earlier: tuple[Op, Any] | None = None
    for call, options, indices in _inputs(chain):
        x = next(kept)
        if earlier and x is None and OPS[call.op].backward_reads_x:
            x = plan.empty(*earlier[0].layouts()[0])  # type: ignore[misc]  # never filled, so it takes no memory
            op = _build(plan, call, options, x, indices, slots)
            op.recompute_x = functools.partial(earlier[0].result_again, earlier[1])
        else:
            op = _build(plan, call, options, x if earlier else slots[0], indices, slots)
        saved = op.Saved._make(next(kept) for _ in op.Saved._fields)
        earlier = op, saved
        wanted = {name: index for name, index in indices.items() if needed[index]} | (
            {"x": 0} if x_needed else {}
        )
        if wanted:
            ops.append((op, saved, wanted))
            x_needed = True

    grad_out = slots[-1] if chain.results == 1 else tuple(slots[-chain.results :])
    grads: list[Any] = [grad_out] + [None] * (len(needed) - 1)
    for op, saved, wanted in reversed(ops):
        found = op.backward(grads[0], saved, wanted)
        for name, index in wanted.items():
            grads[index] = found[name]
    return [grad if flag else None for grad, flag in zip(grads, needed, strict=True)]
