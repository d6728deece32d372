"""Runs a layer that is described as two blocks."""

from torch import Tensor

from fusedlayers import layer
from fusedlayers.layer import LayerBlock
from fusedlayers.packing import Packing
from fusedlayers_torch.framework import TORCH

__all__ = ["LayerBlock", "run_layer"]


def run_layer(
    x: Tensor, attention: LayerBlock, mlp: LayerBlock, packing: Packing | None = None, padded: bool = False
) -> Tensor:
    return layer.run_layer(TORCH, x, attention, mlp, packing, padded)
