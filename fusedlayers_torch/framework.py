"""The core's `Framework` for torch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlayers.adapter.framework import Framework
from fusedlayers.ops.packing import plan_index
from fusedlayers.runtime.planner import execute
from fusedlayers_torch import bridge, children
from fusedlayers_torch.host import DTYPE_NAMES, host_for


class TorchFramework(Framework):
    float32 = torch.float32
    choose = staticmethod(bridge.choose)
    record_portable = staticmethod(bridge.record_portable)
    run = staticmethod(bridge.run)
    run_op = staticmethod(bridge.run_op)
    fall_back = staticmethod(bridge.fall_back)

    def dtype_name(self, x: Tensor) -> str:
        return DTYPE_NAMES.get(x.dtype, "")

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def device(self, x: Tensor) -> torch.device:
        return x.device

    def wants_gradient(self, x: Tensor | None) -> bool:
        return x is not None and x.requires_grad and torch.is_grad_enabled()

    def holds_host_values(self, x: Tensor) -> bool:
        return x.is_cpu and not bridge.is_traced() and bridge.transform_in_progress(x) is None

    def autocast_dtype(self, x: Tensor) -> str | None:
        return DTYPE_NAMES.get(children.autocast_dtype(x))

    def without_autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return torch.autocast(x.device.type, enabled=False) if self.autocast_dtype(x) else nullcontext()

    def index_on_kernels(self, key_mask: Tensor, backend: str, floor: float) -> Sequence[Tensor] | None:
        if bridge.is_traced():
            return None
        return bridge.on_device(
            host_for(key_mask.device), execute, plan_index, (backend, floor), [key_mask.contiguous()]
        )

    def may_synchronize(self, x: Tensor) -> bool:
        return not (torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))

    def records_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def scalar(self, value: float, like: Tensor) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=like.device)

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, dtype=like.dtype, device=like.device)

    def unflatten(self, x: Tensor, rows: int, columns: int) -> Tensor:
        return x.unflatten(-1, (rows, columns))

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)

    def to_int32(self, x: Tensor) -> Tensor:
        return x.int()

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def split(self, x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return x.split(sizes)

    def stable_argsort(self, x: Tensor) -> Tensor:
        return x.argsort(stable=True)

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)

    def fill(self, x: Tensor, where: Tensor, value: float) -> Tensor:
        return x.masked_fill(where, value)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
        return (
            F.rms_norm(x, x.shape[-1:], weight, eps)
            if rms
            else F.layer_norm(x, x.shape[-1:], weight, bias, eps)
        )

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, rate: float) -> Tensor:
        q, k, v = (part.to(v.dtype).transpose(0, 1)[None] for part in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, None, rate, causal)[0].transpose(0, 1)


TORCH = TorchFramework()
