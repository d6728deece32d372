"""Fused layers for PaddlePaddle."""

from fusedlayers import __version__ as __version__
from fusedlayers.adapter.optional_framework import missing_framework
from fusedlayers_paddle.version import why_paddle_is_unusable

__all__ = [
    "AdaLayerNormZero",
    "FusedBiasDropoutResidualLayerNorm",
    "FusedCrossEntropyLoss",
    "FusedFeedForward",
    "FusedLinearCrossEntropyLoss",
    "FusedMultiHeadAttention",
    "FusedTransformerEncoder",
    "FusedTransformerEncoderLayer",
    "HyperConnection",
    "explain",
    "export_checkpoint",
    "functional",
    "load_checkpoint",
    "patch_model",
    "register_family",
    "release_plans",
    "unpatch_model",
    "warm_up",
]

if _problem := why_paddle_is_unusable():
    __getattr__ = missing_framework(__all__, _problem)
else:
    from fusedlayers.ops.program import release_plans
    from fusedlayers_paddle import functional
    from fusedlayers_paddle.ada_norm import AdaLayerNormZero
    from fusedlayers_paddle.checkpoints import export_checkpoint, load_checkpoint
    from fusedlayers_paddle.encoder import FusedTransformerEncoder
    from fusedlayers_paddle.encoder_layer import FusedTransformerEncoderLayer
    from fusedlayers_paddle.explain import explain
    from fusedlayers_paddle.incubate_layers import (
        FusedBiasDropoutResidualLayerNorm,
        FusedFeedForward,
        FusedMultiHeadAttention,
    )
    from fusedlayers_paddle.losses import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
    from fusedlayers_paddle.mhc import HyperConnection
    from fusedlayers_paddle.patch import patch_model, register_family, unpatch_model
    from fusedlayers_paddle.warm_up import warm_up
