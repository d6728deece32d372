"""The report that each adapter's `explain` returns."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from fusedlayers.dispatch import trace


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


def explain_run(
    run: Callable[[], object],
    model: Any,
    layers: Iterable[tuple[str, Any]],
    after_hook: str,
    why_stock: Callable[[Any], str],
) -> Explanation:
    """Attribute each call of `run` to the innermost of the named layers that is running, or else to `model`.

    `after_hook` is the layers' method that adds a hook.
    """
    report = Explanation()
    names = {layer: name or type(layer).__name__ for name, layer in layers}
    running = [(type(model).__name__, 0)]  # each with the report's length when it began
    with trace() as calls, ExitStack() as hooks:

        def attribute() -> None:
            report.extend(ExplainedCall(running[-1][0], *call) for call in calls)
            calls.clear()

        def enter(layer: Any, *_: Any) -> None:
            attribute()
            running.append((names[layer], len(report)))

        def leave(layer: Any, *_: Any) -> None:
            attribute()
            name, length = running.pop()
            if len(report) == length:
                reason = f"{type(layer).__name__} is not a fused layer: {why_stock(layer)}"
                report.append(ExplainedCall(name, "layer", "stock", reason))

        for layer in names:
            hooks.callback(layer.register_forward_pre_hook(enter).remove)
            hooks.callback(getattr(layer, after_hook)(leave).remove)
        run()
        attribute()
    return report
