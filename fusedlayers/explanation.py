"""The report that each adapter's `explain` returns."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from fusedlayers.dispatch import Call, trace


class ExplainedCall(NamedTuple):
    layer: str
    op: str
    backend: str
    reason: str


class Explanation(list[ExplainedCall]):
    """A list of calls that prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "No encoder layer ran."
        rows = [("layer", "op", "back end", "reason"), *self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__


def explain_run(run: Callable[[], object], layers: Iterable[tuple[str, Any]], after_hook: str) -> Explanation:
    """Attribute the calls of `run` to the named layers. `after_hook` is their method that adds a hook."""
    report = Explanation()
    names = {layer: name or type(layer).__name__ for name, layer in layers}
    with trace() as calls, ExitStack() as hooks:

        def note(layer: Any, *_: Any) -> None:
            unfused = Call("layer", "stock", f"{type(layer).__name__} is not a fused layer")
            report.extend(ExplainedCall(names[layer], *call) for call in calls or [unfused])

        for layer in names:
            hooks.callback(layer.register_forward_pre_hook(lambda *_: calls.clear()).remove)
            hooks.callback(getattr(layer, after_hook)(note).remove)
        run()
    return report
