"""The core's `Framework` for Paddle."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fusedlayers import dispatch
from fusedlayers.adapter import fallbacks
from fusedlayers.adapter.framework import Conditions, Framework
from fusedlayers.dispatch import PORTABLE, Call, Limits
from fusedlayers.ops.op import OPS, Op
from fusedlayers.ops.program import Program, Request, program_for
from fusedlayers.runtime.host import CPU, DType
from fusedlayers_paddle import bridge, compat, modes
from fusedlayers_paddle.host import DTYPE_NAMES, host_for, storage_problem

LARGEST_EPS = 1e-3  # that Paddle's own norm takes
_layout = operator.attrgetter("shape", "strides", "dtype")


def _place(x: Tensor) -> Any:
    return x.place if paddle.in_dynamic_mode() else None


def is_on_gpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.place.is_gpu_place()


def _random_seed() -> Tensor:
    return paddle.randint(0, 2**31 - 1, [2], dtype="int32")


def _seed_for_a_graph() -> Tensor:
    """A CUDA graph freezes `randint`, but gives `dropout` new random numbers at each replay."""
    with compat.autocast_off():
        bits = (F.dropout(paddle.ones([2, 30], "float32"), 0.5) > 0).astype("int32")
        powers = paddle.bitwise_left_shift(paddle.ones([30], "int32"), paddle.arange(30, dtype="int32"))
        return (bits * powers).sum(-1).astype("int32")


def _storage(x: Tensor) -> str:
    return storage_problem(x) or str(x.place)


class _Guard:
    """Comparing devices is slow, so it is done only when an address has changed."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.types, self.layouts = list(map(type, tensors)), list(map(_layout, tensors))
        self.storages, self.addresses = list(map(_storage, tensors)), list[int]()

    def __call__(self, *tensors: Tensor) -> bool:
        if list(map(type, tensors)) != self.types or list(map(_layout, tensors)) != self.layouts:
            return False
        addresses = list(map(Tensor.data_ptr, tensors)) if all(map(compat.holds_data, tensors)) else []
        if not (addresses and addresses == self.addresses) and list(map(_storage, tensors)) != self.storages:
            return False
        self.addresses = addresses
        return True


