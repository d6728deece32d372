"""Fuses and unfuses a model's layers in place."""

import importlib
import sys
import warnings
from types import ModuleType

from torch import nn

from fusedlayers.encoder.batch import check_skip_padding
from fusedlayers.encoder.prepare import forget_routes
from fusedlayers.ops.program import release_unused_plans
from fusedlayers_torch.encoder import FusedTransformerEncoder
from fusedlayers_torch.encoder_layer import FusedTransformerEncoderLayer

_NESTED_FLAG = "_use_nested_tensor_before_patching"


def hugging_face() -> ModuleType | None:
    """Our converters for transformers, which no model can need until that library is imported."""
    return importlib.import_module("fusedlayers_torch.hf") if sys.modules.get("transformers") else None


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")


def _fused_classes(model: nn.Module) -> dict[nn.Module, type]:
    stock = [module for module in model.modules() if "forward" not in vars(module)]
    classes: dict[nn.Module, type] = {
        module: FusedTransformerEncoderLayer for module in stock if type(module) is nn.TransformerEncoderLayer
    }
    for module in stock:
        if type(module) is nn.TransformerEncoder and (
            _holds_fused_layer(module) or any(child in classes for child in module.modules())
        ):
            classes[module] = FusedTransformerEncoder
    return classes


def patch_model(model: nn.Module, *, skip_padding: bool = False) -> int:
    """Turn each supported encoder layer in `model` into a fused one, and return how many were turned.

    Only classes change: modules, parameters and hooks stay the same objects. Patch before FSDP wrapping.
    With `skip_padding`, padded tokens cost nothing and come out as zeros.
    """
    _check_model(model)
    check_skip_padding(skip_padding)
    hf, modules, classes = hugging_face(), list(model.modules()), _fused_classes(model)
    unsupported = hf and hf.why_unsupported(model)
    count = hf.patch(model, skip_padding) if hf and not unsupported else 0

    def is_fused_layer(module: nn.Module) -> bool:
        return isinstance(module, FusedTransformerEncoderLayer) or bool(hf and hf.is_fused_layer(module))

    if unsupported:
        warnings.warn(f"patch_model left transformers' layers as they are: {unsupported}.", stacklevel=2)
    elif not classes and not any(map(is_fused_layer, modules)):
        families = importlib.import_module("fusedlayers_torch.hf").SUPPORTED
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            f"nn.TransformerEncoderLayer (not its subclasses), and from transformers {families}.",
            stacklevel=2,
        )

    # Nothing below can raise, so no model is left half patched.
    for module, kind in classes.items():
        module.__class__ = kind
    for module in modules:
        # The stack's nested route gives zeros at padded positions, and only in inference.
        is_stack = isinstance(module, nn.TransformerEncoder) and _holds_fused_layer(module)
        if is_stack and getattr(module, "use_nested_tensor", False):
            module.__dict__.update({"use_nested_tensor": False, _NESTED_FLAG: True})
        if isinstance(module, FusedTransformerEncoder | FusedTransformerEncoderLayer):
            module.skip_padding = skip_padding
    return count + sum(map(is_fused_layer, classes))


def unpatch_model(model: nn.Module) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    _check_model(model)
    hf = hugging_face()
    count = hf.unpatch(model) if hf else 0
    for module in model.modules():
        forget_routes(module)
        if module.__dict__.pop(_NESTED_FLAG, False):
            module.__dict__["use_nested_tensor"] = True
        if type(module) in (FusedTransformerEncoder, FusedTransformerEncoderLayer):
            count += type(module) is FusedTransformerEncoderLayer
            module.__class__ = type(module).__mro__[1]
            module.__dict__.pop("skip_padding", None)
    release_unused_plans()
    return count


def _holds_fused_layer(model: nn.Module) -> bool:
    return any(isinstance(module, FusedTransformerEncoderLayer) for module in model.modules())
