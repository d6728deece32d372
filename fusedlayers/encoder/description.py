"""The description of an encoder, the same for every framework and family.

It holds no tensor. A parameter appears as its name, such as "0.linear1.weight". A field that is added to one
of these records needs a default that means "as before", so that `unknown_option` can do its work.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

ATTENTION, MLP, LAYER = "attention", "mlp", "layer"


class LowRank(NamedTuple):
    """An adapter that adds `scale * dropout(x) @ down.T @ up.T` to a projection of `x`."""

    down: str  # [rank, inputs]
    up: str  # [outputs, rank]
    scale: float
    dropout: float


class Projection(NamedTuple):
    weight: str
    bias: str | None
    out_first: bool = True  # the weight is [outputs, inputs], as in torch; Paddle stores its transpose
    adapters: tuple[LowRank, ...] = ()


class Norm(NamedTuple):
    weight: str | None
    bias: str | None
    eps: float
    rms: bool = False
    unit_offset: bool = False  # it scales by 1 + weight
    skipped: bool = False


NO_NORM = Norm(None, None, 0.0, skipped=True)


class Tail(NamedTuple):
    """Turns a block's `dropout(out(...))` into `drop_path(scale * dropout(norm(out(...))))`."""

    norm: Norm | None = None
    scale: str | None = None  # LayerScale, a vector
    drop_path: float = 0.0  # the rate at which a whole sequence's branch is dropped
    clamps: bool = False  # the block's result, if it is fp16, so that it stays finite


class HeadLayout(NamedTuple):
    query_heads: int
    key_heads: int  # divides `query_heads`; consecutive query heads share a head of keys and values
    head_size: int
    scale: float  # of the scores
    window: int = 0  # if set, a query sees only keys whose position differs from its own by less than this


# A block is `norm(x + dropout(out(inner(x))))`, or with `norm_first`, `x + dropout(out(inner(norm(x))))`.
# `inner` begins with `projections`, whose results lie side by side. One projection may stand for several.


class AttentionBlock(NamedTuple):
    projections: tuple[Projection, ...]  # Q, K and V
    out: Projection
    norm: Norm
    norm_first: bool
    inner_dropout: float  # on the attention weights
    dropout: float
    heads: HeadLayout
    sequence_first: bool = False  # it expects [length, batch, width]
    head_norms: tuple[Norm, ...] = ()  # none, or over each head of Q and of K, before any rotation
    tail: Tail = Tail()
    fp8: bool = False  # its products take E4M3 operands; only a route sets this


class MlpBlock(NamedTuple):
    projections: tuple[Projection, ...]  # if gated: up and gate
    out: Projection
    norm: Norm
    norm_first: bool
    inner_dropout: float  # after the activation
    dropout: float
    activation: str  # empty for one that has no kernel
    gated: bool = False
    gate_first: bool = False
    tail: Tail = Tail()
    fp8: bool = False


Block = AttentionBlock | MlpBlock


class Original(NamedTuple):
    """A block, or a whole layer, that only the model's own code can run."""

    kind: str  # ATTENTION, MLP or LAYER
    reason: str


class Table(NamedTuple):
    weight: str
    ids: str  # the input that holds each position's entry
    frozen_entry: int = -1  # gets no gradient, as `padding_idx`


class Embeddings(NamedTuple):
    """`dropout(norm(the sum of a lookup in each table))`."""

    tables: tuple[Table, ...]
    norm: Norm
    dropout: float


class Stack(NamedTuple):
    blocks: tuple[tuple[int, Block | Original], ...]  # each with the index of its layer
    embeddings: Embeddings | None = None
    fp8_layers: tuple[int, ...] = ()  # those that ask for FP8


class Precision(NamedTuple):
    """What the framework's own ops would do with dtypes."""

    products: str = ""  # the dtype of their operands under autocast; otherwise they take the input's
    float32_norms: bool = False

    def after_block(self, dtype: str, norm_first: bool) -> str:
        widens = self.products not in ("", dtype) or (self.float32_norms and not norm_first)
        return "float32" if widens else dtype


def kind_of(block: Block | Original) -> str:
    if isinstance(block, Original):
        return block.kind
    return ATTENTION if isinstance(block, AttentionBlock) else MLP


def vector_names(part: Block | Embeddings) -> list[str]:
    """Of its norms and its LayerScale, which may be fp32 beside 16-bit weights."""
    norms, names = [part.norm], []
    if not isinstance(part, Embeddings):
        norms += [*getattr(part, "head_norms", ()), part.tail.norm or NO_NORM]
        names.append(part.tail.scale)
    names += [name for norm in norms for name in (norm.weight, norm.bias)]
    return [name for name in names if name is not None]


def adapters_of(part: Block | Embeddings) -> list[LowRank]:
    projections = () if isinstance(part, Embeddings) else (*part.projections, part.out)
    return [adapter for projection in projections for adapter in projection.adapters]


def factor_names(part: Block | Embeddings) -> list[str]:
    return [name for adapter in adapters_of(part) for name in (adapter.down, adapter.up)]


def parameter_names(part: Block | Embeddings) -> list[str]:
    if isinstance(part, Embeddings):
        return [*vector_names(part), *[table.weight for table in part.tables]]
    names = [name for projection in (*part.projections, part.out) for name in projection[:2]]
    return [*vector_names(part), *factor_names(part), *[name for name in names if name is not None]]


def dropout_rates(block: Block) -> list[float]:
    adapters = [adapter.dropout for adapter in adapters_of(block)]
    return [block.inner_dropout, block.dropout, block.tail.drop_path, *adapters]


def unknown_option(record: Any, known: Collection[str]) -> str | None:
    """A field that is set, anywhere in `record`, and that the calling code was not written for."""
    defaults = getattr(type(record), "_field_defaults", {})
    fields = getattr(record, "_fields", [None] * len(record))
    for field, value in zip(fields, record, strict=True):
        if field in defaults and field not in known and value != defaults[field]:
            return field
        if isinstance(value, tuple) and (found := unknown_option(value, known)):
            return found
    return None
