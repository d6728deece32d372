"""Checks the encoder layer's arguments, raising the exception types that the stock layer raises."""

import warnings

import torch
from torch import Tensor

from fusedlayers.encoder.checks import require_bool


def check_src(src: Tensor, width: int, norm_first: bool, is_causal: bool) -> None:
    if src.dim() not in (2, 3):
        raise AssertionError(f"src must be 3-D, or 2-D when unbatched, but has shape {list(src.shape)}")
    if src.shape[-1] != width:
        error = RuntimeError if norm_first else AssertionError  # whichever stock op meets it first
        raise error(f"src must have d_model={width} features, but has shape {list(src.shape)}")
    require_bool("is_causal", is_causal)


def check_masks(
    src: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    heads: int,
    batch_first: bool,
    autocast: torch.dtype | None,
) -> None:
    named = [
        (name, tensor)
        for name, tensor in (("src_mask", mask), ("src_key_padding_mask", padding))
        if tensor is not None
    ]
    for name, tensor in named:
        if tensor.dtype != torch.bool and not tensor.is_floating_point():
            raise AssertionError(f"{name} must be boolean or floating point, but has dtype {tensor.dtype}")
    if mask is None and is_causal:
        raise RuntimeError("is_causal=True is a hint about src_mask, so src_mask must be given too")

    batched = src.dim() == 3
    batch = src.shape[0 if batch_first else 1] if batched else 1
    length = src.shape[1 if batched and batch_first else 0]
    if padding is not None:
        expected = [batch, length] if batched else [length]
        if list(padding.shape) != expected:
            raise AssertionError(
                f"src_key_padding_mask must have shape {expected}, but has {list(padding.shape)}"
            )
    only_a_hint = is_causal and padding is None  # the mask's contents are then never read
    if mask is not None:
        shape = list(mask.shape)
        shapes = [length, length], [batch * heads, length, length]
        if shape != shapes[0] and shape != shapes[1]:
            wrong_rank = len(shape) != 2 and (len(shape) != 3 or not batched)
            if wrong_rank or not only_a_hint:
                error = AssertionError if wrong_rank else RuntimeError
                raise error(f"src_mask must have shape {shapes[0]} or {shapes[1]}, but has {shape}")
    if only_a_hint:
        return

    total = None  # the dtype of the masks' sum
    for name, tensor in named:
        if tensor.device != src.device:
            raise RuntimeError(f"src is on {src.device}, but {name} is on {tensor.device}")
        dtype = src.dtype if tensor.dtype == torch.bool else tensor.dtype
        total = dtype if total is None else torch.promote_types(total, dtype)
    if total not in (torch.float32, src.dtype) and (autocast is None or total == torch.float64):
        given = " and ".join([f"{name} has dtype {tensor.dtype}" for name, tensor in named])
        raise RuntimeError(f"float masks must be float32 or match src, which is {src.dtype}, but {given}")
    mixed = (
        mask is not None
        and padding is not None
        and (mask.dtype == torch.bool) != (padding.dtype == torch.bool)
    )
    if mixed and not torch.compiler.is_compiling():
        warnings.warn(
            "src_mask and src_key_padding_mask should be both boolean or both floating point", stacklevel=6
        )


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, float("-inf"))
