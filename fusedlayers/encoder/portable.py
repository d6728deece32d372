"""Skips padding with the framework's own ops. Only blocks that hold no code of the user's come here."""

from collections.abc import Mapping
from typing import Any

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import AttentionBlock
from fusedlayers.encoder.formulas import Formula, has_formula
from fusedlayers.runtime.host import Tensor


class PackedRows:
    """The real tokens of a batch as the rows of one matrix. Making it waits for the device once."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.framework = batch, batch.framework
        framework, padding = batch.framework, batch.padding()
        ones, key_mask = framework.to_int32(~padding), batch.key_mask
        biased = ((key_mask != 0) & ~padding) if batch.may_have_bias() else padding & ~padding
        counts = [framework.to_int32(ones.sum(1)), framework.to_int32(biased.any()).reshape([1])]
        *self.lengths, self.is_biased = framework.concat(counts, 0).tolist()
        self.count, (self.sequences, self.length) = sum(self.lengths), padding.shape
        self.is_useful = 0 < self.count < self.sequences * self.length
        if self.is_useful:
            flat = ones.reshape([-1])
            self.origins = framework.stable_argsort(1 - flat)[: self.count]
            self.token_rows = (framework.to_int32(flat.cumsum(0)) * flat - flat).reshape(ones.shape)

    def pack(self, x: Tensor) -> Tensor:
        index = self.origins
        if self.batch.sequence_first:
            index = index % self.length * self.sequences + index // self.length
        return self.framework.take(x.reshape([-1, x.shape[-1]]), index)

    def unpack(self, rows: Tensor) -> Tensor:
        index = self.token_rows.T if self.batch.sequence_first else self.token_rows
        taken = self.framework.take(rows, index.reshape([-1]))
        return self.batch.zero_padding(taken.reshape([*index.shape, rows.shape[-1]]))

    def can_attend(self, block: AttentionBlock) -> bool:
        is_plain = self.batch.mask is None and not self.is_biased
        return is_plain and has_formula(block) and not (block.heads.window or block.tail.drop_path)

    def attention(self, block: AttentionBlock, tensors: Mapping[Any, Tensor], x: Tensor) -> Tensor:
        """`tensors` holds the parameters, and `cos` and `sin` if positions are rotary."""
        framework, lengths = self.framework, [length for length in self.lengths if length]

        def attend(*qkv: Tensor) -> Tensor:
            sequences = zip(*(framework.split(values, lengths) for values in qkv), strict=True)
            options = block.heads.scale, self.batch.causal, block.inner_dropout
            attended = [framework.attention(q[None], k[None], v[None], *options)[0] for q, k, v in sequences]
            return framework.concat(attended, 0)

        tables = tuple([self._of_rows(tensors[name]) for name in ("cos", "sin") if name in tensors])
        return Formula(framework, block, tensors).attention(x, attend, tables)

    def _of_rows(self, table: Tensor) -> Tensor:
        tables, length, size = table.shape
        return self.framework.take(table.reshape([-1, 1, size]), self.origins % (tables * length))