class PaddleFramework(Framework):
    float32 = paddle.float32
    moves_tensors = True
    contiguous = staticmethod(bridge.contiguous)

    def conditions(self, x: Tensor) -> Conditions:
        reason = modes.static_graph()
        return Conditions(modes.precision(x), paddle.is_grad_enabled(), reason, reason or _storage(x))

    def choose(self, op: str, x: Tensor, dtype: str, obstacle: str | None, limits: Limits) -> Call:
        host = host_for(x)
        return dispatch.choose(
            op, dispatch.named_backends, host.chip if host else CPU, dtype, obstacle, limits
        )

    def record(self, op: str, backend: str, reason: str, x: Any = None) -> None:
        fallbacks.record(Call(op, backend, reason), is_on_gpu(x))

    def warn_once(self, message: str) -> None:
        fallbacks.warn_once(message)

    def fp8_refusal(self, x: Tensor) -> str | None:
        return dispatch.fp8_refusal(self.host(x).chip)

    def run(
        self,
        request: Request,
        varying: Mapping[str, Tensor],
        fixed: Sequence[Tensor],
        program: Program | None = None,
    ) -> Any:
        tensors = [*_readable(OPS[request.op], varying), *fixed]
        return bridge.run(
            program or program_for(self.host(tensors[0]), request, fixed), tuple(varying), tensors
        )

    def run_op(self, op: type[Op], options: Any, inputs: Any) -> Any:
        named = {name: x for name, x in zip(op.Inputs._fields, inputs, strict=True) if x is not None}
        call = Call(op.name, PORTABLE, modes.static_graph() or "")
        if not call.reason:
            elsewhere = self.storage_obstacle(inputs.x, named)
            obstacle = f"the input {elsewhere}" if elsewhere else op.obstacle(options, inputs)
            limits = dispatch.limits(op.name, options, inputs, paddle.is_grad_enabled())
            call = self.choose(op.name, inputs.x, options.compute_dtype, obstacle, limits)
        if call.backend == PORTABLE:
            self.record(*call, inputs.x)
            return None
        if op.needs_seed(options):
            named["seed"] = self.draw_seed(inputs.x)
        return self.run(
            Request(op.name, call.backend, options, tuple(named), (call,)), {}, _readable(op, named)
        )

    def fallback_reason(self, op: str, obstacle: str) -> str:
        """The reason to give for running `portable`. Raises if only kernel back ends are named."""
        reason = modes.static_graph()
        if reason is None:
            reason = dispatch.choose(op, dispatch.named_backends, CPU, "", obstacle).reason
            return reason if obstacle in reason else obstacle
        return reason

    def fall_back(self, op: type[Op], x: Tensor, obstacle: str) -> None:
        self.record(op.name, PORTABLE, self.fallback_reason(op.name, obstacle), x)

    def host(self, x: Tensor) -> Any:
        return host_for(x)

    def draw_seed(self, x: Tensor) -> Tensor:
        """A tensor from Paddle's generator, so that `paddle.seed` and `recompute` both govern it."""
        return bridge.on_device(self.host(x), _random_seed if self.may_synchronize(x) else _seed_for_a_graph)

    def guard(self, tensors: Sequence[Tensor]) -> Callable[..., bool]:
        return _Guard(tensors)

    def storage_obstacle(self, x: Tensor, tensors: Mapping[str, Tensor]) -> str | None:
        """Paddle's own ops move tensors between devices and gather shards; a kernel reads one address."""
        if problem := storage_problem(x):
            return problem
        if host_for(x) is None:
            return f"is on {x.place}, for which there are no kernels"
        for name, tensor in tensors.items():
            if problem := storage_problem(tensor):
                return f"meets {name}, which {problem}"
            if not compat.same_place(tensor.place, x.place):
                return f"is on {x.place}, but {name} is on {tensor.place}"
        return None

    def is_traced(self) -> bool:
        return not paddle.in_dynamic_mode()

    def dtype_name(self, x: Tensor) -> str:
        return DTYPE_NAMES.get(x.dtype, "")

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor | paddle.pir.Value)

    def device(self, x: Tensor) -> str:
        if not paddle.in_dynamic_mode():
            return ""
        return "cpu" if x.place.is_cpu_place() else str(x.place)

    def wants_gradient(self, x: Tensor | None) -> bool:
        return x is not None and not x.stop_gradient and paddle.is_grad_enabled()

    def holds_host_values(self, x: Tensor) -> bool:
        return self.device(x) == "cpu"

    def autocast_dtype(self, x: Tensor) -> str | None:
        return modes.precision(x).products or None

    def without_autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return compat.autocast_off()

    def may_synchronize(self, x: Tensor) -> bool:
        return not (
            self.is_traced() or (x.place.is_gpu_place() and paddle.cuda.is_current_stream_capturing())
        )

    def records_gradients(self) -> bool:
        return paddle.is_grad_enabled()

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x.astype(dtype)

    def scalar(self, value: float, like: Tensor) -> Tensor:
        return paddle.full([], value, "float32", device=_place(like))

    def arange(self, count: int, like: Tensor) -> Tensor:
        return paddle.arange(count, dtype=like.dtype, device=_place(like))

    def unflatten(self, x: Tensor, rows: int, columns: int) -> Tensor:
        # 0 keeps a size, even an unknown one, unless the tensor is empty.
        leading = x.shape[:-1] if 0 in x.shape else [0] * (x.ndim - 1)
        return x.reshape([*leading, rows, columns])

    def log_softmax(self, x: Tensor) -> Tensor:
        return x - paddle.logsumexp(x, -1, keepdim=True)  # its own clips at -64 on the CPU

    def to_int32(self, x: Tensor) -> Tensor:
        return x.astype("int32")

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(list(tensors), axis)

    def split(self, x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return paddle.split(x, sizes)

    def stable_argsort(self, x: Tensor) -> Tensor:
        return paddle.argsort(x, stable=True)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return paddle.index_select(x, index)

    def fill(self, x: Tensor, where: Tensor, value: float) -> Tensor:
        # `expand_as` on sizes that are not known would give an ONNX file that does not run.
        return paddle.where(where, paddle.full([], value, x.dtype, device=_place(x)), x)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def plain_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
    ) -> Tensor:
        if not rms and x.ndim > 1 and eps <= LARGEST_EPS:  # Paddle's own norm refuses the rest
            return F.layer_norm(x, x.shape[-1], weight, bias, eps)
        wide = self.widened(x)
        wide = wide if rms else wide - wide.mean(-1, keepdim=True)
        normed = wide * ((wide * wide).mean(-1, keepdim=True) + eps).rsqrt()
        scaled = normed if weight is None else normed * self.widened(weight)
        return (scaled if bias is None else scaled + self.widened(bias)).astype(x.dtype)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def activation(self, name: str, x: Tensor) -> Tensor:
        if name == "quick_gelu":
            return x * F.sigmoid(1.702 * x)
        return F.gelu(x, approximate=True) if name == "gelu_tanh" else getattr(F, name)(x)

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
        q, k, v = (part.transpose([0, 2, 1, 3]) for part in (q, k, v))
        scores = self.widened(paddle.matmul(q * scale, k, transpose_y=True))
        if causal:
            bias = paddle.triu(paddle.full_like(scores[0, 0], float("-inf")), 1)
        weights = F.softmax(scores if bias is None else scores + bias).astype(v.dtype)
        return paddle.matmul(F.dropout(weights, rate), v).transpose([0, 2, 1, 3])


def _readable(op: type[Op], named: Mapping[str, Tensor]) -> list[Tensor]:
    return [x if name in op.STRIDED else bridge.contiguous(x) for name, x in named.items()]


PADDLE = PaddleFramework()


@compat.untranslated
def call_core(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of `fusedlayers.functional`, which `to_static` must not translate."""
    return function(PADDLE, *arguments)
