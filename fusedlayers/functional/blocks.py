"""An encoder's blocks as functions of plain tensors, for users' own layers."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fusedlayers.adapter.framework import Framework
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.checks import ACTIVATIONS, check_block, require_bool
from fusedlayers.encoder.description import (
    NO_NORM,
    AttentionBlock,
    Block,
    HeadLayout,
    MlpBlock,
    Norm,
    Projection,
    Stack,
    parameter_names,
)
from fusedlayers.encoder.families import PADDING, SCORES
from fusedlayers.encoder.formulas import Formula
from fusedlayers.encoder.masks import batch_of, mask_problem
from fusedlayers.encoder.prepare import job_for
from fusedlayers.encoder.route import Style
from fusedlayers.functional.checks import (
    ArgumentError,
    Checks,
    check_choice,
    check_count,
    check_flag,
    check_number,
)
from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers.runtime.host import Tensor

Tensors = Mapping[str, Tensor | None]  # by the caller's names for them


class Frame(NamedTuple):
    """What both blocks take around their inner part."""

    norm: str | None
    norm_first: bool
    eps: float
    dropout: float
    out_first: bool  # the framework's layout of weights


class Attending(NamedTuple):
    heads: int
    key_heads: int | None
    scale: float | None
    window: int | None
    causal: bool
    dropout: float
    skip_padding: bool
    max_seqlen: int | None


def _given(checks: Checks, tensors: Tensors, required: tuple[str, ...]) -> dict[str, Tensor]:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None or name in required}
    for name, tensor in given.items():
        checks.floats(name, tensor, allow_float32=name.startswith("norm"))
        if name in required and tensor.ndim != 2:  # type: ignore[union-attr]
            raise ArgumentError(f"{name} must be a matrix, but has shape {list(tensor.shape)}")  # type: ignore[union-attr]
    return given


def _norm(given: Mapping[str, Tensor], kind: str | None, eps: float, may_skip: bool) -> Norm:
    weight, bias = (name if name in given else None for name in ("norm_weight", "norm_bias"))
    if kind is None and may_skip and not (weight or bias):
        return NO_NORM
    check_choice("norm", kind, ("layer", "rms"))
    if kind == "rms" and bias:
        raise ArgumentError("norm='rms' takes no norm_bias")
    return Norm(weight, bias, float(check_number("eps", eps, 0)), kind == "rms")


def _common(given: Mapping[str, Tensor], first: str, last: str, frame: Frame) -> tuple[Any, ...]:
    """A block's first four fields."""
    projections = [
        Projection(f"{name}_weight", f"{name}_bias" if f"{name}_bias" in given else None, frame.out_first)
        for name in (first, last)
    ]
    norm_first = check_flag("norm_first", frame.norm_first)
    return (projections[0],), projections[1], _norm(given, frame.norm, frame.eps, norm_first), norm_first


def _rate(name: str, value: float) -> float:
    return float(check_number(name, value, 0, 1))


def _run(
    framework: Framework,
    block: Block,
    given: Mapping[str, Tensor],
    x: Tensor,
    batch: Batch,
    terms: Any,
    formula: Any,
) -> Tensor:
    parameters = {name: given[name] for name in parameter_names(block)}
    check_block(block, parameters, x.shape[-1])
    grid = x.shape[:2] if batch.flat_rows is None else batch.key_mask.shape  # type: ignore[union-attr]
    job: Any = job_for(
        framework, Stack(((0, block),)), parameters, x, batch, batch.kind(math.prod(grid)), Style("x"), terms
    )
    return job.run(x, lambda _, __, x: formula(Formula(framework, block, parameters), x), terms)


def mlp_block(
    framework: Framework,
    x: Tensor,
    tensors: Tensors,
    frame: Frame,
    activation: str,
    gated: bool,
    inner_dropout: float,
) -> Tensor:
    checks = Checks(framework, "x", x)
    checks.main()
    check_choice("activation", activation, ACTIVATIONS)
    given = _given(checks, tensors, ("up_weight", "down_weight"))
    rates = _rate("activation_dropout", inner_dropout), _rate("dropout", frame.dropout)
    gated = check_flag("gated", gated)
    block = MlpBlock(*_common(given, "up", "down", frame), *rates, activation, gated)  # type: ignore[call-arg]
    rows = x if x.ndim == 3 else x.reshape([1, math.prod(x.shape[:-1]), x.shape[-1]])
    out = _run(framework, block, given, rows, Batch(framework), {}, Formula.mlp)
    return out if x.ndim == 3 else out.reshape(x.shape)


