"""Fused layers for PyTorch."""

from fusedlayers import __version__ as __version__
from fusedlayers.adapter.optional_framework import framework_installed, missing_framework

__all__ = [
    "AdaLayerNormZero",
    "FusedCrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedTransformerEncoder",
    "FusedTransformerEncoderLayer",
    "GraphedEncoder",
    "HyperConnection",
    "explain",
    "export_to_executorch",
    "functional",
    "patch_model",
    "register_family",
    "release_plans",
    "unpatch_model",
    "warm_up",
]

if framework_installed("torch"):
    from fusedlayers.ops.program import release_plans
    from fusedlayers_torch import functional
    from fusedlayers_torch.ada_norm import AdaLayerNormZero
    from fusedlayers_torch.encoder import FusedTransformerEncoder
    from fusedlayers_torch.encoder_layer import FusedTransformerEncoderLayer
    from fusedlayers_torch.executorch_export import export_to_executorch
    from fusedlayers_torch.explain import explain
    from fusedlayers_torch.losses import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
    from fusedlayers_torch.mhc import HyperConnection
    from fusedlayers_torch.patch import patch_model, register_family, unpatch_model
    from fusedlayers_torch.serving import GraphedEncoder
    from fusedlayers_torch.warm_up import warm_up
else:
    __getattr__ = missing_framework(__all__, "fusedlayers_torch needs PyTorch: pip install 'torch>=2.11'")

    def load_tests(loader: object, tests: object, pattern: object) -> object:
        """Keeps unittest's discovery out of the subpackages, which import torch."""
        return tests
