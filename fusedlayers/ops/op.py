"""What every op provides, so that one autograd bridge in each adapter can run them all."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from fusedlayers.dispatch import Call
from fusedlayers.runtime.host import FLOAT_DTYPES, DType
from fusedlayers.runtime.planner import Planner, Slot

Grads = dict[str, Slot | None]
Layout = tuple[tuple[int, ...], DType]

OPS: dict[str, type["Op"]] = {}  # filled as each op's module is imported

MAX_WIDTH = 32768  # the norm kernels hold a whole row
MAX_ROWS = 2**30  # row indices are 32-bit, although addresses are not


def rows_obstacle(dtype: str, shape: Sequence[int], max_width: int = MAX_WIDTH) -> str | None:
    """Why no kernel covers rows [..., width] of this dtype, if none does."""
    if dtype not in FLOAT_DTYPES:
        return f"the kernels take {', '.join(FLOAT_DTYPES)}"
    if not 0 < shape[-1] <= max_width or math.prod(shape[:-1]) > MAX_ROWS:
        return f"the kernels take up to {MAX_ROWS} rows of width 1 to {max_width}"
    return None


def norm_input_dtype(plan: Planner, width: int, result: DType) -> DType:
    """In which a norm's input is kept. In a very narrow row, rounding would swamp the deviation."""
    return result if width >= 16 else plan.float32


class NothingSaved(NamedTuple):
    pass


class Op(ABC):
    """One call of an op, forward and backward, as it is planned."""

    name: ClassVar[str]
    # Named tuples. Options hold str, bool, int and float fields, one of them `compute_dtype`.
    # Inputs and Saved hold tensors or None; the first input is `x`, and dropout's is `seed`.
    Options: ClassVar[Any]
    Inputs: ClassVar[Any]
    Saved: ClassVar[Any]
    STRIDED: ClassVar[tuple[str, ...]] = ()  # the inputs that need not be contiguous
    # With several results, `forward` returns a tuple of them and `backward` gets a tuple of gradients.
    results: ClassVar[int] = 1
    kernels: Any  # a back end; each op narrows it to the Protocols that it calls

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPS[cls.name] = cls

    def __init__(self, kernels: Any, plan: Planner, options: Any, inputs: Any) -> None:
        self.kernels, self.plan, self.options, self.inputs = kernels, plan, options, inputs

    @classmethod
    def inputs_from(cls, named: Mapping[str, Any]) -> Any:
        return cls.Inputs._make(map(named.get, cls.Inputs._fields))

    @classmethod
    def obstacle(cls, options: Any, inputs: Any) -> str | None:
        """Why the kernels do not cover these valid inputs, if they do not. Takes real tensors."""
        return None

    @staticmethod
    def needs_seed(options: Any) -> bool:
        return False

    @staticmethod
    def axes(options: Any) -> dict[str, str]:
        """For each input whose size a plan leaves open: a letter for each open axis, else a dot."""
        return {}

    @staticmethod
    def other_sizes() -> Iterable[dict[str, int]]:
        """Values for those letters that between them meet every size class."""
        return ()

    def check(self) -> None:  # noqa: B027
        """Raise for shapes that would make a kernel read out of bounds, unless every caller already has."""

    def layouts(self) -> list[Layout | None]:
        """Of each result and each field of `Saved`, for compilers. An op with `axes` needs none."""
        raise NotImplementedError

    @abstractmethod
    def forward(self, keep: bool) -> tuple[Any, Any]:
        """The result and, with `keep`, a `Saved`."""

    def backward(self, grad_out: Any, saved: Any, wanted: Collection[str]) -> Grads:
        """Gradients of the inputs named in `wanted`, each in its input's shape and dtype."""
        raise NotImplementedError

    def explained(self, calls: tuple[Call, ...]) -> tuple[Call, ...]:
        """What `trace` lists: the request's calls, with what `forward` chose for these sizes."""
        return calls

    def allocate(self, keep: bool) -> list[Any]:
        """A new tensor for each of `layouts`; without `keep`, None for those of `Saved`."""
        return [
            self.plan.empty(*layout) if layout and (keep or index < self.results) else None
            for index, layout in enumerate(self.layouts())
        ]

    def refuse(self, field: str, expected: object) -> None:
        actual = list(getattr(self.inputs, field).shape)
        raise RuntimeError(f"{self.name}: {field} has shape {actual}, expected {expected}")
