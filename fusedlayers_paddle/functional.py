"""The stand-alone ops as functions, each with its module class."""

from fusedlayers_paddle.ada_norm import AdaLayerNormZero, ada_layer_norm_zero
from fusedlayers_paddle.blocks import attention_block, mlp_block, residual_norm
from fusedlayers_paddle.losses import (
    FusedCrossEntropyLoss,
    FusedLinearCrossEntropyLoss,
    cross_entropy,
    cross_entropy_with_grad,
    linear_cross_entropy,
)
from fusedlayers_paddle.mhc import HyperConnection, expand_streams, mhc_post, mhc_pre, reduce_streams

__all__ = [
    "AdaLayerNormZero",
    "FusedCrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "HyperConnection",
    "ada_layer_norm_zero",
    "attention_block",
    "cross_entropy",
    "cross_entropy_with_grad",
    "expand_streams",
    "linear_cross_entropy",
    "mhc_post",
    "mhc_pre",
    "mlp_block",
    "reduce_streams",
    "residual_norm",
]
