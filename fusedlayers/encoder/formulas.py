"""A block in the framework's own ops, for any layout of its tokens."""

from collections.abc import Callable, Mapping
from typing import Any

from fusedlayers.adapter.framework import Framework
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import AttentionBlock, Block, Norm, Projection, unknown_option
from fusedlayers.runtime.host import Tensor

# From Q, K and V, each [..., length, heads, head size], to the result in the shape of Q.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_KNOWN_OPTIONS = (
    *("out_first", "rms", "unit_offset", "skipped", "sequence_first", "window", "head_norms"),
    *("adapters", "gated", "gate_first", "tail", "norm", "scale", "drop_path"),
)
_HIDDEN = -1e30  # finite, so that a query with no visible key gives no NaN


def has_formula(block: Block) -> bool:
    return unknown_option(block, _KNOWN_OPTIONS) is None


class Formula:
    """`tensors` holds the block's parameters. Drop-path takes the first axis of `x` for its sequences."""

    def __init__(self, framework: Framework, block: Any, tensors: Mapping[Any, Tensor]) -> None:
        self.framework, self.block, self.tensors = framework, block, tensors

    def _norm(self, norm: Norm | None, x: Tensor) -> Tensor:
        if norm is None or norm.skipped:
            return x
        weight: Any = self.tensors.get(norm.weight)
        weight = 1 + weight if norm.unit_offset else weight
        return self.framework.norm(x, weight, self.tensors.get(norm.bias), norm.eps, norm.rms)

    def _linear(self, projection: Projection, x: Tensor) -> Tensor:
        framework, tensors = self.framework, self.tensors
        out = framework.linear(x, tensors[projection.weight], tensors.get(projection.bias))
        for down, up, scale, rate in projection.adapters:
            narrow = framework.linear(
                framework.dropout(framework.cast(x, tensors[down].dtype), rate), tensors[down], None
            )
            out = framework.cast(out + scale * framework.linear(narrow, tensors[up], None), out.dtype)
        return out

    def _around(self, x: Tensor, inner: Callable[[Tensor], Tensor]) -> Tensor:
        framework, block, tail = self.framework, self.block, self.block.tail
        operand = self._norm(block.norm, x) if block.norm_first else x
        projected = framework.concat([self._linear(part, operand) for part in block.projections], -1)
        branch = self._norm(tail.norm, self._linear(block.out, inner(projected)))
        branch = framework.dropout(branch, block.dropout)
        branch = branch * self.tensors[tail.scale] if tail.scale else branch
        if tail.drop_path:
            ones = framework.cast(framework.scalar(1.0, x), branch.dtype).expand([x.shape[0], 1, 1])
            branch = branch * framework.dropout(ones, tail.drop_path)
        return x + branch if block.norm_first else self._norm(block.norm, x + branch)

    def mlp(self, x: Tensor) -> Tensor:
        block, framework = self.block, self.framework

        def inner(projected: Tensor) -> Tensor:
            if block.gated:
                up, gate = projected.chunk(2, -1)[:: -1 if block.gate_first else 1]
                hidden = up * framework.activation(block.activation, gate)
            else:
                hidden = framework.activation(block.activation, projected)
            return framework.dropout(hidden, block.inner_dropout)

        return self._around(x, inner)

    def attention(self, x: Tensor, attend: Attend, tables: tuple[Tensor, ...] = ()) -> Tensor:
        """`tables` are cos and sin, which broadcast to [..., length, 1, head size]."""
        block, framework, (queries, keys, size) = self.block, self.framework, self.block.heads[:3]

        def rotated(heads: Tensor) -> Tensor:
            turned = framework.concat([-heads[..., size // 2 :], heads[..., : size // 2]], -1)
            return framework.cast(heads * tables[0] + turned * tables[1], heads.dtype)

        def repeated(heads: Tensor) -> Tensor:
            return heads if keys == queries else heads.repeat_interleave(queries // keys, heads.ndim - 2)

        def inner(projected: Tensor) -> Tensor:
            heads = framework.unflatten(projected, queries + 2 * keys, size)
            q, k, v = heads[..., :queries, :], heads[..., queries:-keys, :], heads[..., -keys:, :]
            if block.head_norms:
                q, k = self._norm(block.head_norms[0], q), self._norm(block.head_norms[1], k)
            if tables:
                q, k = rotated(q), rotated(k)
            return attend(q, repeated(k), repeated(v)).flatten(-2)

        return self._around(x, inner)

    def on_grid(self, x: Tensor, batch: Batch, terms: Mapping[str, Tensor]) -> Tensor:
        """`x` is [batch, length, width], and `terms` are as in `Job.run`."""
        block, framework = self.block, self.framework
        if not isinstance(block, AttentionBlock):
            return self.mlp(x)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            bias = self._score_bias(framework.widened(q[:1, :, 0, 0]), batch, terms)
            return framework.attention(q, k, v, block.heads.scale, False, block.inner_dropout, bias)

        return self.attention(
            x, attend, tuple([terms[name][:, :, None] for name in ("cos", "sin") if name in terms])
        )

    def _score_bias(self, like: Tensor, batch: Batch, terms: Mapping[str, Tensor]) -> Tensor | None:
        """`like` is [1, length]."""
        framework, masks, window = self.framework, batch.masks(), self.block.heads.window
        parts = [masks["key_mask"][:, None, None]] if "key_mask" in masks else []
        parts += [mask for mask in (masks.get("mask"), terms.get("bias")) if mask is not None]
        if batch.causal or window:
            positions = framework.arange(like.shape[1], like)[None]
            ahead = (positions[:, None, :] - positions[:, :, None])[None]  # how far the key follows the query
            parts += [ahead > 0] if batch.causal else []
            parts += [ahead.abs() >= window] if window else []
        total = None
        for part in parts:
            values = framework.cast(part, like.dtype)
            values = values * _HIDDEN if framework.dtype_name(part) == "bool" else values
            total = values if total is None else total + values
        return total
