"""Plans an op's forward and backward together, for all the sizes of one size class."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fusedlayers.dispatch import Call
from fusedlayers.ops.op import Layout, Op
from fusedlayers.runtime.layout import Bundle, buffers_used, bundle_of, lay_out
from fusedlayers.runtime.plan import Plan
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import Sizes

_one_at_a_time = threading.Lock()  # laying out adds to the planner and the sizes


class Recording:
    """Forward returns the results and then, if any gradient is needed, the bundle.

    Backward takes the inputs in `kept`, the bundle and the results' gradients. Since it is recorded with
    forward, exactly what it reads is kept.
    """

    def __init__(
        self,
        op: Op,
        sizes: Sizes,
        inputs: dict[str, Slot],
        needed: Sequence[bool] | None,
        calls: tuple[Call, ...] = (),
    ) -> None:
        plan: Planner = op.plan
        op.check()
        found, saved = op.forward(needed is not None)
        self.calls = op.explained(calls)
        results = [found] if op.results == 1 else list(found)
        given, forward_steps, forward_buffers = list(inputs.values()), plan.steps[:], len(plan.buffers)
        bundle: Bundle | None = None
        self.kept: list[int] = []
        self._pending: dict[str, Callable[[], Plan]] = {}
        if needed is not None:
            upstream = [plan.empty(result.shape, result.dtype) for result in results]
            wanted = [name for name, flag in zip(inputs, needed, strict=True) if flag]
            found = op.backward(upstream[0] if op.results == 1 else tuple(upstream), saved, wanted)
            grads = [found[name] if name in wanted else None for name in inputs]
            steps = plan.steps[len(forward_steps) :]
            read = {*buffers_used(steps), *(slot.buffer for slot in (*grads, *saved) if slot)}
            bundle = bundle_of(
                plan, sorted(buffer for buffer in read if len(given) <= buffer < forward_buffers)
            )
            self.kept = [index for index, slot in enumerate(given) if slot.buffer in read]
            taken = [*(given[index] for index in self.kept), bundle.whole, *upstream]
            backward = functools.partial(lay_out, plan, sizes, steps, taken, grads, bundle)
            self._pending |= {"backward": backward, "joined backward": lambda: backward(joins=True)}
            results.append(bundle.whole)
        self._pending["forward"] = lambda: lay_out(plan, sizes, forward_steps, given, results, bundle)
        self._plans: dict[str, Plan] = {}

        self.step_count = len(plan.steps)
        self.fits = sizes.function([], guarded=True)  # returns None if it does not
        self._dtypes = [result.dtype for result in results]
        self._ranks = [len(result.shape) for result in results]
        self._shapes = sizes.function([size for result in results for size in result.shape])

    def result_layouts(self, variables: Sequence[Any]) -> list[Layout]:
        """Of what forward returns. These are the same formulas in every size class."""
        sizes = iter(self._shapes(*variables))
        shapes = [tuple([next(sizes) for _ in range(rank)]) for rank in self._ranks]
        return list(zip(shapes, self._dtypes, strict=True))

    def plan(self, direction: str) -> Plan:
        """Its first use waits for the kernels to compile."""
        if direction not in self._plans:
            with _one_at_a_time:
                if direction in self._pending:
                    self._plans[direction] = self._pending[direction]()
                    del self._pending[direction]
        return self._plans[direction]
