"""Checks a description against its parameters, and says what the kernels do not cover."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusedlayers.encoder.description import (
    NO_NORM,
    AttentionBlock,
    Block,
    Embeddings,
    Norm,
    Projection,
    adapters_of,
    dropout_rates,
)
from fusedlayers.ops.op import MAX_WIDTH

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "quick_gelu")
MAX_HEAD_SIZE = 256

Parameters = Mapping[str, Any]  # tensors, or their slots


class ArgumentError(ValueError, RuntimeError):
    """Paddle's stock layers raise the first of these for a bad shape or dtype, and torch's the second."""


def sides(projection: Projection, parameters: Parameters) -> tuple[int, int]:
    """The widths of its input and of its result."""
    first, second = parameters[projection.weight].shape
    return (second, first) if projection.out_first else (first, second)


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {value!r}")


def require_shape(name: str, tensor: Any, *axes: int | tuple[int, ...]) -> None:
    """An axis may allow several sizes."""
    allowed = [axis if isinstance(axis, tuple) else (axis,) for axis in axes]
    shape = list(tensor.shape)
    if len(shape) != len(allowed) or not all(
        [any([size == one for one in sizes]) for size, sizes in zip(shape, allowed, strict=True)]
    ):
        expected = ", ".join(" or ".join(map(_text, sizes)) for sizes in allowed)
        raise ArgumentError(f"{name} has shape [{', '.join(map(_text, shape))}], expected [{expected}]")


def _text(size: Any) -> str:
    return str(getattr(size, "example", size))


def _check_norm(norm: Norm, parameters: Parameters, width: int) -> None:
    for name in (norm.weight, norm.bias):
        if name is not None:
            require_shape(name, parameters[name], width)


def _check_projection(projection: Projection, parameters: Parameters, inputs: int, outputs: int) -> None:
    shape = (outputs, inputs) if projection.out_first else (inputs, outputs)
    require_shape(projection.weight, parameters[projection.weight], *shape)
    if projection.bias is not None:
        require_shape(projection.bias, parameters[projection.bias], outputs)
    for down, up, _, _ in projection.adapters:
        rank = parameters[down].shape[0]
        require_shape(down, parameters[down], rank, inputs)
        require_shape(up, parameters[up], outputs, rank)


def _check_rates(rates: Sequence[float]) -> None:
    for rate in rates:
        if not 0 <= rate <= 1:
            raise ValueError(f"dropout rates must be between 0 and 1, but one is {rate}")


def inner_widths(block: Block, parameters: Parameters) -> tuple[list[int], int]:
    """Of Q, K and V, or of up and gate; and of what `out` takes."""
    if isinstance(block, AttentionBlock):
        queries, keys = (heads * block.heads.head_size for heads in block.heads[:2])
        return [queries, keys, keys], queries
    hidden = sides(block.out, parameters)[0]
    return [hidden] * (2 if block.gated else 1), hidden


def check_block(block: Block, parameters: Parameters, width: int) -> None:
    widths, hidden = inner_widths(block, parameters)
    widths = [sum(widths)] if len(block.projections) == 1 else widths
    _check_norm(block.norm, parameters, width)
    for projection, outputs in zip(block.projections, widths, strict=True):
        _check_projection(projection, parameters, width, outputs)
    _check_projection(block.out, parameters, hidden, width)
    _check_norm(block.tail.norm or NO_NORM, parameters, width)
    if block.tail.scale:
        require_shape(block.tail.scale, parameters[block.tail.scale], width)
    if isinstance(block, AttentionBlock):
        for norm in block.head_norms:
            _check_norm(norm, parameters, block.heads.head_size)
    _check_rates(dropout_rates(block))


def check_embeddings(embeddings: Embeddings, parameters: Parameters, width: int) -> None:
    _check_norm(embeddings.norm, parameters, width)
    for table in embeddings.tables:
        require_shape(table.weight, parameters[table.weight], parameters[table.weight].shape[0], width)
    _check_rates([embeddings.dropout])


def block_obstacle(block: Block, parameters: Parameters) -> str | None:
    """Why no kernel covers this valid block, if none does."""
    hidden, width = sides(block.out, parameters)
    if isinstance(block, AttentionBlock):
        if block.heads.head_size > MAX_HEAD_SIZE:
            return f"the head size is above {MAX_HEAD_SIZE}"
    elif block.activation not in ACTIVATIONS:
        return f"the activation is not one of {', '.join(ACTIVATIONS)}"
    elif not hidden:
        return "the feed-forward width is zero"
    if any([0 in parameters[adapter.down].shape for adapter in adapters_of(block)]):
        return "an adapter has rank zero"
    return f"the width is above {MAX_WIDTH}" if width > MAX_WIDTH else None
