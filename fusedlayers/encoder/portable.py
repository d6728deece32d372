"""Skips padding with the framework's own ops. Only blocks that hold no code of the user's come here."""

from collections.abc import Mapping
from typing import Any

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import AttentionBlock, Projection, unknown_option
from fusedlayers.runtime.host import Tensor

_KNOWN_OPTIONS = ("out_first", "rms", "sequence_first")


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
        plain = self.batch.mask is None and not self.is_biased
        return (
            plain
            and block.heads.query_heads == block.heads.key_heads
            and not unknown_option(block, _KNOWN_OPTIONS)
        )

    def attention(self, block: AttentionBlock, tensors: Mapping[Any, Tensor], x: Tensor) -> Tensor:
        """`tensors` holds the parameters, and `cos` and `sin` if positions are rotary."""
        framework, heads = self.framework, block.heads

        def norm(values: Tensor) -> Tensor:
            weight, bias, eps, rms = block.norm
            return framework.norm(values, tensors.get(weight), tensors.get(bias), eps, rms)

        def linear(projection: Projection, values: Tensor) -> Tensor:
            return framework.linear(values, tensors[projection.weight], tensors.get(projection.bias))

        operand = norm(x) if block.norm_first else x
        shape = [self.count, -1, heads.query_heads, heads.head_size]
        products = [linear(projection, operand).reshape(shape) for projection in block.projections]
        q, k, v = (product[:, part] for product in products for part in range(product.shape[1]))
        if "cos" in tensors:
            q, k = (self._rotated(values, tensors["cos"], tensors["sin"]) for values in (q, k))
        lengths = [length for length in self.lengths if length]
        sequences = zip(*(framework.split(values, lengths) for values in (q, k, v)), strict=True)
        attended = [
            framework.attention(q, k, v, heads.scale, self.batch.causal, block.inner_dropout)
            for q, k, v in sequences
        ]
        branch = linear(block.out, framework.concat(attended, 0).reshape([self.count, -1]))
        summed = x + framework.dropout(branch, block.dropout)
        return summed if block.norm_first else norm(summed)

    def _rotated(self, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        framework, (tables, length, size) = self.framework, cos.shape
        index = self.origins % (tables * length)
        cos, sin = (framework.take(table.reshape([-1, 1, size]), index) for table in (cos, sin))
        return (
            values * cos + framework.concat([-values[..., size // 2 :], values[..., : size // 2]], -1) * sin
        )
