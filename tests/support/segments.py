"""Describes a layer as the reader would, with placeholders for its tensors."""

import functools
from typing import Any, NamedTuple

from fusedlayers.encoder.description import (
    AttentionBlock,
    Embeddings,
    HeadLayout,
    MlpBlock,
    Norm,
    Precision,
    Projection,
    Table,
)
from fusedlayers.ops.encoder.index import PADDING, VISIBLE, IndexTokens
from fusedlayers.ops.encoder.segment import Segment, SegmentOp
from fusedlayers.ops.program import Request, program_for


class OpCall(NamedTuple):
    op: str
    options: Any
    varying: dict[str, Any]
    fixed: dict[str, Any]
    wanted: tuple[str, ...] | None  # the inputs that need a gradient; None in inference

    def arguments(self, host):
        """The program, and the arguments of its `forward`."""
        request = Request(self.op, "triton", self.options, tuple(self.fixed))
        inputs = self.varying | self.fixed
        needed = self.wanted and tuple(name in self.wanted for name in inputs)
        program = program_for(host, request, list(self.fixed.values()))
        return program, (tuple(self.varying), list(inputs.values()), needed)


class SegmentCase(NamedTuple):
    dtype: str = "bfloat16"
    batch: int = 32
    length: int = 512
    head_size: int = 64
    heads: int = 12
    key_heads: int = 0  # if fewer
    window: int = 0
    dropout: float = 0.1
    train: bool = True
    autocast: bool = False  # float32 parameters, with products in `dtype`
    key_mask: bool = False
    mask: bool = False
    causal: bool = False
    norm_first: bool = False
    sequence_first: bool = False
    out_first: bool = True  # torch's weights; otherwise Paddle's
    separate_qkv: bool = False
    packed: str = ""  # where the token count is known: "host" or "device"
    embeddings: bool = False
    rotary_gated: bool = False
    mlp: bool = True


def _description(case, parameter):
    """`parameter(*shape)` makes one, and returns its name."""
    width, key_heads = case.heads * case.head_size, case.key_heads or case.heads

    def projection(inputs, outputs):
        shape = (outputs, inputs) if case.out_first else (inputs, outputs)
        return Projection(parameter(*shape), parameter(outputs), case.out_first)

    def block(kind, widths, hidden, *rest):
        first = tuple(projection(width, outputs) for outputs in widths)
        return kind(first, projection(hidden, width), norm(), case.norm_first, *[case.dropout] * 2, *rest)

    def norm():
        return Norm(parameter(width), parameter(width), 1e-5)

    qkv = [width, *[key_heads * case.head_size] * 2]
    heads = HeadLayout(case.heads, key_heads, case.head_size, case.head_size**-0.5, case.window)
    qkv = qkv if case.separate_qkv else [sum(qkv)]
    blocks = [block(AttentionBlock, qkv, width, heads, case.sequence_first)]
    if case.mlp:
        widths = [4 * width] * (1 + case.rotary_gated)
        blocks.append(block(MlpBlock, widths, 4 * width, "gelu", case.rotary_gated))
    embeddings = None
    if case.embeddings:
        sizes = {"input_ids": 30522, "position_ids": 512, "token_type_ids": 2}
        tables = [Table(parameter(entries, width), ids, 0) for ids, entries in sizes.items()]
        embeddings = Embeddings(tuple(tables), norm(), case.dropout)
    precision = Precision(case.dtype, True) if case.autocast else Precision()
    return Segment(tuple(blocks), precision, embeddings, 0, case.causal, case.sequence_first)


def segment_calls(tensor, case):
    """The segment, after the index of its tokens if that is an op of its own."""
    floats = functools.partial(tensor, dtype="float32" if case.autocast else case.dtype)
    integers, fixed, calls = functools.partial(tensor, dtype="int32"), {}, []

    def parameter(*shape):
        fixed[name := f"parameter {len(fixed)}"] = floats(*shape)
        return name

    segment, batch, length = _description(case, parameter), case.batch, case.length
    if case.embeddings:
        varying = {"input_ids": tensor(batch, length, dtype="int64")}  # the first input sets the batch size
        varying |= {name: tensor(1, length, dtype="int64") for name in ("position_ids", "token_type_ids")}
    else:
        grid = (length, batch) if case.sequence_first else (batch, length)
        varying = {"x": floats(*grid, case.heads * case.head_size)}
    if case.packed:
        name, dtype = (VISIBLE, "int64") if case.embeddings else (PADDING, "bool")
        padding = {name: tensor(batch, length, dtype=dtype)}
        if case.train:
            calls.append(OpCall(IndexTokens.name, None, padding, {}, None))
            padding = {"token_rows": integers(batch, length), "cu_seqlens": integers(batch + 1)}
            padding["origins"] = integers(batch * length // (2 if case.packed == "host" else 1))
            padding |= {"counts": integers(3)} if case.packed == "device" else {}
        varying |= padding
    if case.key_mask:
        varying["key_mask"] = tensor(batch, length, dtype=case.dtype if case.packed else "bool")
    if case.mask:
        varying["mask"] = floats(1, 1, length, length)
    if case.rotary_gated:
        varying |= {name: floats(1, length, case.head_size) for name in ("cos", "sin")}
    if case.dropout:
        varying["seed"] = integers(2)
    wanted = ("x", "mask", *fixed) if case.train else None
    return [*calls, OpCall(SegmentOp.name, segment, varying, fixed, wanted)]
