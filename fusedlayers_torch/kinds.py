"""Torch's stock modules, as the core's reader needs to know them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fusedlayers.encoder.families import ModuleKinds, NormKind
from fusedlayers.encoder.modules import Modules, is_library_code
from fusedlayers.encoder.watch import Look
from fusedlayers_torch import compat, lora, modes
from fusedlayers_torch.host import PLAIN_TYPES

compat.run_while_compiling(is_library_code)


def _number(value: Any) -> float:
    return modes.constant(float(value))


def _is_constant(value: torch.Tensor) -> bool:
    return not (value.requires_grad or value.is_meta or modes.is_traced())


def _rms_eps(weight: torch.Tensor) -> float:
    """That of the dtype in which torch computes the norm, which is never 16-bit."""
    return torch.finfo(torch.float64 if weight.dtype == torch.float64 else torch.float32).eps


KINDS = ModuleKinds(
    children="_modules",
    hooks=("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    tensors=PLAIN_TYPES,
    lists=(nn.ModuleList,),
    linears=(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear),
    out_first=True,
    attention=(nn.MultiheadAttention,),
    norms={
        nn.LayerNorm: NormKind("eps", "normalized_shape"),
        nn.RMSNorm: NormKind("eps", "normalized_shape", rms=True, default_eps=_rms_eps),
        "timm.layers.norm.LayerNorm": NormKind("eps", "normalized_shape"),
    },
    dropouts=(nn.Dropout,),
    activations=(
        (F.relu, "relu"),
        (torch.relu, "relu"),
        (nn.ReLU, "relu"),
        (F.gelu, "gelu"),
        (nn.GELU, "gelu"),
        (F.silu, "silu"),
        (nn.SiLU, "silu"),
        ("timm.layers.activations.GELU", "gelu"),
        ("timm.layers.activations.GELUTanh", "gelu_tanh"),
        ("timm.layers.activations.QuickGELU", "quick_gelu"),
    ),
    is_constant=_is_constant,
    number=_number,
    embeddings=(nn.Embedding,),
    identities=(nn.Identity,),
    wrapped_linears=((lora.LINEAR, lora.read_projection),),
)


def linear_change(module: nn.Module, path: str) -> str | None:
    """Why a linear layer has to be called rather than fused, if it has to."""
    return modes.global_hooks() or Modules(KINDS, Look()).linear_change(module, path)
