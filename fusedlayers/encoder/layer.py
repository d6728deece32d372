"""Runs an encoder layer's two blocks, each on kernels or on the portable path, padded or packed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedlayers.adapter.framework import Framework
from fusedlayers.dispatch import PORTABLE, Call
from fusedlayers.encoder.padding import PackedRows, Packing
from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block import Block
from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.chain import Move, Stage
from fusedlayers.runtime.host import Tensor


class LayerBlock(NamedTuple):
    op: type[Block]
    # Why the original code must run, or else the block's description, with the layer's input as `x`.
    fused: tuple[BlockOptions, BlockInputs] | str
    # The stock block with its norm and residual. Attention is always given a padded batch; the MLP
    # may be given packed rows as [1, rows, width].
    original: Callable[[Tensor], Tensor]


def run_layer(
    framework: Framework,
    x: Tensor,
    attention: LayerBlock,
    mlp: LayerBlock,
    packing: Packing | None = None,
    padded: bool = False,
    ran_as_one: Callable[[Sequence[Stage], Move | None], None] | None = None,
) -> Tensor:
    """With a `packing`, `x` and the result are packed, unless they are `padded`: it then packs for itself.

    `ran_as_one` is told if the whole call was one chain of kernels.
    """
    rows = packing if isinstance(packing, PackedRows) else None
    first = _stage(framework, attention, packing.attention_inputs if packing else None)
    second = _stage(framework, mlp, rows.row_inputs if rows else None)
    stages = [first, second]
    if first.call.backend != PORTABLE and second.call.backend != PORTABLE:
        move = rows.stage if padded and rows is not None and rows.call.backend != PORTABLE else None
        if move is not None or not padded or packing is None:
            out = framework.run(x, stages, move)
            if ran_as_one is not None:
                ran_as_one(stages, move)
            return out

    if padded and packing is not None:
        x = packing.pack(x)
    for block, stage in ((attention, first), (mlp, second)):
        if stage.call.backend != PORTABLE:
            x = framework.run(x, [stage])
        else:
            framework.record_portable(block.op.name, stage.call.reason)
            x = block.original(x) if rows is None else _portable_on_rows(framework, x, block, stage, rows)
    return packing.unpack(x) if padded and packing is not None else x


def _stage(framework: Framework, block: LayerBlock, more_inputs: dict[str, Any] | None) -> Stage:
    if isinstance(block.fused, str):
        return Stage(Call(block.op.name, PORTABLE, block.fused), None, None)
    options, inputs = block.fused
    if more_inputs:
        inputs = inputs._replace(**more_inputs)
    return Stage(framework.choose(block.op, options, inputs), options, inputs)


def _portable_on_rows(
    framework: Framework, x: Tensor, block: LayerBlock, stage: Stage, rows: PackedRows
) -> Tensor:
    if block.op is not AttentionBlock:
        return block.original(rows.defined(x)[None])[0]
    _, options, inputs = stage
    if inputs is None or rows.lengths is None or inputs.mask is not None or inputs.key_mask is not None:
        return rows.pack(block.original(rows.unpack(x)))

    def norm(values: Tensor) -> Tensor:
        return framework.norm(values, inputs.norm_weight, inputs.norm_bias, options.eps, options.rms_norm)

    operand, shape = (
        norm(x) if options.norm_first else x,
        [x.shape[0], -1, options.heads, x.shape[1] // options.heads],
    )
    if inputs.in_weight_2 is None:
        qkv = framework.linear(operand, inputs.in_weight, inputs.in_bias).reshape(shape)
        q, k, v = qkv[:, 0], qkv[:, 1], qkv[:, 2]
    else:
        parts = (
            (inputs.in_weight, inputs.in_bias),
            (inputs.in_weight_2, inputs.in_bias_2),
            (inputs.in_weight_3, inputs.in_bias_3),
        )
        q, k, v = (framework.linear(operand, *part).reshape(shape)[:, 0] for part in parts)
    if inputs.cos is not None:
        q, k = (_rotated(framework, values, inputs) for values in (q, k))
    lengths = [length for length in rows.lengths if length]
    sequences = zip(*(framework.split(values, lengths) for values in (q, k, v)), strict=True)
    contexts = [framework.attention(q, k, v, options.causal, options.inner_dropout) for q, k, v in sequences]
    branch = framework.linear(
        framework.concat(contexts, 0).reshape(x.shape), inputs.out_weight, inputs.out_bias
    )
    summed = x + framework.dropout(branch, options.residual_dropout)
    return summed if options.norm_first else norm(summed)


def _rotated(framework: Framework, values: Tensor, inputs: Any) -> Tensor:
    tables, length, size = inputs.cos.shape
    index = inputs.origins % (tables * length)
    cos, sin = (framework.take(table.reshape([-1, 1, size]), index) for table in (inputs.cos, inputs.sin))
    return values * cos + framework.concat([-values[..., size // 2 :], values[..., : size // 2]], -1) * sin