def _head_layout(settings: Attending, width: int) -> HeadLayout:
    """`width` is that of all the query heads."""
    heads = check_count("num_heads", settings.heads)
    key_heads = heads if settings.key_heads is None else check_count("num_key_heads", settings.key_heads)
    if not width or width % heads or heads % key_heads:
        raise ArgumentError(
            f"num_heads={heads} must divide the {width} inputs of out_weight, "
            f"and be a multiple of num_key_heads={key_heads}"
        )
    scale = (width // heads) ** -0.5 if settings.scale is None else check_number("scale", settings.scale, 0)
    window = 0 if settings.window is None else check_count("window", settings.window)
    return HeadLayout(heads, key_heads, width // heads, float(scale), window)


def _for_each_key(framework: Framework, x: Tensor, mask: Any) -> Any:
    """With four axes and a column for each key. A bad mask stays as it is, for the error to describe."""
    if not framework.is_tensor(mask):
        return mask
    full = mask
    while full.ndim < 4:
        full = full[None]
    if full.shape[-1] == 1:
        full = full.expand([*full.shape[:-1], x.shape[1]])
    return mask if mask_problem(framework, x, full, SCORES) else full


def _padded_batch(checks: Checks, masks: Tensors, settings: Attending) -> Batch:
    framework, _, x = checks
    if x.ndim != 3:
        raise ArgumentError(
            f"without cu_seqlens, x must be [batch, length, width], but has shape {list(x.shape)}"
        )
    given: Any = masks["attn_mask"]
    padding, mask = masks["key_padding_mask"], _for_each_key(framework, x, given)
    for name, tensor, form in (("key_padding_mask", padding, PADDING), ("attn_mask", mask, SCORES)):
        if tensor is not None and (problem := mask_problem(framework, x, tensor, form)):
            raise ArgumentError(f"{name} {problem}")
    if padding is not None and framework.dtype_name(padding) != "bool":
        raise ArgumentError(f"key_padding_mask must be boolean, but has dtype {padding.dtype}")
    if mask is not None and mask.shape[1] not in (1, settings.heads):
        raise ArgumentError(
            f"attn_mask must have 1 or {settings.heads} heads, but has shape {list(given.shape)}"
        )
    own = batch_of(framework, x, mask, SCORES, False)
    if padding is None:
        own.causal = settings.causal
        return own
    full = own.mask if own.key_mask is None else own.key_mask[:, None, None]
    return Batch(framework, padding, full, causal=settings.causal, skips_padding=settings.skip_padding)


def _flat_batch(checks: Checks, masks: Tensors, settings: Attending) -> Batch:
    (framework, _, x), bounds = checks, masks["cu_seqlens"]
    assert bounds is not None
    checks.tensor("cu_seqlens", bounds)
    if bounds.ndim != 1 or bounds.shape[0] < 2 or framework.dtype_name(bounds) not in ("int32", "int64"):
        raise ArgumentError(
            "cu_seqlens must be int32 or int64: each sequence's first row, and then the row count"
        )
    if x.ndim != 2 or masks["key_padding_mask"] is not None or masks["attn_mask"] is not None:
        raise ArgumentError("with cu_seqlens, x must be [tokens, width], and there can be no mask")
    longest = check_count("max_seqlen", settings.max_seqlen)
    if framework.holds_host_values(bounds):
        values = bounds.tolist()
        lengths = [end - start for start, end in itertools.pairwise(values)]
        if values[0] != 0 or values[-1] != x.shape[0] or not 0 <= min(lengths) <= max(lengths) <= longest:
            raise ArgumentError(f"cu_seqlens must rise from 0 to {x.shape[0]} in steps of at most max_seqlen")
    if longest * (bounds.shape[0] - 1) < x.shape[0]:
        raise ArgumentError(f"max_seqlen={longest} is too small for {x.shape[0]} tokens in these sequences")
    return Batch.flat(framework, bounds, longest, x.shape[0], settings.causal)


def _through_grid(formula: Formula, x: Tensor, batch: Batch, terms: Mapping[str, Tensor]) -> Tensor:
    """The portable form for flat rows, which pads them."""
    framework, visible = formula.framework, batch.key_mask
    assert visible is not None
    ones = framework.to_int32(visible).reshape([-1])
    token_rows, origins = framework.to_int32(ones.cumsum(0)) * ones - ones, framework.stable_argsort(1 - ones)

    def padded(rows: Tensor) -> Tensor:
        return framework.take(rows, token_rows).reshape([*visible.shape, rows.shape[-1]])

    out = formula.on_grid(padded(x), batch, {name: padded(table[0]) for name, table in terms.items()})
    return framework.take(out.reshape([-1, x.shape[-1]]), origins[: x.shape[0]])


def attention_block(
    framework: Framework,
    x: Tensor,
    tensors: Tensors,
    frame: Frame,
    masks: Tensors,
    rotary: Any,
    settings: Attending,
) -> Tensor:
    checks = Checks(framework, "x", x)
    checks.main(2)
    require_bool("skip_padding", settings.skip_padding)
    settings = settings._replace(causal=check_flag("is_causal", settings.causal))
    given = _given(checks, tensors, ("qkv_weight", "out_weight"))
    heads = _head_layout(settings, given["out_weight"].shape[1 if frame.out_first else 0])
    rates = _rate("attention_dropout", settings.dropout), _rate("dropout", frame.dropout)
    block = AttentionBlock(*_common(given, "qkv", "out", frame), *rates, heads)  # type: ignore[call-arg]
    is_flat = masks["cu_seqlens"] is not None
    batch, terms = (_flat_batch if is_flat else _padded_batch)(checks, masks, settings), {}
    if rotary is not None:
        if not isinstance(rotary, tuple | list) or len(rotary) != 2 or heads.head_size % 2:
            raise ArgumentError("rotary must be the pair (cos, sin), and needs an even head size")
        for name, table in zip(("cos", "sin"), rotary, strict=True):
            checks.floats(f"rotary's {name}", table)
            shape = [x.shape[-2], heads.head_size]
            checks.shape(f"rotary's {name}", table, shape, [1, *shape], [*x.shape[:-2], *shape])
            if framework.wants_gradient(table):
                raise ArgumentError(f"rotary's {name} cannot have a gradient")
            terms[name] = table if table.ndim == 3 else table[None]
    if is_flat and not x.shape[0]:
        batch, x = Batch(framework), x[None]
        return _run(framework, block, given, x, batch, terms, lambda own, x: own.on_grid(x, batch, terms))[0]
    portable = _through_grid if is_flat else Formula.on_grid
    return _run(framework, block, given, x, batch, terms, lambda own, x: portable(own, x, batch, terms))


def residual_norm(
    framework: Framework, x: Tensor, residual: Tensor, tensors: Tensors, norm: str, eps: float, dropout: float
) -> Tensor:
    checks = Checks(framework, "x", x)
    checks.main()
    checks.floats("residual", residual)
    checks.shape("residual", residual, x.shape)
    given = _given(checks, tensors, ())
    for name, vector in given.items():
        checks.shape(name, vector, x.shape[-1:])
    described, rate = _norm(given, norm, eps, False), _rate("dropout", dropout)
    dtype = framework.dtype_name(x) if x.dtype == residual.dtype else "float32"
    dtype = dtype and framework.conditions(x).precision.after_block(dtype, norm_first=False)
    options = ResidualNormOptions(dtype, described.eps, rate, described.rms)
    weight, shift, bias = map(given.get, ("norm_weight", "norm_bias", "bias"))
    out = framework.run_op(ResidualNorm, options, ResidualNormInputs(x, residual, weight, shift, bias))
    if out is not None:
        return out
    with framework.without_autocast(x):
        branch = framework.widened(x) if bias is None else framework.widened(x) + framework.widened(bias)
        summed = framework.widened(residual) + framework.dropout(branch, rate)
        out = framework.norm(summed, weight, shift, described.eps, described.rms)
        return framework.cast(out, x.dtype) if dtype == framework.dtype_name(x) else out
