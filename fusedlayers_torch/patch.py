"""Fuses and unfuses a model's layers in place."""

import warnings

from torch import nn

from fusedlayers_torch.encoder_layer import FusedTransformerEncoderLayer

_NESTED_FLAG = "_use_nested_tensor_before_patching"


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")


def patch_model(model: nn.Module) -> int:
    """Turn each stock encoder layer in `model` into a fused one, and return how many were turned.

    Only classes change: modules, parameters and hooks stay the same objects. Patch before FSDP wrapping.
    """
    _check_model(model)
    count = 0
    for module in model.modules():
        if type(module) is nn.TransformerEncoderLayer and "forward" not in module.__dict__:
            module.__class__ = FusedTransformerEncoderLayer
            count += 1
    for module in model.modules():
        # The stack's nested route gives zeros at padded positions, and only in inference.
        nested = isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)
        if nested and _holds_fused_layer(module):
            module.__dict__.update({"use_nested_tensor": False, _NESTED_FLAG: True})
    if not _holds_fused_layer(model):
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            "nn.TransformerEncoderLayer, but not its subclasses or layers whose forward is replaced.",
            stacklevel=2,
        )
    return count


def unpatch_model(model: nn.Module) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    _check_model(model)
    count = 0
    for module in model.modules():
        if module.__dict__.pop(_NESTED_FLAG, False):
            module.__dict__["use_nested_tensor"] = True
        if type(module) is FusedTransformerEncoderLayer:
            module.__class__ = nn.TransformerEncoderLayer  # type: ignore[assignment]
            count += 1
    return count


def _holds_fused_layer(model: nn.Module) -> bool:
    return any(isinstance(module, FusedTransformerEncoderLayer) for module in model.modules())
