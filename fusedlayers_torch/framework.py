"""The core's `Framework` for torch."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlayers import dispatch
from fusedlayers.adapter import fallbacks
from fusedlayers.adapter.framework import Conditions, Framework
from fusedlayers.backends.nki.forward import run_residual_norm
from fusedlayers.dispatch import NKI, PORTABLE, Call, Limits
from fusedlayers.encoder.description import Precision
from fusedlayers.ops.op import OPS, Op
from fusedlayers.ops.program import Program, Request, program_for
from fusedlayers_torch import bridge, compat, custom_ops, modes
from fusedlayers_torch.host import DTYPE_NAMES, PLAIN_TYPES, TorchHost, host_for

_OWN_DTYPES = Precision()


@compat.run_while_compiling
def _choose(
    op: str, names: tuple[str, ...], device: torch.device, dtype: str, obstacle: str | None, limits: Limits
) -> tuple[str, str]:
    return dispatch.choose(op, names, host_for(device).chip, dtype, obstacle, limits)[1:]


@compat.run_while_compiling
def _record(op: str, backend: str, reason: str, is_on_gpu: bool) -> None:
    fallbacks.record(Call(op, backend, reason), is_on_gpu)


@compat.run_while_compiling
def _warn_once(message: str) -> None:
    fallbacks.warn_once(message)


@compat.run_while_compiling
def _fp8_refusal(device: torch.device) -> str | None:
    return dispatch.fp8_refusal(host_for(device).chip)


def is_on_gpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cuda


class TorchFramework(Framework):
    float32 = torch.float32
    moves_tensors = False
    guard = staticmethod(compat.layout_guard)
    is_traced = staticmethod(modes.is_traced)

    def conditions(self, x: Tensor) -> Conditions:
        autocast = modes.autocast_dtype(x)
        # CUDA's autocast runs norms in fp32; the CPU's leaves them alone.
        precision = _OWN_DTYPES if autocast is None else Precision(DTYPE_NAMES[autocast], x.is_cuda)
        others = None if torch.compiler.is_compiling() else (x.device, torch.is_inference_mode_enabled())
        reason = modes.transform_in_progress(x) or modes.global_hooks()
        return Conditions(precision, torch.is_grad_enabled(), reason, others)

    def choose(self, op: str, x: Tensor, dtype: str, obstacle: str | None, limits: Limits) -> Call:
        return Call(op, *_choose(op, dispatch.named_backends, x.device, dtype, obstacle, limits))

    def record(self, op: str, backend: str, reason: str, x: Any = None) -> None:
        _record(op, backend, reason, is_on_gpu(x))

    def warn_once(self, message: str) -> None:
        _warn_once(message)

    def fp8_refusal(self, x: Tensor) -> str | None:
        return _fp8_refusal(x.device)

    def run(
        self,
        request: Request,
        varying: Mapping[str, Tensor],
        fixed: Sequence[Tensor],
        program: Program | None = None,
    ) -> Any:
        strided = OPS[request.op].STRIDED
        tensors = [*[self._readable(x, name in strided) for name, x in varying.items()], *fixed]
        if program is None and modes.is_traced():
            return custom_ops.run(request, tuple(varying), tensors)
        return bridge.run(
            program or program_for(self.host(tensors[0]), request, fixed), tuple(varying), tensors
        )

    def run_op(self, op: type[Op], options: Any, inputs: Any) -> Any:
        named = {name: x for name, x in zip(op.Inputs._fields, inputs, strict=True) if x is not None}
        reason = modes.transform_in_progress(inputs.x)
        for name, x in named.items():
            if reason is None and type(x) not in PLAIN_TYPES:
                reason = f"{name} is a tensor subclass"  # such as a shard
        call = Call(op.name, PORTABLE, reason or "")
        if reason is None:
            limits = dispatch.limits(op.name, options, inputs, torch.is_grad_enabled())
            call = self.choose(op.name, inputs.x, options.compute_dtype, op.obstacle(options, inputs), limits)
        if call.backend in (PORTABLE, NKI):
            self.record(*call, inputs.x)
            return (
                None
                if call.backend == PORTABLE
                else run_residual_norm(self.neuron_runtime(), options, inputs)
            )
        if op.needs_seed(options):
            named["seed"] = self.draw_seed(inputs.x)
        fixed = [self._readable(x, name in op.STRIDED) for name, x in named.items()]
        return self.run(Request(op.name, call.backend, options, tuple(named), (call,)), {}, fixed)

    def fall_back(self, op: type[Op], x: Tensor, obstacle: str) -> None:
        reason = modes.transform_in_progress(x)
        self.record(op.name, PORTABLE, reason or self.choose(op.name, x, "", obstacle, ()).reason, x)

    def neuron_runtime(self) -> Any:
        from fusedlayers_torch.neuron import RUNTIME

        return RUNTIME

    def host(self, x: Tensor) -> TorchHost:
        return host_for(x.device)

    def draw_seed(self, x: Tensor) -> Tensor:
        """A tensor from torch's generator replays under checkpointing and changes at each graph replay."""
        return torch.randint(2**31, (2,), dtype=torch.int32, device=x.device)

    def storage_obstacle(self, x: Tensor, tensors: Mapping[str, Tensor]) -> str | None:
        for name, tensor in tensors.items():
            if tensor.device != x.device:
                return f"is on {x.device}, but {name} is on {tensor.device}"
        return None

    def _readable(self, x: Tensor, may_be_strided: bool) -> Tensor:
        x = x if torch.compiler.is_compiling() else x.resolve_neg()
        return x if may_be_strided or x.is_contiguous() else x.contiguous()

    def contiguous(self, x: Tensor) -> Tensor:
        return self._readable(x, False)

    def dtype_name(self, x: Tensor) -> str:
        return DTYPE_NAMES.get(x.dtype, "")

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def device(self, x: Tensor) -> torch.device:
        return x.device

    def wants_gradient(self, x: Tensor | None) -> bool:
        return x is not None and x.requires_grad and torch.is_grad_enabled()

    def holds_host_values(self, x: Tensor) -> bool:
        return x.is_cpu and not modes.is_traced() and modes.transform_in_progress(x) is None

    def autocast_dtype(self, x: Tensor) -> str | None:
        return DTYPE_NAMES.get(modes.autocast_dtype(x))

    def without_autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return torch.autocast(x.device.type, enabled=False) if self.autocast_dtype(x) else nullcontext()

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

    def plain_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
    ) -> Tensor:
        return (
            F.rms_norm(x, x.shape[-1:], weight, eps)
            if rms
            else F.layer_norm(x, x.shape[-1:], weight, bias, eps)
        )

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate)

    def activation(self, name: str, x: Tensor) -> Tensor:
        if name == "quick_gelu":
            return x * torch.sigmoid(1.702 * x)
        return F.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(x)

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
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))
        bias = None if bias is None else bias.clamp(min=torch.finfo(v.dtype).min / 2).to(v.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias, rate, causal, scale=scale).transpose(1, 2)


TORCH = TorchFramework()
