"""Describes the attention and the MLP of `paddle.incubate.nn` to the core, and runs them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import (
    AttentionBlock,
    Block,
    HeadLayout,
    MlpBlock,
    Norm,
    Projection,
    Stack,
    kind_of,
    parameter_names,
)
from fusedlayers.encoder.prepare import job_for
from fusedlayers.encoder.route import Style
from fusedlayers.functional.checks import check_number
from fusedlayers_paddle import compat
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.kinds import KINDS, MODULES


class Part(NamedTuple):
    block: Block
    parameters: dict[Any, Tensor]
    branch: Callable[[Tensor], Tensor]  # the block in Paddle's ops, less norm and residual

    def portable(self, x: Tensor) -> Tensor:
        def norm(values: Tensor) -> Tensor:
            weight, bias = map(self.parameters.get, self.block.norm[:2])
            return PADDLE.norm(values, weight, bias, self.block.norm.eps, False)

        return x + self.branch(norm(x)) if self.block.norm_first else norm(x + self.branch(x))


def _present(layer: Any, name: str) -> str | None:
    return None if getattr(layer, name) is None else name


def epsilon(layer: Any) -> float:
    return float(check_number("epsilon", layer._epsilon, 0, KINDS.largest_eps))


def _norm(layer: Any, prefix: str) -> Norm:
    return Norm(_present(layer, f"{prefix}_scale"), _present(layer, f"{prefix}_bias"), epsilon(layer))


def _projection(layer: Any, prefix: str, out_first: bool = False) -> Projection:
    return Projection(f"{prefix}_weight", _present(layer, f"{prefix}_bias"), out_first)


def dropout_rates(layer: Any, *rates: float) -> list[float]:
    return [KINDS.number(rate) if layer.training else 0.0 for rate in rates]


def attention_part(layer: Any, mask: Tensor | None) -> Part:
    inner_dropout, dropout = dropout_rates(layer, layer.attn_dropout_rate, layer.dropout_rate)
    block = AttentionBlock(
        (_projection(layer, "qkv", out_first=not layer.transpose_qkv_wb),),
        _projection(layer, "linear"),
        _norm(layer, "pre_ln" if layer.normalize_before else "ln"),
        bool(layer.normalize_before),
        inner_dropout,
        dropout,
        HeadLayout(layer.num_heads, layer.num_heads, layer.head_dim, layer.head_dim**-0.5),
    )
    parameters = {name: getattr(layer, name) for name in parameter_names(block)}
    if not layer.transpose_qkv_wb:  # the first three axes are [3, heads, head size]
        parameters |= {name: parameters[name].flatten(0, 2) for name in block.projections[0][:2] if name}
    return Part(block, parameters, functools.partial(_attention_branch, layer, parameters, mask))


def _attention_branch(layer: Any, parameters: dict[str, Tensor], mask: Tensor | None, x: Tensor) -> Tensor:
    weight, mask = parameters["qkv_weight"], compat.additive(mask, x.dtype)
    projected = F.linear(x, weight if layer.transpose_qkv_wb else weight.T, parameters.get("qkv_bias"))
    heads = projected.reshape([0, 0, 3, layer.num_heads, layer.head_dim]).transpose([2, 0, 3, 1, 4])
    scores = paddle.matmul(heads[0] * layer.head_dim**-0.5, heads[1], transpose_y=True)
    weights = F.softmax(scores if mask is None else scores + mask)
    weights = F.dropout(weights, layer.attn_dropout_rate, training=layer.training)
    context = paddle.matmul(weights, heads[2]).transpose([0, 2, 1, 3]).reshape([0, 0, layer.embed_dim])
    out = F.linear(context, layer.linear_weight, layer.linear_bias)
    return F.dropout(out, layer.dropout_rate, training=layer.training)


def mlp_part(layer: Any) -> Part:
    inner_dropout, dropout = dropout_rates(layer, layer._act_dropout_rate, layer._dropout_rate)
    block = MlpBlock(
        (_projection(layer, "_linear1"),),
        _projection(layer, "_linear2"),
        _norm(layer, "_ln1" if layer._normalize_before else "_ln2"),
        bool(layer._normalize_before),
        inner_dropout,
        dropout,
        MODULES.activation_name(getattr(F, layer._act_method)),
    )
    parameters = {name: getattr(layer, name) for name in parameter_names(block)}
    return Part(block, parameters, functools.partial(_mlp_branch, layer))


def _mlp_branch(layer: Any, x: Tensor) -> Tensor:
    hidden = getattr(F, layer._act_method)(F.linear(x, layer._linear1_weight, layer._linear1_bias))
    hidden = F.dropout(hidden, layer._act_dropout_rate, training=layer.training)
    out = F.linear(hidden, layer._linear2_weight, layer._linear2_bias)
    return F.dropout(out, layer._dropout_rate, training=layer.training)


def run_parts(parts: Sequence[Part], x: Tensor, name: str, batch: Batch, fp8: bool = False) -> Tensor:
    """`parts` are a layer's attention, its MLP, or both. `x` is [batch, length, width]."""
    stack = Stack(tuple((0, part.block) for part in parts), None, (0,) if fp8 else ())
    parameters = {key: tensor for part in parts for key, tensor in part.parameters.items()}

    def find_job() -> Any:
        return job_for(PADDLE, stack, parameters, x, batch, batch.kind(math.prod(x.shape[:-1])), Style(name))

    job = find_job()
    if batch.packs and not job.route.is_one_plan:
        batch.packs = False  # Paddle's packed portable attention takes only [in, out] weights
        job = find_job()
    by_kind = {kind_of(part.block): part for part in parts}
    return job.run(x, lambda _, kind, x: by_kind[kind].portable(x))
