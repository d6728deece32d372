"""Checks a layer's arguments, and turns Paddle's masks into the core's."""

import paddle
from paddle import Tensor, nn

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import ATTENTION
from fusedlayers_paddle import compat
from fusedlayers_paddle.framework import PADDLE


def check_model(model: nn.Layer) -> None:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")


def _check_tensor(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")


def check_input(x: Tensor, name: str, width: int, sequences: bool = True) -> None:
    _check_tensor(x, name)
    if x.ndim == 0 or x.shape[-1] != width or (sequences and x.ndim != 3):
        expected = f"[{'batch, length' if sequences else '...'}, {width}]"
        raise ValueError(f"{name} must have shape {expected}, but has {list(x.shape)}")
    if not x.is_floating_point():
        raise ValueError(f"{name} must be floating point, but has dtype {x.dtype}")


def check_mask(mask: Tensor, name: str, x: Tensor, heads: int) -> None:
    _check_tensor(mask, name)
    batch, length, _ = x.shape
    scores = [batch, heads, length, length]
    sizes = [1] * (4 - mask.ndim) + list(mask.shape)
    allowed = [sizes[0] if batch == 1 else batch, *scores[1:]]  # the stock ops also broadcast one sequence
    if len(sizes) > 4 or any(size not in (1, full) for size, full in zip(sizes, allowed, strict=True)):
        raise ValueError(f"{name} must broadcast to {scores}, but has shape {list(mask.shape)}")
    if mask.is_complex():
        raise ValueError(f"{name} must be boolean, integer or floating point, but has dtype {mask.dtype}")


def widens_batch(mask: Tensor | None, x: Tensor) -> bool:
    return mask is not None and mask.ndim == 4 and mask.shape[0] not in (1, x.shape[0])


def masks_only_keys(mask: Tensor | None, x: Tensor) -> bool:
    """As one of [batch, 1, 1, length] does. Padding is read from no other."""
    return mask is not None and not widens_batch(mask, x) and all(size == 1 for size in mask.shape[-3:-1])


def describe_batch(x: Tensor, mask: Tensor | None, skip_padding: bool, obstacle: str | None = None) -> Batch:
    """`obstacle` says why attention has no kernel for this call, if it has none."""
    is_dynamic = paddle.in_dynamic_mode()
    if mask is not None and is_dynamic and not obstacle:
        elsewhere = PADDLE.storage_obstacle(x, {"the mask": mask})
        obstacle = "src_mask has more sequences than src" if widens_batch(mask, x) else None
        obstacle = obstacle or (elsewhere and f"the input {elsewhere}")
    reason = obstacle and PADDLE.fallback_reason(ATTENTION, obstacle)
    skips = skip_padding and masks_only_keys(mask, x)
    if mask is None or not (skips or (is_dynamic and not reason)):
        return Batch(PADDLE, reason=reason)

    marks_real = skips and mask.dtype == paddle.bool
    own = mask if marks_real else _additive(mask)
    if own.ndim < 4:
        own = own.unsqueeze(list(range(4 - own.ndim)))
    if is_dynamic:
        sizes = [x.shape[0] if skips else own.shape[0], *own.shape[1:3], x.shape[1]]
        own = own if own.shape == sizes else own.expand(sizes)
    if own.shape[1] != 1 or own.shape[2] != 1:
        # The stock layer keeps no mask for backward, so the caller may refill this one.
        return Batch(
            PADDLE, None, own.clone() if paddle.is_grad_enabled() and mask.dtype == own.dtype else own
        )
    batch = Batch(PADDLE, own.squeeze([1, 2]), skips_padding=skips, marks_real=marks_real, reason=reason)
    batch.packs &= not reason
    return batch


def _additive(mask: Tensor) -> Tensor:
    """A boolean mask becomes finite numbers, so that a wholly masked row is uniform, as in stock."""
    if mask.is_floating_point() and PADDLE.dtype_name(mask):
        return mask
    with compat.autocast_off():
        return compat.additive(mask, paddle.float32)
