"""Decides where each block of a stack runs, and groups the blocks into legs and segments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusedlayers import dispatch
from fusedlayers.adapter.framework import Conditions, Framework
from fusedlayers.dispatch import NKI, PORTABLE, Call
from fusedlayers.encoder import checks
from fusedlayers.encoder.batch import BatchKind
from fusedlayers.encoder.description import (
    ATTENTION,
    LAYER,
    MLP,
    AttentionBlock,
    Block,
    Embeddings,
    Original,
    Stack,
    factor_names,
    kind_of,
    parameter_names,
    vector_names,
)
from fusedlayers.encoder.fp8 import choose_fp8
from fusedlayers.ops.encoder.segment import Segment, SegmentOp
from fusedlayers.ops.op import MAX_ROWS
from fusedlayers.ops.program import Program, Request
from fusedlayers.runtime.host import FLOAT_DTYPES, Tensor

# A gradient is ready, and what its layer saved is freed, only when its whole segment is done.
_LEAST_SEGMENTS, _MOST_LAYERS = 4, 4


class Style(NamedTuple):
    """What an adapter asks of a route."""

    x_name: str  # for error messages
    copies_x: bool = False  # as in `Segment`
    splits_every_layer: bool = False
    # If set, parameters that do not suit the input give no route, and each layer then raises for itself.
    is_optional: bool = False
    casts_weights: bool = False  # if set, they make their block fall back
    whole_layers: bool = False  # the adapter can run a layer's own code, but not one block's


class Part(NamedTuple):
    layer: int
    block: Block | Original
    call: Call


class Piece(NamedTuple):
    """A segment, ready to run."""

    layer: int  # its last
    request: Request
    parameters: tuple[int, int]  # its range among the route's
    attention: tuple[tuple[int, int], ...]  # each such block's place in the segment, and its layer
    program: Program | None = None


class Leg(NamedTuple):
    """Consecutive blocks on one back end. It takes and returns the padded batch."""

    backend: str  # empty for one block that holds code of the user's
    parts: tuple[Part, ...]
    pieces: tuple[Piece, ...] = ()  # on a back end that runs plans
    needs_seed: bool = False
    attends: bool = False


class Route(NamedTuple):
    legs: tuple[Leg, ...]
    names: tuple[str, ...]  # of the parameters
    embeds: bool

    @property
    def is_one_plan(self) -> bool:
        return len(self.legs) == 1 and len(self.legs[0].pieces) > 0


class BlockUse(NamedTuple):
    """What a back end with limits of its own is told, besides the block."""

    x: Tensor
    parameters: Mapping[str, Tensor]
    tensors: Mapping[str, Tensor]  # the masks, the bias and the rotary tables
    causal: bool


def _mismatch(
    framework: Framework,
    part: Block | Embeddings,
    parameters: Mapping[str, Tensor],
    like: Tensor,
    autocast: bool,
) -> str | None:
    """Where the stock ops would refuse a parameter's dtype."""
    for name in parameter_names(part):
        parameter = parameters[name]
        if parameter.dtype != like.dtype:
            given, own = framework.dtype_name(like), framework.dtype_name(parameter)
            is_float32_vector = own == "float32" and name in vector_names(part)
            is_cast = own in FLOAT_DTYPES and (autocast or name in factor_names(part))
            if given not in FLOAT_DTYPES or not (is_float32_vector or is_cast):
                return f"has dtype {like.dtype}, but {name} has dtype {parameter.dtype}"
    return None


