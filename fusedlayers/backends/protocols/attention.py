"""Attention, its masks and rotary positions."""

from typing import NamedTuple, Protocol

from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot

KEY_TILE = 128  # no kernel takes more keys at a time


class Sequences(NamedTuple):
    """How the rows of a [tokens, width] matrix form a padded [batch, length] grid."""

    batch: int
    length: int
    rows: Rows
    sequence_first: bool = False  # row = position * batch + sequence
    cu_seqlens: Slot | None = None  # packed: [batch + 1], each sequence's first row
    origins: Slot | None = None  # packed: [rows], each row's sequence * length + position, or -1
    # Packed: rows in use may follow the last sequence's, and must be written as zeros.
    has_spare_rows: bool = False
    token_rows: Slot | None = None  # packed: [batch, length], each position's row, or -1


class Columns(NamedTuple):
    """Some columns of a contiguous matrix, whose width is their row stride."""

    matrix: Slot
    first: int = 0


class Heads(NamedTuple):
    """Queries, keys and values, or their gradients. Each holds its heads side by side."""

    q: Columns
    k: Columns
    v: Columns


class KeyBias(NamedTuple):
    """A key mask as the kernels read it."""

    values: Slot  # fp32, of `key_bias_shape`
    extents: Slot  # int32 [batch, 3]: the first visible key, the end of the unbiased ones, and the end


class Attention(NamedTuple):
    sequences: Sequences
    layout: HeadLayout
    causal: bool
    dropout: Dropout
    mask: Slot | None = None  # broadcasts to [batch, heads, length, length]; additive, or True where hidden
    key_bias: KeyBias | None = None


class Attended(NamedTuple):
    """What forward leaves for backward."""

    context: Slot
    stats: Slot  # fp32: a row for each head of each sequence, or three under a mask
    remainders: Slot | None  # int8: what rounding the context to 16 bits lost


def key_bias_shape(sequences: Sequences) -> tuple[int, int]:
    """Rows are padded with -inf to whole tiles, so that loading one needs no bounds."""
    return sequences.batch, (sequences.length + KEY_TILE - 1) // KEY_TILE * KEY_TILE


class AttentionKernels(Protocol):
    def scan_key_mask(self, plan: Planner, key_mask: Slot, sequences: Sequences, only_mask: bool) -> KeyBias:
        """`only_mask` says that nothing else hides a key, so one far below the best can be skipped."""

    def attention_forward(
        self, plan: Planner, qkv: Heads, attention: Attention, context: Slot, keep: bool
    ) -> Attended | None:
        """Fill `context` [rows, query heads * head size]. Without `keep`, it returns None."""

    def attention_backward(
        self,
        plan: Planner,
        qkv: Heads,
        attention: Attention,
        attended: Attended,
        grad_context: Slot,
        grad_qkv: Heads,
        want_partials: bool,
    ) -> tuple[Slot, Slot | None]:
        """Fill `grad_qkv`. Returns what `mask_gradient` needs, and partial sums of its columns."""

    def mask_gradient(
        self,
        plan: Planner,
        qkv: Heads,
        attention: Attention,
        stats: Slot,
        grad_context: Slot,
        expectations: Slot,
        shape: tuple[int, ...],
        dtype: DType,
    ) -> Slot:
        """The gradient of a key mask [batch, length] or of a full mask, whose first three sizes may be 1."""

    def rotate(
        self,
        plan: Planner,
        qkv: Heads,
        layout: HeadLayout,
        cos: Slot,
        sin: Slot,
        sequences: Sequences,
        backward: bool = False,
        want_partials: bool = False,
    ) -> Slot | None:
        """Rotate Q and K in place, or their gradients the other way. Returns partial sums as above.

        `cos` and `sin` are [1 or batch, length, head size], with equal halves.
        """
