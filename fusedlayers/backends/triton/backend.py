"""The Triton back end: the launchers that ops call, and what it cannot run."""

from fusedlayers.backends.triton import interpreter
from fusedlayers.backends.triton.attention_backward import attention_backward
from fusedlayers.backends.triton.attention_forward import attention_forward
from fusedlayers.backends.triton.attention_masks import mask_gradient, scan_key_mask
from fusedlayers.backends.triton.joining import join_parts
from fusedlayers.backends.triton.linear import (
    activated_linear,
    activated_linear_backward,
    linear,
    linear_added_to,
    weight_gradient,
)
from fusedlayers.backends.triton.norm import norm_backward, norm_forward
from fusedlayers.backends.triton.packing import index_tokens, move_tokens
from fusedlayers.backends.triton.rotary import rotate
from fusedlayers.backends.triton.sums import finish_sums
from fusedlayers.host import Chip

__all__ = [
    "activated_linear",
    "activated_linear_backward",
    "attention_backward",
    "attention_forward",
    "finish_sums",
    "index_tokens",
    "join_parts",
    "linear",
    "linear_added_to",
    "mask_gradient",
    "move_tokens",
    "norm_backward",
    "norm_forward",
    "refusal",
    "rotate",
    "scan_key_mask",
    "weight_gradient",
]


def refusal(chip: Chip, dtype: str) -> str | None:
    if chip.vendor == "cpu":
        if not interpreter.ENABLED:
            return "CPU tensors need TRITON_INTERPRET=1, set before Triton is imported"
        return "Triton's interpreter computes bfloat16 wrongly" if dtype == "bfloat16" else None
    if interpreter.ENABLED:
        return "TRITON_INTERPRET=1 is set, so the kernels take only CPU tensors"
    if isinstance(chip.arch, int) and chip.arch < 80:
        return f"the kernels need sm_80 or later, and this GPU is sm_{chip.arch}"
    return None
