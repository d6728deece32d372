"""Fuses and unfuses a model's layers in place."""

import importlib
import sys
import warnings
from types import ModuleType

from torch import nn

from fusedlayers.encoder.padding import check_skip_padding
from fusedlayers_torch.encoder import FusedTransformerEncoder
from fusedlayers_torch.encoder_layer import FusedTransformerEncoderLayer

_NESTED_FLAG = "_use_nested_tensor_before_patching"


def hugging_face() -> ModuleType | None:
    """Our converters for transformers, which no model can need until that library is imported."""
    return importlib.import_module("fusedlayers_torch.hf") if sys.modules.get("transformers") else None


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")


def _swap(module: nn.Module, old: type, new: type) -> bool:
    swapped = type(module) is old and "forward" not in module.__dict__
    if swapped:
        module.__class__ = new
    return swapped


def patch_model(model: nn.Module, *, skip_padding: bool = False) -> int:
    """Turn each supported encoder layer in `model` into a fused one, and return how many were turned.

    Only classes change: modules, parameters and hooks stay the same objects. Patch before FSDP wrapping.
    With `skip_padding`, padded tokens cost nothing and come out as zeros.
    """
    _check_model(model)
    check_skip_padding(skip_padding)
    hf, modules = hugging_face(), list(model.modules())
    count = hf.patch(model, skip_padding) if hf else 0
    count += sum(
        _swap(module, nn.TransformerEncoderLayer, FusedTransformerEncoderLayer) for module in modules
    )
    for module in modules:
        if isinstance(module, nn.TransformerEncoder) and _holds_fused_layer(module):
            _swap(module, nn.TransformerEncoder, FusedTransformerEncoder)
            # The stack's nested route gives zeros at padded positions, and only in inference.
            if getattr(module, "use_nested_tensor", False):
                module.__dict__.update({"use_nested_tensor": False, _NESTED_FLAG: True})
        if isinstance(module, FusedTransformerEncoder | FusedTransformerEncoderLayer):
            module.skip_padding = skip_padding
    if not _holds_fused_layer(model) and not (hf and any(map(hf.is_fused_layer, modules))):
        families = importlib.import_module("fusedlayers_torch.hf").SUPPORTED
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            f"nn.TransformerEncoderLayer (not its subclasses), and from transformers {families}.",
            stacklevel=2,
        )
    return count


def unpatch_model(model: nn.Module) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    _check_model(model)
    hf = hugging_face()
    count = hf.unpatch(model) if hf else 0
    for module in model.modules():
        if module.__dict__.pop(_NESTED_FLAG, False):
            module.__dict__["use_nested_tensor"] = True
        if type(module) in (FusedTransformerEncoder, FusedTransformerEncoderLayer):
            count += type(module) is FusedTransformerEncoderLayer
            module.__class__ = type(module).__mro__[1]
            module.__dict__.pop("skip_padding", None)
    return count


def _holds_fused_layer(model: nn.Module) -> bool:
    return any(isinstance(module, FusedTransformerEncoderLayer) for module in model.modules())
