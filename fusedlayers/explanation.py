"""The report that each adapter's `explain` returns."""

from typing import NamedTuple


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
