"""Finding, moving and embedding the real tokens of a padded batch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.runtime.planner import Planner, Slot


class TokenIndex(NamedTuple):
    """Where the real tokens of a [batch, length] grid lie once they are packed. All are int32."""

    cu_seqlens: Slot  # [batch + 1]
    origins: Slot  # [batch * length]: each row's sequence * length + position, or -1
    token_rows: Slot  # [batch, length]: each position's row, or -1
    # [3]: the rows in use; the real tokens; and 1 if a real token has a bias. The first is the second
    # rounded up to ROW_TILE, but at most batch * length.
    counts: Slot


class Lookup(NamedTuple):
    """An embedding table, and the row of it that each position takes."""

    table: Slot  # [entries, width]
    ids: Slot | None  # int32 or int64 [1 or batch, length or more], strided; None for the position itself
    frozen_entry: int = -1  # gets no gradient, as `padding_idx`


class TokenKernels(Protocol):
    def index_tokens(self, plan: Planner, key_mask: Slot, floor: float, marks_real: bool) -> TokenIndex:
        """From a contiguous [batch, length] mask.

        With `marks_real`, zero is padding and nothing is a bias, in any dtype. Otherwise true booleans
        are padding, and so are floats at or below `floor`.
        """

    def pack_tokens(self, plan: Planner, x: Slot, sequences: Sequences) -> Slot:
        """[rows, width] from the padded batch, with zeros in spare rows."""

    def unpack_tokens(self, plan: Planner, x: Slot, sequences: Sequences, token_rows: Slot) -> Slot:
        """The padded batch from [rows, width], with zeros at padding."""

    def embed_forward(
        self,
        plan: Planner,
        sequences: Sequences,
        lookups: Sequence[Lookup],
        norm: NormWeights,
        dropout: Dropout,
        out: Slot,
        *,
        entries: Slot | None = None,
        summed: Slot | None = None,
        stats: Slot | None = None,
        second_out: Slot | None = None,
    ) -> None:
        """`out = dropout(norm(summed))`, where `summed` adds up to three lookups for each row.

        An id outside its table reads nothing, and makes its row NaN. Spare rows hold finite values.
        `entries`, int32 [lookups, rows], receives the ids, or -1 where no gradient is due.
        """

    def embed_backward(
        self,
        plan: Planner,
        rows: Rows,
        grad_out: Slot,
        norm: NormWeights,
        dropout: Dropout,
        tables: Sequence[Slot | None],
        want_partials: bool,
        *,
        entries: Slot,
        summed: Slot,
        stats: Slot,
    ) -> tuple[list[Slot | None], Slot | None]:
        """A dense gradient for each table that is given, and partial sums as from `norm_backward`.

        Only the tables' shapes and dtypes are read.
        """