def find_route(
    framework: Framework, stack: Stack, use: BlockUse, kind: BatchKind, conditions: Conditions, style: Style
) -> Route | None:
    """`use.x` has the dtype and device of the hidden states. Only NKI needs their shape too."""
    like, parameters, parts = use.x, use.parameters, []
    dtype, autocast = framework.dtype_name(like), bool(conditions.precision.products)
    for layer, block in stack.blocks:
        reason = conditions.reason
        if kind_of(block) == ATTENTION:
            reason = reason or kind.reason
        if isinstance(block, AttentionBlock) and block.sequence_first != kind.sequence_first:
            reason = reason or "the layers differ in batch_first"
        if reason or isinstance(block, Original):
            block = Original(kind_of(block), reason or block.reason)  # type: ignore[union-attr]
            parts.append(Part(layer, block, Call(block.kind, PORTABLE, block.reason)))
            continue

        elsewhere = framework.storage_obstacle(
            like, {name: parameters[name] for name in parameter_names(block)}
        )
        mismatch = _mismatch(framework, block, parameters, like, autocast)
        if mismatch and style.casts_weights:
            elsewhere = mismatch
        elif mismatch or (elsewhere and not framework.moves_tensors):
            if style.is_optional:
                return None
            raise checks.ArgumentError(f"{style.x_name} {mismatch or elsewhere}")
        obstacle = (elsewhere and f"{style.x_name} {elsewhere}") or checks.block_obstacle(block, parameters)
        if dtype not in FLOAT_DTYPES:
            obstacle = f"the kernels take {', '.join(FLOAT_DTYPES)}"
        elif kind.is_too_large:
            obstacle = f"there are more than {MAX_ROWS} tokens"
        elif block.tail.clamps and conditions.gradients and dtype == "float16":
            obstacle = "the block clamps its fp16 result, and the kernels have no gradient for that"
        limits = dispatch.limits(kind_of(block), block, use, conditions.gradients)
        call = framework.choose(
            kind_of(block), like, conditions.precision.products or dtype, obstacle, limits
        )
        if call.backend != PORTABLE:
            checks.check_block(block, parameters, checks.sides(block.projections[0], parameters)[0])
        if layer in stack.fp8_layers:
            block, call = choose_fp8(framework, block, call, parameters, like, conditions)
        parts.append(Part(layer, block, call))

    parts = _with_whole_fallbacks(parts) if style.whole_layers else parts
    groups: list[list[Part]] = []
    for part in parts:
        if groups and _share_a_leg(groups[-1][-1], part):
            groups[-1].append(part)
        else:
            groups.append([part])
    embeddings = stack.embeddings if len(groups) == 1 and _runs_plans(parts[0]) else None
    if embeddings and (
        _mismatch(framework, embeddings, parameters, like, autocast)
        or framework.storage_obstacle(like, {name: parameters[name] for name in parameter_names(embeddings)})
    ):
        embeddings = None
    names = list(parameters)
    legs = [_leg(group, embeddings, names, kind, conditions, style) for group in groups]
    return Route(tuple(legs), tuple(names), embeddings is not None)


def _with_whole_fallbacks(parts: Sequence[Part]) -> list[Part]:
    reasons = {part.layer: part.call.reason for part in parts[::-1] if part.call.backend == PORTABLE}
    changed: list[Part] = []
    for part in parts:
        if part.layer not in reasons:
            changed.append(part)
        elif not changed or changed[-1].layer != part.layer:
            reason = reasons[part.layer]
            changed.append(Part(part.layer, Original(LAYER, reason), Call(LAYER, PORTABLE, reason)))
    return changed


def _runs_plans(part: Part) -> bool:
    return part.call.backend not in (PORTABLE, NKI)


def _is_known(part: Part) -> bool:
    """Whether the block holds no code of the user's."""
    return (
        not isinstance(part.block, Original)
        and getattr(part.block, "activation", "relu") in checks.ACTIVATIONS
    )


def _share_a_leg(earlier: Part, later: Part) -> bool:
    return earlier.call.backend == later.call.backend and _is_known(earlier) and _is_known(later)


def _leg(
    parts: Sequence[Part],
    embeddings: Embeddings | None,
    names: list[str],
    kind: BatchKind,
    conditions: Conditions,
    style: Style,
) -> Leg:
    if not _runs_plans(parts[0]):
        backend = parts[0].call.backend if _is_known(parts[0]) else ""
        return Leg(backend, tuple(parts))
    first_layer, count = parts[0].layer, parts[-1].layer - parts[0].layer + 1
    if conditions.gradients:
        splits = style.splits_every_layer or kind.learns_masks
        count = 1 if splits else min(_MOST_LAYERS, -(-count // _LEAST_SEGMENTS))

    pieces, start = [], 0
    while start < len(parts):
        last_layer = parts[start].layer + count - 1
        own = [part for part in parts[start:] if part.layer <= last_layer]
        blocks: Any = tuple([part.block for part in own])
        segment = Segment(
            blocks,
            conditions.precision,
            embeddings if start == 0 else None,
            start,
            kind.causal,
            kind.sequence_first,
            takes_rows=kind.is_flat or (kind.packs and start > 0),
            returns_rows=kind.is_flat or (kind.packs and start + len(own) < len(parts)),
            copies_x=style.copies_x and start == first_layer == 0 and isinstance(blocks[0], AttentionBlock),
            is_flat=kind.is_flat,
        )
        described = (segment.embeddings, *blocks) if segment.embeddings else blocks
        fixed = tuple([name for part in described for name in parameter_names(part)])
        request = Request(
            SegmentOp.name, own[0].call.backend, segment, fixed, tuple([part.call for part in own])
        )
        first = names.index(fixed[0])
        attention = [
            (index, part.layer) for index, part in enumerate(own) if kind_of(part.block) == ATTENTION
        ]
        pieces.append(Piece(own[-1].layer, request, (first, first + len(fixed)), tuple(attention)))
        start += len(own)
    needs_seed = any([SegmentOp.needs_seed(piece.request.options) for piece in pieces])
    attends = any([isinstance(part.block, AttentionBlock) for part in parts])
    return Leg(parts[0].call.backend, tuple(parts), tuple(pieces), needs_seed, attends)


def calls_of(part: Part) -> list[Call]:
    kinds = (ATTENTION, MLP) if part.call.op == LAYER else (part.call.op,)
    return [Call(kind, part.call.backend, part.call.reason) for kind in kinds]
