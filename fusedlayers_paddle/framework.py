"""The core's `Framework` for Paddle."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fusedlayers.adapter.framework import Framework
from fusedlayers.encoder import padding as packing
from fusedlayers.encoder.padding import Packing
from fusedlayers.ops.op import Op
from fusedlayers.ops.packing import plan_index
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import execute
from fusedlayers_paddle import bridge
from fusedlayers_paddle.host import DTYPE_NAMES, contiguous, host_for
from fusedlayers_paddle.layer_inputs import core_masks, widens_batch
from fusedlayers_paddle.precision import autocast_off, block_dtypes


class PaddleFramework(Framework):
    float32 = paddle.float32
    choose = staticmethod(bridge.choose)
    record_portable = staticmethod(bridge.record_portable)
    run = staticmethod(bridge.run)

    def run_op(self, op: type[Op], options: Any, inputs: Any) -> Any:
        if paddle.in_dynamic_mode():
            return bridge.run_op(op, options, inputs)
        bridge.record_portable(op.name, bridge.STATIC_GRAPH)
        return None

    def fall_back(self, op: type[Op], x: Tensor, obstacle: str) -> None:
        reason = bridge.fall_back(op, obstacle) if paddle.in_dynamic_mode() else bridge.STATIC_GRAPH
        bridge.record_portable(op.name, reason)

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
        return block_dtypes(x, norm_first=True)[0] if paddle.is_autocast_enabled() else None

    def without_autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return autocast_off()

    def index_on_kernels(self, key_mask: Tensor, backend: str, floor: float) -> Sequence[Tensor] | None:
        host: Any = host_for(key_mask)
        return bridge.on_device(host, execute, plan_index, (backend, floor), [contiguous(key_mask)])

    def may_synchronize(self, x: Tensor) -> bool:
        return not (x.place.is_gpu_place() and paddle.cuda.is_current_stream_capturing())

    def records_gradients(self) -> bool:
        return paddle.is_grad_enabled()

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x.astype(dtype)

    def scalar(self, value: float, like: Tensor) -> Tensor:
        return paddle.full([], value, "float32", device=like.place if paddle.in_dynamic_mode() else None)

    def arange(self, count: int, like: Tensor) -> Tensor:
        return paddle.arange(count, dtype=like.dtype, device=like.place if paddle.in_dynamic_mode() else None)

    def unflatten(self, x: Tensor, rows: int, columns: int) -> Tensor:
        return x.reshape([0] * (x.ndim - 1) + [rows, columns])  # 0 keeps a size, even an unknown one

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
        return paddle.where(where.expand_as(x), paddle.full_like(x, value), x)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
        return F.layer_norm(x, x.shape[-1], weight, bias, eps)  # no Paddle layer of ours has an RMSNorm

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, rate: float) -> Tensor:
        q, k, v = (part.transpose([1, 0, 2]) for part in (q, k, v))  # nor is one causal without a mask
        weights = F.softmax(paddle.matmul(q * q.shape[-1] ** -0.5, k, transpose_y=True))
        return paddle.matmul(F.dropout(weights, rate), v).transpose([1, 0, 2])


PADDLE = PaddleFramework()


@bridge.untranslated
def call_core(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of `fusedlayers.functional`, which `to_static` must not translate."""
    return function(PADDLE, *arguments)


def plan_packing(x: Tensor, mask: Tensor | None) -> Packing | None:
    """None unless `mask` is a mask of keys alone, such as [batch, 1, 1, length]."""
    if mask is None or widens_batch(mask, x) or any(size != 1 for size in mask.shape[-3:-1]):
        return None
    key_mask = core_masks(mask, x.shape[1])["key_mask"]
    if not paddle.in_dynamic_mode() or (paddle.is_grad_enabled() and not mask.stop_gradient):
        return Packing(PADDLE, key_mask, False)
    return packing.plan_packing(PADDLE, x, key_mask.expand(x.shape[:2]).detach(), False)
