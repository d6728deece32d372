"""The Triton back end: the launchers that ops call, and what it cannot run."""

from fusedlayers.backends.triton import interpreter, machine
from fusedlayers.backends.triton.attention.backward import attention_backward
from fusedlayers.backends.triton.attention.forward import attention_forward
from fusedlayers.backends.triton.attention.masks import mask_gradient, scan_key_mask
from fusedlayers.backends.triton.attention.rotary import rotate
from fusedlayers.backends.triton.fp8.activation import activation_to_fp8
from fusedlayers.backends.triton.fp8.linear import fp8_activated_linear, fp8_linear, fp8_refusal
from fusedlayers.backends.triton.fp8.weights import weights_to_fp8
from fusedlayers.backends.triton.loss.chunks import (
    add_column_sums_of_chunk,
    add_product_over_chunk,
    float16_unit,
    gather_chunk,
    scatter_chunk,
)
from fusedlayers.backends.triton.loss.cross_entropy import score_rows
from fusedlayers.backends.triton.loss.exponentials import score_exponentials
from fusedlayers.backends.triton.loss.labels import counted_rows, reduce_losses
from fusedlayers.backends.triton.matmul.activation import activation_backward, activation_forward
from fusedlayers.backends.triton.matmul.joining import join_parts
from fusedlayers.backends.triton.matmul.linear import (
    activated_linear,
    activated_linear_backward,
    linear,
    linear_added_to,
    weight_gradient,
)
from fusedlayers.backends.triton.matmul.low_rank import add_from_low_rank, factor_gradient, to_low_rank
from fusedlayers.backends.triton.matmul.normed import normed_linear
from fusedlayers.backends.triton.matmul.resizing import cast_rows, copy_columns, resized
from fusedlayers.backends.triton.mhc.gradient import streams_gradient
from fusedlayers.backends.triton.mhc.projection import phi_gradient, project_streams
from fusedlayers.backends.triton.mhc.streams import (
    add_to_streams,
    add_to_streams_backward,
    mix_streams,
    mixing_weights_gradient,
)
from fusedlayers.backends.triton.mhc.weights import mixing_weights, mixing_weights_backward
from fusedlayers.backends.triton.norm.ada_norm import ada_norm_backward, ada_norm_forward
from fusedlayers.backends.triton.norm.drop_path import drop_path_scales
from fusedlayers.backends.triton.norm.heads import head_norm_backward, head_norm_forward
from fusedlayers.backends.triton.norm.residual import norm_backward, norm_forward, norm_to_fp8
from fusedlayers.backends.triton.sums import finish_sums, finish_two_sums, sum_partials
from fusedlayers.backends.triton.tokens.embed_backward import embed_backward
from fusedlayers.backends.triton.tokens.embed_forward import embed_forward
from fusedlayers.backends.triton.tokens.index import index_tokens
from fusedlayers.backends.triton.tokens.moves import pack_tokens, unpack_tokens
from fusedlayers.runtime.host import Chip

__all__ = [
    "activated_linear",
    "activated_linear_backward",
    "activation_backward",
    "activation_forward",
    "activation_to_fp8",
    "ada_norm_backward",
    "ada_norm_forward",
    "add_column_sums_of_chunk",
    "add_from_low_rank",
    "add_product_over_chunk",
    "add_to_streams",
    "add_to_streams_backward",
    "attention_backward",
    "attention_forward",
    "cast_rows",
    "copy_columns",
    "counted_rows",
    "drop_path_scales",
    "embed_backward",
    "embed_forward",
    "factor_gradient",
    "finish_sums",
    "finish_two_sums",
    "float16_unit",
    "fp8_activated_linear",
    "fp8_linear",
    "fp8_refusal",
    "gather_chunk",
    "head_norm_backward",
    "head_norm_forward",
    "index_tokens",
    "join_parts",
    "linear",
    "linear_added_to",
    "mask_gradient",
    "mix_streams",
    "mixing_weights",
    "mixing_weights_backward",
    "mixing_weights_gradient",
    "norm_backward",
    "norm_forward",
    "norm_to_fp8",
    "normed_linear",
    "pack_tokens",
    "phi_gradient",
    "project_streams",
    "reduce_losses",
    "refusal",
    "resized",
    "rotate",
    "scan_key_mask",
    "scatter_chunk",
    "score_exponentials",
    "score_rows",
    "streams_gradient",
    "sum_partials",
    "to_low_rank",
    "unpack_tokens",
    "weight_gradient",
    "weights_to_fp8",
]


def refusal(chip: Chip, dtype: str) -> str | None:
    if chip.vendor == "cpu":
        if not interpreter.ENABLED:
            return "CPU tensors need TRITON_INTERPRET=1, set before Triton is imported"
        return "Triton's interpreter computes bfloat16 wrongly" if dtype == "bfloat16" else None
    if interpreter.ENABLED:
        return "TRITON_INTERPRET=1 is set, so the kernels take only CPU tensors"
    return machine.shortcoming(chip)
