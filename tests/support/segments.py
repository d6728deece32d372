"""Describes a layer as the reader would, with placeholders for its tensors."""

import functools
from typing import Any, NamedTuple

from fusedlayers.encoder.description import (
    AttentionBlock,
    Embeddings,
    HeadLayout,
    LowRank,
    MlpBlock,
    Norm,
    Precision,
    Projection,
    Table,
    Tail,
)
from fusedlayers.ops.encoder.attention import BIAS, TABLES, own_input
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
    extras: bool = False  # norms on Q and K, a learned bias, a second norm, LayerScale, drop-path, quick GELU
    lora_rank: int = 0
    fp8: bool = False
    layers: int = 1


def _description(case, parameter):
    """`parameter(*shape)` makes one, and returns its name."""
    width, key_heads = case.heads * case.head_size, case.key_heads or case.heads

    def projection(inputs, outputs):
        shape = (outputs, inputs) if case.out_first else (inputs, outputs)
        rank = case.lora_rank
        adapters = (
            (LowRank(parameter(rank, inputs), parameter(outputs, rank), 2.0, case.dropout),) if rank else ()
        )
        return Projection(parameter(*shape), parameter(outputs), case.out_first, adapters)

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
    if case.extras:
        head_norms = tuple(Norm(parameter(case.head_size), None, 1e-6, True, True) for _ in "qk")
        blocks[0] = blocks[0]._replace(head_norms=head_norms, tail=Tail(norm()))
        tail = Tail(None, parameter(width), case.dropout, clamps=True)
        blocks[1] = blocks[1]._replace(activation="quick_gelu", gate_first=True, tail=tail)
    blocks = [block._replace(fp8=case.fp8) for block in blocks] * case.layers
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
        varying |= {own_input(name, 0): floats(1, length, case.head_size) for name in TABLES}
    if case.extras:
        varying[own_input(BIAS, 0)] = floats(1, case.heads, length, length)
    if case.dropout:
        varying["seed"] = integers(2)
    wanted = ("x", "mask", own_input(BIAS, 0), *fixed) if case.train else None
    return [*calls, OpCall(SegmentOp.name, segment, varying, fixed, wanted)]
