"""What every op provides, so that one autograd bridge in each adapter can run them all."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from types import ModuleType
from typing import Any, ClassVar

from fusedlayers.host import DType
from fusedlayers.plan import Planner, Slot

Grads = dict[str, Slot | None]
Layout = tuple[tuple[int, ...], DType]

OPS: dict[str, type["Op"]] = {}  # filled as each op's module is imported


class Op(ABC):
    """One call of an op, forward or backward, as it is planned."""

    name: ClassVar[str]
    # Named tuples. Options hold str, bool, int and float fields, one of them `compute_dtype`.
    # Inputs and Saved hold tensors or None; the first input is `x`, and dropout's is `seed`.
    Options: ClassVar[Any]
    Inputs: ClassVar[Any]
    Saved: ClassVar[Any]
    STRIDED: ClassVar[tuple[int, ...]] = ()  # indices of the inputs that need not be contiguous
    traced: ClassVar[bool] = True  # whether `trace` lists it
    backward_reads_x: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPS[cls.name] = cls

    def __init__(self, kernels: ModuleType, plan: Planner, options: Any, inputs: Any) -> None:
        self.kernels, self.plan, self.options, self.inputs = kernels, plan, options, inputs

    @classmethod
    @abstractmethod
    def obstacle(cls, options: Any, inputs: Any) -> str | None:
        """Why the kernels do not cover these valid inputs, if they do not. Takes real tensors."""

    @staticmethod
    def needs_seed(options: Any) -> bool:
        return False

    @abstractmethod
    def check(self) -> None:
        """Raise for shapes that would make a kernel read out of bounds."""

    @abstractmethod
    def layouts(self) -> list[Layout | None]:
        """Shapes and dtypes of the result and of each field of `Saved`, for compilers that trace."""

    @abstractmethod
    def forward(self, keep: bool) -> tuple[Slot, Any]:
        """The result and, with `keep`, a `Saved`."""

    @abstractmethod
    def backward(self, grad_out: Slot, saved: Any, wanted: Collection[str]) -> Grads:
        """Gradients of the inputs named in `wanted`, each in its input's shape and dtype."""

    def refuse(self, field: str, expected: object) -> None:
        actual = list(getattr(self.inputs, field).shape)
        raise RuntimeError(f"{self.name}: {field} has shape {actual}, expected {expected}")
