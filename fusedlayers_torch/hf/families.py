"""The supported families of transformers, and its stock modules. The entries are in `tables/`."""

from fusedlayers.encoder.families import Attention, Family, Mlp, NormKind
from fusedlayers_torch import kinds
from fusedlayers_torch.hf.tables import bert, rotary, sequences, vision
from fusedlayers_torch.hf.tables.bert import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from fusedlayers_torch.hf.tables.rotary import GTE, GTE_REMOTE
from fusedlayers_torch.hf.tables.vision import VIT

__all__ = [
    "BERT",
    "DISTILBERT",
    "FAMILIES",
    "GTE",
    "GTE_REMOTE",
    "KINDS",
    "ROBERTA",
    "VIT",
    "XLM_ROBERTA",
    "Attention",
    "Family",
    "Mlp",
]

KINDS = kinds.KINDS._replace(
    norms={**kinds.KINDS.norms, "RMSNorm": NormKind("variance_epsilon", rms=True)},
    activations=(
        *kinds.KINDS.activations,
        ("transformers.activations.GELUActivation", "gelu"),
        ("transformers.activations.GELUTanh", "gelu_tanh"),
        ("transformers.activations.NewGELUActivation", "gelu_tanh"),
        ("transformers.activations.QuickGELUActivation", "quick_gelu"),
        ("transformers.activations.FastGELUActivation", "gelu_tanh"),
        ("transformers.activations.SiLUActivation", "silu"),
    ),
    idle_hooks=("output_capturing_hook",),  # transformers leaves these after `output_hidden_states=True`
)

FAMILIES = (*bert.FAMILIES, *rotary.FAMILIES, *sequences.FAMILIES, *vision.FAMILIES)
