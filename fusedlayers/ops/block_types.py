"""What an adapter hands to an encoder block, and what the block keeps for backward."""

from typing import NamedTuple

from fusedlayers.runtime.host import Tensor


class BlockOptions(NamedTuple):
    compute_dtype: str  # of the products' operands; differs from the tensors' under autocast
    result_dtype: str
    norm_first: bool
    eps: float
    inner_dropout: float  # on the attention weights, or after the activation
    residual_dropout: float
    rms_norm: bool = False
    weights_out_in: bool = True  # as torch stores them; Paddle stores [in, out]
    # The attention block:
    heads: int = 0
    causal: bool = False
    sequence_first: bool = False
    # The MLP block:
    activation: str = ""
    gated: bool = False


class BlockInputs(NamedTuple):
    """Tensors, contiguous except for the masks.

    The input projection is one packed weight, or its parts in order: Q, K, V, or up, gate.
    """

    x: Tensor  # [batch, length, width], or [length, batch, width], or packed [rows, width]
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    in_weight: Tensor
    in_bias: Tensor | None
    in_weight_2: Tensor | None = None
    in_bias_2: Tensor | None = None
    in_weight_3: Tensor | None = None
    in_bias_3: Tensor | None = None
    key_mask: Tensor | None = None  # [batch or 1, length]; additive, or True where hidden
    mask: Tensor | None = None  # [batch or 1, heads or 1, length or 1, length]; likewise
    seed: Tensor | None = None  # two int32 values; needed if a dropout rate is not zero
    cos: Tensor | None = None  # rotary tables [batch or 1, length, head size], with equal halves
    sin: Tensor | None = None
    starts: Tensor | None = None  # packed: [batch + 1], each sequence's first row
    origins: Tensor | None = None  # packed: [rows], each row's sequence * length + position, or -1
    slots: Tensor | None = None  # packed: [batch, length], each position's row, or -1
    # Packed inference: its first value is how many rows are real. The others are never read or written.
    row_count: Tensor | None = None


class BlockSaved(NamedTuple):
    normed: Tensor | None = None  # pre-norm: the input projection's operand
    summed: Tensor | None = None  # post-norm: the norm's input
    norm_stats: Tensor | None = None
    projected: Tensor | None = None  # QKV, or the activation's input
    context: Tensor | None = None
    softmax_stats: Tensor | None = None
    key_bias: Tensor | None = None
    key_extents: Tensor | None = None
