"""Turns a mask in one of the forms that users' own layers take into a `Batch`."""

from fusedlayers.adapter.framework import Framework
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.families import ADDITIVE, PADDING, VISIBLE
from fusedlayers.runtime.host import Tensor


def mask_problem(framework: Framework, x: Tensor, mask: Tensor, form: str) -> str | None:
    """The rest of a sentence about the mask, if it does not suit `x`, which is [batch, length, width]."""
    if not framework.is_tensor(mask):
        return f"must be a tensor, not {type(mask).__name__}"
    if framework.device(mask) != framework.device(x):
        return f"must be on {framework.device(x)}, but is on {framework.device(mask)}"
    (batch, length), shape = x.shape[:2], list(mask.shape)
    if form == ADDITIVE and not mask.is_floating_point():
        return f"must be floating point, but has dtype {mask.dtype}"
    if form in (PADDING, VISIBLE):
        return None if shape == [batch, length] else f"must have shape {[batch, length]}, but has {shape}"
    if not (mask.is_floating_point() or framework.dtype_name(mask) == "bool"):
        return f"must be boolean or floating point, but has dtype {mask.dtype}"
    sequences, _, queries, keys = ([1] * 4 + shape)[-4:]
    if 2 <= len(shape) <= 4 and sequences in (1, batch) and queries in (1, length) and keys == length:
        return None
    return f"must broadcast to [{batch}, heads, {length}, {length}], but has shape {shape}"


def batch_of(framework: Framework, x: Tensor, mask: Tensor | None, form: str, skip_padding: bool) -> Batch:
    """For a mask that has no `mask_problem`."""
    if mask is None:
        return Batch(framework)
    if form in (PADDING, VISIBLE):
        is_zero = framework.cast(mask, framework.float32) == 0
        return Batch(framework, ~is_zero if form == PADDING else is_zero, skips_padding=skip_padding)
    if framework.dtype_name(mask) == "bool":
        mask = ~mask
    elif not framework.dtype_name(mask) and framework.dtype_name(x):
        mask = framework.cast(mask, framework.float32)
    while mask.ndim < 4:
        mask = mask[None]
    if mask.shape[1] != 1 or mask.shape[2] != 1:
        return Batch(framework, None, mask)
    return Batch(framework, mask[:, 0, 0].expand(x.shape[:2]), skips_padding=skip_padding)
