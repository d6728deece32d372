"""The report that each adapter's `explain` returns."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from fusedlayers.dispatch import Call, listening
from fusedlayers.encoder.description import ATTENTION, MLP
from fusedlayers.encoder.job import Job
from fusedlayers.encoder.route import calls_of


class ExplainedCall(NamedTuple):
    layer: str
    op: str
    backend: str
    reason: str


class Explanation(list[ExplainedCall]):
    """A list of calls that prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "Nothing that this library fuses ran: no transformer layer, and none of its ops."
        rows = [("layer", "op", "back end", "reason"), *self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__


NOT_PATCHED = "call patch_model, which leaves out only a subclass or a replaced forward"
UNSUPPORTED = "patch_model does not know it, and register_family adds an encoder layer"


def _receivers() -> Iterator[Any]:
    """The `self` of each method that this thread is in, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals.get("self")
        frame = frame.f_back


def _is_fused(layer: Any) -> bool:
    forward = inspect.unwrap(layer.forward)  # transformers decorates that of each subclass
    return getattr(forward, "__globals__", {}).get("__name__", "").startswith("fusedlayers")


class _Locator:
    """Finds the layer that makes a call from Python's frames, since a hook would split a stack of layers."""

    def __init__(self, model: Any, layers: Iterable[tuple[str, Any]], children: str) -> None:
        self.model, self.children = model, children
        self.names = {id(layer): name or type(layer).__name__ for name, layer in layers}
        self.modules = {id(module) for module in self._within(model)}
        self.turns: dict[Job, Iterator[str]] = {}
        self.latest: dict[Job, str] = {}

    def _children(self, module: Any) -> list[Any]:
        """Unlike `children()`, with each use of a shared one."""
        return [child for child in vars(module)[self.children].values() if child is not None]

    def _within(self, module: Any) -> Iterator[Any]:
        yield module
        for child in self._children(module):
            yield from self._within(child)

    def _turns(self, job: Job, caller: Any) -> Iterator[str]:
        """The layer of each of the job's calls, if it runs a stack. `caller` holds that, or is in it."""
        turns = [part.layer for leg in job.route.legs for part in leg.parts for _ in calls_of(part)]
        is_layer = id(caller) in self.names
        for module in self._within(self.model if is_layer else caller) if len(turns) > 1 else ():
            layers = list(map(id, self._children(module)))
            is_stack = len(layers) == turns[-1] + 1 and all(layer in self.names for layer in layers)
            if is_stack and (id(caller) in layers or not is_layer):
                return iter([self.names[layers[turn]] for turn in turns])
        return iter(())

    def layer_of(self, call: Call) -> str:
        running = [one for one in _receivers() if type(one) is Job or id(one) in self.modules]
        if running and type(job := running[0]) is Job and call.op in (ATTENTION, MLP):
            if job not in self.turns:
                caller = next((one for one in running if type(one) is not Job), self.model)
                self.turns[job] = self._turns(job, caller)
            self.latest[job] = next(self.turns[job], "")
        names = (self.latest.get(one) if type(one) is Job else self.names.get(id(one)) for one in running)
        return next(filter(None, names), type(self.model).__name__)


def explain_run(
    run: Callable[[], object],
    model: Any,
    layers: Sequence[tuple[str, Any]],
    children: str,
    after_hook: str,
    why_stock: Callable[[Any], str],
) -> Explanation:
    """Attribute each call of `run` to the innermost of the named layers that is running, or else to `model`.

    `children` is the modules' attribute that holds their submodules, and `after_hook` their method that adds
    a hook.
    """
    report, locator = Explanation(), _Locator(model, layers, children)
    lengths = []  # of the report, when each running stock layer began

    def note(calls: Iterable[Call]) -> None:
        report.extend([ExplainedCall(locator.layer_of(call), *call) for call in calls])

    def enter(*_: Any) -> None:
        lengths.append(len(report))

    def leave(layer: Any, *_: Any) -> None:
        if len(report) == lengths.pop():
            reason = f"{type(layer).__name__} is not a fused layer: {why_stock(layer)}"
            report.append(ExplainedCall(locator.names[id(layer)], "layer", "stock", reason))

    with listening(note), ExitStack() as hooks:
        for _, layer in layers:
            if not _is_fused(layer):
                hooks.callback(layer.register_forward_pre_hook(enter).remove)
                hooks.callback(getattr(layer, after_hook)(leave).remove)
        run()
    return report
