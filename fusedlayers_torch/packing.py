"""Plans the packing of a padded batch."""

import torch
from torch import Tensor

from fusedlayers.encoder import padding as packing
from fusedlayers.encoder.padding import Packing
from fusedlayers_torch import bridge
from fusedlayers_torch.framework import TORCH

__all__ = ["Packing", "plan_packing"]


def plan_packing(
    x: Tensor,
    key_mask: Tensor,
    sequence_first: bool = False,
    full_mask: Tensor | None = None,
) -> Packing:
    """`key_mask` is [batch, length]: True at padding, or additive."""
    learned = key_mask.requires_grad or (full_mask is not None and full_mask.requires_grad)
    if (learned and torch.is_grad_enabled()) or bridge.transform_in_progress(x):
        return Packing(TORCH, key_mask, sequence_first)
    return packing.plan_packing(TORCH, x, key_mask, sequence_first)
