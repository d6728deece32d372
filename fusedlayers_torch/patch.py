"""Fuses and unfuses a model's layers in place."""

import warnings

from torch import nn

from fusedlayers.adapter import fallbacks
from fusedlayers.adapter.modules import warn_if_partly_fused
from fusedlayers.adapter.own_layers import SKIP_PADDING, check_family
from fusedlayers.encoder.checks import require_bool
from fusedlayers.encoder.families import Family
from fusedlayers.encoder.fp8 import set_fp8
from fusedlayers.encoder.modules import full_name
from fusedlayers.encoder.prepare import forget_routes
from fusedlayers.ops.program import release_unused_plans
from fusedlayers_torch import hf
from fusedlayers_torch.encoder import FusedTransformerEncoder
from fusedlayers_torch.encoder_layer import FusedTransformerEncoderLayer
from fusedlayers_torch.image_patches import PatchConv2d, cuts_patches
from fusedlayers_torch.own_layers import OWN_LAYERS, FusedSequential, verify

_NESTED_FLAG = "_use_nested_tensor_before_patching"
_SWAPPED = FusedTransformerEncoder, FusedTransformerEncoderLayer, FusedSequential, PatchConv2d


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        inner = isinstance(getattr(model, "model", None), nn.Module)  # as in a pipeline or a Trainer
        advice = "; pass its .model, as in patch_model(pipe.model)" if inner else ""
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}{advice}")


def register_family(family: Family) -> None:
    """Let `patch_model` fuse the layers that `family` describes.

    `patch_model` compares each such layer with its own code, and raises `FamilyMismatch` if they differ.

        register_family(Family.of(MyLayer, Attention(...), Mlp(...), norm_first=True))
    """
    check_family(family)
    family = family._replace(classes=(*family.classes, full_name(nn.Sequential)))
    (hf.register if family.model_class else OWN_LAYERS.register)(family)


def is_fused_layer(module: nn.Module) -> bool:
    if isinstance(module, FusedTransformerEncoderLayer) or OWN_LAYERS.classes.holds(module):
        return True
    return hf.is_fused_layer(module)


def _fused_classes(model: nn.Module) -> dict[nn.Module, type]:
    stock = [module for module in model.modules() if "forward" not in vars(module)]
    classes: dict[nn.Module, type] = {
        module: FusedTransformerEncoderLayer for module in stock if type(module) is nn.TransformerEncoderLayer
    }
    own = OWN_LAYERS.changes(stock, verify)
    for module in stock:
        layers = module.children() if type(module) is nn.Sequential and len(module) else ()
        if layers and all(layer in own or OWN_LAYERS.classes.holds(layer) for layer in layers):
            classes[module] = FusedSequential
        if type(module) is nn.TransformerEncoder and (
            _holds_fused_layer(module) or any(child in classes for child in module.modules())
        ):
            classes[module] = FusedTransformerEncoder
    return classes | own


def patch_model(
    model: nn.Module, *, skip_padding: bool = False, fused_loss: bool = False, fp8: bool = False
) -> int:
    """Turn each supported encoder layer in `model` into a fused one, and return how many were turned.

    Only classes change: modules, parameters and hooks stay the same objects. Patch before FSDP wrapping.
    With `skip_padding`, padded tokens cost nothing and come out as zeros. With `fused_loss`, a masked
    language model's training calls with labels return the loss and no logits. With `fp8`, the layers'
    products take E4M3 operands when gradients are off, which is faster and less exact: see docs/fp8.md.
    """
    check_model(model)
    require_bool("skip_padding", skip_padding)
    require_bool("fp8", fp8)
    require_bool("fused_loss", fused_loss)
    modules, classes = list(model.modules()), _fused_classes(model)
    layers = {
        module for module, kind in classes.items() if kind not in (FusedTransformerEncoder, FusedSequential)
    }
    unsupported = hf.why_unsupported(model)

    def will_be_fused(module: nn.Module) -> bool:
        return module in layers or is_fused_layer(module) or (not unsupported and hf.can_fuse(module))

    if unsupported:
        warnings.warn(f"patch_model left transformers' layers as they are: {unsupported}.", stacklevel=2)
    elif not any(map(will_be_fused, modules)):
        warnings.warn(
            f"patch_model found nothing to fuse in {type(model).__name__}. It supports "
            "nn.TransformerEncoderLayer (not its subclasses), timm's and torchvision's ViT, and from "
            "transformers BERT, ViT and the others in fusedlayers_torch.hf.SUPPORTED. register_family "
            "adds a layer of your own.",
            stacklevel=2,
        )
    else:
        warn_if_partly_fused(model, will_be_fused, stacklevel=2)
    count = hf.patch(model, skip_padding, fused_loss=fused_loss, verify=verify) if not unsupported else 0

    # Nothing below can raise, so no model is left half patched.
    for module, kind in classes.items():
        module.__class__ = kind
    if any(hf.is_fused_layer(module) or OWN_LAYERS.classes.holds(module) for module in modules):
        for module in filter(cuts_patches, modules):
            module.__class__ = PatchConv2d
    for module in modules:
        set_fp8(module, fp8 and is_fused_layer(module))
        # The stack's nested route gives zeros at padded positions, and only in inference.
        is_stack = isinstance(module, nn.TransformerEncoder) and _holds_fused_layer(module)
        if is_stack and getattr(module, "use_nested_tensor", False):
            module.__dict__.update({"use_nested_tensor": False, _NESTED_FLAG: True})
        if isinstance(module, FusedTransformerEncoder | FusedTransformerEncoderLayer):
            module.skip_padding = skip_padding
        elif OWN_LAYERS.classes.holds(module):
            vars(module)[SKIP_PADDING] = skip_padding
    fallbacks.warn_again()
    return count + len(layers)


def unpatch_model(model: nn.Module) -> int:
    """Turn each fused layer in `model` back into the stock one, and return how many were turned."""
    check_model(model)
    count = hf.unpatch(model)
    for module in model.modules():
        forget_routes(module)
        set_fp8(module, False)
        if module.__dict__.pop(_NESTED_FLAG, False):
            module.__dict__["use_nested_tensor"] = True
        count += OWN_LAYERS.unpatch(module)
        if type(module) in _SWAPPED:
            count += type(module) is FusedTransformerEncoderLayer
            module.__class__ = type(module).__mro__[1]
            module.__dict__.pop("skip_padding", None)
    release_unused_plans()
    return count


def _holds_fused_layer(model: nn.Module) -> bool:
    return any(isinstance(module, FusedTransformerEncoderLayer) for module in model.modules())
