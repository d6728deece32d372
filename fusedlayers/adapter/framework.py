"""What the core asks of an adapter, on tensors that the framework's autograd tracks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from fusedlayers.dispatch import Call, Limits
from fusedlayers.encoder.description import Precision
from fusedlayers.ops.op import Op
from fusedlayers.ops.program import Program, Request
from fusedlayers.runtime.host import DType, Host, Tensor


class Conditions(NamedTuple):
    """The framework's state that decides how a call runs."""

    precision: Precision
    gradients: bool
    reason: str | None  # why only the framework's own ops may run, whichever back end is named
    others: Hashable = None  # whatever else a remembered route depends on


class Framework(ABC):
    float32: DType
    moves_tensors: bool  # whether its own ops take tensors that lie on different devices

    # The autograd bridge.

    @abstractmethod
    def conditions(self, x: Tensor) -> Conditions: ...

    @abstractmethod
    def choose(self, op: str, x: Tensor, dtype: str, obstacle: str | None, limits: Limits) -> Call:
        """`dispatch.choose`, for the device of `x`."""

    @abstractmethod
    def record(self, op: str, backend: str, reason: str, x: Any = None) -> None:
        """`fallbacks.record`, for a call on `x`. Compiled code notes a call once, as it compiles."""

    @abstractmethod
    def warn_once(self, message: str) -> None:
        """`fallbacks.warn_once`. Compiled code warns as it compiles."""

    @abstractmethod
    def fp8_refusal(self, x: Tensor) -> str | None:
        """`dispatch.fp8_refusal`, for the device of `x`."""

    @abstractmethod
    def run(
        self,
        request: Request,
        varying: Mapping[str, Tensor],
        fixed: Sequence[Tensor],
        program: Program | None = None,
    ) -> Any:
        """The op's result, or a tuple of several. `fixed` are contiguous, and match any `program`."""

    @abstractmethod
    def run_op(self, op: type[Op], options: Any, inputs: Any) -> Any:
        """A stand-alone op on its kernels, or None if the caller should run its portable form."""

    @abstractmethod
    def fall_back(self, op: type[Op], x: Tensor, obstacle: str) -> None:
        """Note that `op` runs `portable` for want of a kernel. Raises if only kernel back ends are named."""

    def neuron_runtime(self) -> Any:
        """An `nki.forward.Runtime`."""
        raise NotImplementedError

    @abstractmethod
    def host(self, x: Tensor) -> Host: ...

    @abstractmethod
    def draw_seed(self, x: Tensor) -> Tensor:
        """Two int32 values on the device of `x`, from the framework's generator."""

    @abstractmethod
    def guard(self, tensors: Sequence[Tensor]) -> Callable[..., bool]:
        """A function that says whether its arguments have these tensors' types and layouts. It holds none."""

    @abstractmethod
    def storage_obstacle(self, x: Tensor, tensors: Mapping[str, Tensor]) -> str | None:
        """Why a kernel for `x` cannot read `tensors`, as the rest of a sentence about `x`."""

    @abstractmethod
    def contiguous(self, x: Tensor) -> Tensor:
        """`x` itself if it is."""

    @abstractmethod
    def is_traced(self) -> bool:
        """Whether something records the framework's ops."""

    @abstractmethod
    def dtype_name(self, x: Tensor) -> str:
        """Empty for a dtype that no kernel reads."""

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def device(self, x: Tensor) -> object:
        """Something to compare and to print; the same for all tensors of a static graph."""

    @abstractmethod
    def wants_gradient(self, x: Tensor | None) -> bool: ...

    @abstractmethod
    def holds_host_values(self, x: Tensor) -> bool:
        """Whether `x` can be read with no wait for a device and no harm to a trace."""

    @abstractmethod
    def autocast_dtype(self, x: Tensor) -> str | None:
        """The dtype of matrix products on the device of `x`, if autocast is on."""

    @abstractmethod
    def without_autocast(self, x: Tensor) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def may_synchronize(self, x: Tensor) -> bool:
        """Whether values may be read to the host: not while a graph is traced or captured."""

    @abstractmethod
    def records_gradients(self) -> bool: ...

    # Array functions for the portable path. Tensors also need operators, slicing, `reshape`, `sum`,
    # `cumsum`, `any`, `tolist` and the other methods that `fusedlayers.functional` calls.

    @abstractmethod
    def cast(self, x: Tensor, dtype: DType) -> Tensor: ...

    def widened(self, x: Tensor) -> Tensor:
        """In float32, unless it is float64."""
        return self.cast(x, self.float32) if self.dtype_name(x) else x

    @abstractmethod
    def scalar(self, value: float, like: Tensor) -> Tensor:
        """A float32 tensor with no axes, made on the device of `like` without waiting for it."""

    @abstractmethod
    def arange(self, count: int, like: Tensor) -> Tensor:
        """In the dtype and on the device of `like`."""

    @abstractmethod
    def unflatten(self, x: Tensor, rows: int, columns: int) -> Tensor:
        """With the last axis split in two."""

    @abstractmethod
    def log_softmax(self, x: Tensor) -> Tensor:
        """Along the last axis."""

    @abstractmethod
    def to_int32(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    @abstractmethod
    def split(self, x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        """Along the first axis."""

    @abstractmethod
    def stable_argsort(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def take(self, x: Tensor, index: Tensor) -> Tensor:
        """Along the first axis."""

    @abstractmethod
    def fill(self, x: Tensor, where: Tensor, value: float) -> Tensor:
        """A copy of `x` with `value` wherever the broadcast booleans are true."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With the weight as this framework stores it."""

    @abstractmethod
    def plain_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
    ) -> Tensor:
        """Over the last axis, for tensors of one dtype."""

    def norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
        """The kernels take any mix of dtypes, but a framework takes only some, which differ by device."""
        if (weight is None or weight.dtype == x.dtype) and (bias is None or bias.dtype == x.dtype):
            return self.plain_norm(x, weight, bias, eps, rms)
        weight, bias = (None if vector is None else self.widened(vector) for vector in (weight, bias))
        out = self.plain_norm(self.widened(x), weight, bias, eps, rms)
        return out if self.conditions(x).precision.float32_norms else self.cast(out, x.dtype)

    @abstractmethod
    def dropout(self, x: Tensor, rate: float) -> Tensor: ...

    @abstractmethod
    def activation(self, name: str, x: Tensor) -> Tensor:
        """By the kernels' name for it."""

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool,
        rate: float,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Each is [batch, length, heads, head size]. `bias` is added to the scores, and excludes `causal`."""
