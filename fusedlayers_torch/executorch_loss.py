"""The cross-entropy losses as `et_vk.fused_ce`, ExecuTorch's Vulkan op for a loss and its gradient."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fusedlayers.functional.checks import ArgumentError, Checks
from fusedlayers.ops.cross_entropy import LossOptions
from fusedlayers_torch import compat
from fusedlayers_torch.framework import TORCH

MOST_ROWS = 65535  # the op gives each row a workgroup, and Vulkan promises no more than these
_thread = threading.local()


@contextmanager
def emitting() -> Iterator[None]:
    """While this is open, the losses that this thread calls become the Vulkan op."""
    before, _thread.emits = is_emitting(), True
    try:
        yield
    finally:
        _thread.emits = before


@compat.run_while_compiling
def is_emitting() -> bool:
    return getattr(_thread, "emits", False)


def _refusal(what: str) -> ArgumentError:
    return ArgumentError(f"the Vulkan loss cannot take {what}. Export with backend='xnnpack' or 'portable'.")


def _check_tensors(logits_name: str, logits: Tensor, labels_name: str, labels: Tensor) -> None:
    if logits.dtype not in (torch.float32, torch.float16):
        raise _refusal(f"{logits_name} of dtype {logits.dtype}: it needs float32 or float16")
    if labels.dtype not in (torch.int32, torch.int64):
        raise _refusal(f"{labels_name} of dtype {labels.dtype}: it needs int32 or int64 class indices")
    Checks(TORCH, logits_name, logits).shape(labels_name, labels, logits.shape[:-1])
    if logits.numel() == 0:
        raise _refusal(f"{logits_name} of shape {list(logits.shape)}, which is empty")
    if labels.numel() > MOST_ROWS:
        raise _refusal(f"{logits_name} with {labels.numel()} rows: its limit is {MOST_ROWS}")


def _reshaped(x: Tensor, *shape: int) -> Tensor:
    """On Vulkan a reshape is a copy, even one that changes nothing."""
    return x if x.shape == shape else x.reshape(shape)


def _fused(logits: Tensor, labels: Tensor, n_valid: Tensor | float) -> tuple[Tensor, Tensor]:
    """The loss and its gradient, [rows, classes], in fp32."""
    rows = labels.numel()
    flat = _reshaped(logits, rows, logits.shape[-1]).float(), _reshaped(labels, rows)
    if not isinstance(n_valid, Tensor):
        if n_valid == 0:
            raise _refusal("n_valid=0 as a constant")
        return torch.ops.et_vk.fused_ce(*flat, float(n_valid))
    loss, grad = torch.ops.et_vk.fused_ce(*flat, 1.0)  # its own divisor is a constant in the file
    count = _reshaped(n_valid.detach().float())
    # With no labelled row the loss is NaN, but the gradient has to stay zero.
    divisor = count + (count == 0).float()
    return loss / divisor + torch.zeros_like(count) / count, grad / divisor


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    n_valid: Tensor | float | None,
    options: LossOptions,
) -> Tensor:
    """`logits` has the classes last."""
    if weight is not None:
        raise _refusal("weight")
    if options.smoothing:
        raise _refusal(f"label_smoothing={options.smoothing}")
    if options.reduction == "none":
        raise _refusal("reduction='none'")
    if options.ignore_index >= 0:
        raise _refusal(f"ignore_index={options.ignore_index}: it ignores negative labels only")
    _check_tensors("input", logits, "target", target)
    if options.reduction == "sum":
        n_valid = 1.0
    elif n_valid is None:
        n_valid = (_reshaped(target, target.numel()) >= 0).float().sum(-1, keepdim=True)
    loss, _ = _fused(logits, target, n_valid)
    return loss if TORCH.autocast_dtype(logits) else loss.to(logits.dtype)


def cross_entropy_with_grad(logits: Tensor, labels: Tensor, n_valid: Tensor | float) -> tuple[Tensor, Tensor]:
    _check_tensors("logits", logits, "labels", labels)
    loss, grad = _fused(logits.detach(), labels, n_valid)
    return loss, _reshaped(grad, *logits.shape).to(logits.dtype)
