"""Every private name of torch and transformers that this package uses, each with a slower fallback."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def _private(path: str, fallback: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


def run_while_compiling(function: _Callable) -> _Callable:
    """`torch.compiler.assume_constant_result`, less its slow import of Dynamo, which loads Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Inductor's helpers, which skip the dispatcher. The first allocates on the current GPU, and the second takes
# an offset from the tensor's own.
empty_on_gpu = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device="cuda"),
)
reinterpret = _private(
    "_C._dynamo.guards._reinterpret_tensor",
    lambda x, shape, strides, offset: x.detach().as_strided(shape, strides, x.storage_offset() + offset),
)
flatten = _private("_C._nn.flatten_dense_tensors", lambda parts: torch.cat([x.flatten() for x in parts]))
current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
float32_precision = _private(
    "_C._get_fp32_precision_getter", lambda backend, op: torch.backends.cuda.matmul.fp32_precision
)
any_autocast = _private("_C._is_any_autocast_enabled", lambda: True)
dispatch_mode_count = _private("_C._len_torch_dispatch_stack", lambda: 0)
has_storage = _private("_C._has_storage", lambda x: True)  # `data_ptr` then raises
is_zero_tensor = _private("Tensor._is_zerotensor", lambda x: not x.data_ptr())
_functorch_is_active = _private("_C._are_functorch_transforms_active", None)
_TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets
_GLOBAL_HOOKS = [
    getattr(torch_module, f"_global_{name}_hooks", {})
    for name in ("forward", "forward_pre", "backward", "backward_pre")
]


def has_global_hooks() -> bool:
    return any([len(table) > 0 for table in _GLOBAL_HOOKS])


def collects_attentions(module: torch.nn.Module) -> bool:
    """Whether a hook of transformers waits for `module`'s weights. Some models tell their layers nothing."""
    if not module._forward_hooks:
        return False
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return collector is None or "attentions" in (collector.get() or ())


def is_in_functorch(x: Tensor) -> bool:
    return torch.func.debug_unwrap(x) is not x if _functorch_is_active is None else _functorch_is_active()


def is_in_forward_mode(x: Tensor) -> bool:
    level = getattr(forward_ad, "_current_level", None)
    return forward_ad.unpack_dual(x).tangent is not None if level is None else level >= 0


def fast_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python half, which serves only torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Says whether its arguments are like `tensors` in all but their values."""
    if _TensorGuards is not None and len(set(map(id, tensors))) == len(tensors):  # it rejects tied ones
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    expected = list(map(_layout, tensors))
    return lambda *found: list(map(_layout, found)) == expected


def _layout(x: Tensor | None) -> object:
    if x is None or x.layout != torch.strided:
        return None
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg()
