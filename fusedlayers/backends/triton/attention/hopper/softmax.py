"""The online softmax of the Gluon forward, which looks for a tile's largest scores only when it must.

A tile's weights are first taken against each query's earlier peak. Their sums show whether that would do, and
it nearly always does. Otherwise the warp raises the peaks and takes the weights again. A query whose own peak
stays gets the same bits either way, so no query affects another.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedlayers.backends.triton.attention.hopper.tiles import scale_rows
from fusedlayers.backends.triton.attention.planes import Plane
from fusedlayers.backends.triton.attention.scores import (
    Place,
    drop_weights,
    masked_scores,
    raise_peaks,
    shifted_weights,
)

_LARGEST_SUM = gl.constexpr(2.0**15)  # below e ** `spec.slack`, so that no peak that must rise is missed


class Softmax(NamedTuple):
    context: gl.tuple  # [queries, head size], without the latest tile
    weights: gl.tensor  # [queries, keys] of the latest tile
    peak: gl.tensor  # [queries]
    totals: gl.tensor  # [queries, 4]: the sum of the weights, in a part for each thread that holds the query


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    return tl.sum(tl.sum(weights.reshape(weights.shape[0], weights.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def _any_too_large(sums: gl.tensor) -> gl.tensor:
    """In this warp; NaN counts. Gluon has no scalar for each warp, so the two snippets share a predicate."""
    vote: gl.constexpr = """{
        .reg .pred too_large;
        setp.gtu.f32 too_large, $2, $4;
        setp.gtu.or.f32 too_large, $3, $4, too_large;
        vote.sync.any.pred too_large, too_large, -1;"""
    gl.inline_asm_elementwise(vote, "=f,=f,f,f,f,f", [sums, gl.to_tensor(_LARGEST_SUM)], gl.float32, False, 2)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, too_large; }", "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def first_tile(
    products: gl.tensor, place: Place, masked: gl.constexpr, plane: Plane, spec: gl.constexpr
) -> gl.tuple:
    """The fields of `Softmax` after the context."""
    scores = masked_scores(products, place, False, plane, spec) if masked else products
    lowest = gl.full(place.query_offsets.shape, float("-inf"), gl.float32, place.query_offsets.type.layout)
    peak, shift, _decay = raise_peaks(scores, lowest, masked, spec)
    weights = shifted_weights(scores, shift, masked, spec)
    return weights, peak, _thread_sums(weights)


@gluon.jit
def _with_raised_peaks(
    state: Softmax, scores: gl.tensor, masked: gl.constexpr, spec: gl.constexpr
) -> Softmax:
    peak, shift, decay = raise_peaks(scores, state.peak, masked, spec)
    weights = shifted_weights(scores, shift, masked, spec)
    totals = scale_rows((state.totals,), decay)[0] + _thread_sums(weights)
    return Softmax(scale_rows(state.context, decay), weights, peak, totals)


@gluon.jit
def next_tile(
    state: Softmax, products: gl.tensor, place: Place, masked: gl.constexpr, plane: Plane, spec: gl.constexpr
) -> Softmax:
    """The context must hold all earlier tiles."""
    if masked:
        state = _with_raised_peaks(state, masked_scores(products, place, False, plane, spec), True, spec)
    else:
        weights = shifted_weights(products, state.peak, False, spec)
        sums = _thread_sums(weights)
        if _any_too_large(sums):
            state = _with_raised_peaks(state, products, False, spec)
        else:
            state = Softmax(state.context, weights, state.peak, state.totals + sums)
    return state


@gluon.jit
def after_dropout(state: Softmax, place: Place, plane: Plane, spec: gl.constexpr) -> Softmax:
    if spec.dropout:
        state = Softmax(
            state.context, drop_weights(state.weights, place, False, plane, spec), state.peak, state.totals
        )
    return state
