"""Ops: options, input checks, and forward and backward as sequences of kernel calls."""

from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block import Block
from fusedlayers.ops.mlp import MlpBlock

OPS: dict[str, type[Block]] = {op.name: op for op in (AttentionBlock, MlpBlock)}
