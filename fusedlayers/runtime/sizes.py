"""Symbolic sizes, so that one plan serves every batch size, length and token count.

While an op is planned, these three are `Size` objects. Arithmetic on them is recorded, and so is the outcome
of each comparison, as a *guard*. The plan then holds for all sizes that pass its guards, and one generated
function works out its grids and offsets. Type checkers see a `Size` as an `int`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "{} * {}": operator.mul,
    "{} // {}": operator.floordiv,
    "{} % {}": operator.mod,
    "{0} if {0} < {1} else {1}": min,
    "{0} if {0} > {1} else {1}": max,
}
_NEUTRAL = {"{} + {}": 0, "{} - {}": 0, "{} * {}": 1, "{} // {}": 1}

# From the variables to the sizes that were asked for, or to None if a guard fails.
SizeFunction = Callable[..., Any]


def _arithmetic(form: str, reflected: bool = False) -> Callable[["Size", Any], Any]:
    if reflected:
        return lambda size, other: size.sizes.combine(form, other, size)
    return lambda size, other: size.sizes.combine(form, size, other)


def _comparison(symbol: str, compare: Callable[[int, int], bool]) -> Callable[["Size", Any], Any]:
    def guarded(size: "Size", other: Any) -> bool:
        if not isinstance(other, int | Size):
            return NotImplemented
        outcome = compare(size.example, example_of(other))
        if other is not size:
            size.sizes.guards[f"{'not ' * outcome}{size} {symbol} {other}"] = size, other
        return outcome

    return guarded


class Size:
    """It has no `__index__`, so code that would fix its value raises."""

    __slots__ = ("example", "formula", "name", "operands", "sizes")

    def __init__(
        self, sizes: "Sizes", name: str, example: int, formula: str = "", operands: Any = ()
    ) -> None:
        self.sizes, self.name, self.example = sizes, name, example
        self.formula, self.operands = formula, operands

    __add__ = __radd__ = _arithmetic("{} + {}")
    __mul__ = __rmul__ = _arithmetic("{} * {}")
    __sub__, __rsub__ = _arithmetic("{} - {}"), _arithmetic("{} - {}", True)
    __floordiv__, __rfloordiv__ = _arithmetic("{} // {}"), _arithmetic("{} // {}", True)
    __mod__, __rmod__ = _arithmetic("{} % {}"), _arithmetic("{} % {}", True)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return self.name


def example_of(size: Any) -> int:
    """Its value in the call that is being planned. Nothing that a kernel does may depend on this."""
    return size.example if isinstance(size, Size) else size


def _extreme(form: str, first: Any, second: Any) -> int:
    size = first if isinstance(first, Size) else second
    if first is second or not isinstance(size, Size):
        return _ARITHMETIC[form](first, second)
    return size.sizes.combine(form, first, second)


def smaller(first: int, second: int) -> int:
    """`min`, without a guard."""
    return _extreme("{0} if {0} < {1} else {1}", first, second)


def larger(first: int, second: int) -> int:
    """`max`, without a guard."""
    return _extreme("{0} if {0} > {1} else {1}", first, second)


class Sizes:
    """The variables of one plan, and all that has been derived from them."""

    def __init__(self, examples: Sequence[int]) -> None:
        self.variables: list[Any] = [Size(self, f"v{index}", value) for index, value in enumerate(examples)]
        self.guards: dict[str, tuple[Any, Any]] = {}  # by the condition under which one fails
        self._derived: dict[str, Size] = {}  # by formula, so that equal sizes are one object

    def combine(self, form: str, left: Any, right: Any) -> Any:
        if not isinstance(right, Size) and right == _NEUTRAL.get(form):
            return left
        formula = form.format(left, right)
        if formula not in self._derived:
            example = _ARITHMETIC[form](example_of(left), example_of(right))
            self._derived[formula] = Size(self, f"s{len(self._derived)}", example, formula, (left, right))
        return self._derived[formula]

    def function(self, results: Sequence[Any], guarded: bool = False) -> SizeFunction:
        lines, known = [f"def sizes({', '.join(map(str, self.variables))}):"], set()

        def define(sizes: Sequence[Any]) -> None:
            pending, missing = list(sizes), []
            while pending:
                size = pending.pop()
                if isinstance(size, Size) and size.formula and size.name not in known:
                    known.add(size.name)
                    missing.append(size)
                    pending += size.operands
            missing.sort(key=lambda size: int(size.name[1:]))
            lines.extend(f"{size} = {size.formula}" for size in missing)

        for failure, operands in self.guards.items() if guarded else ():
            define(operands)
            lines.append(f"if {failure}: return None")
        define(results)
        lines.append(f"return {list(results)}")
        scope: dict[str, Any] = {}
        exec("\n ".join(lines), scope)
        return scope["sizes"]
