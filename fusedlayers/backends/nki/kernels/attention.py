"""Softmax attention, a head of one sequence at a time. SBUF holds 128 queries' scores for every key."""

# ruff: noqa: E711

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from fusedlayers.backends.nki.kernels.tiles import (
    BANK,
    PARTITIONS,
    Hbm,
    Tile,
    in_psum,
    in_sbuf,
    load,
    load_on_each_partition,
    new_result,
    own_share,
    transpose,
)

LARGEST_FLOAT = 3.4028234e38


def _transposable(dtype: Any) -> Any:
    """A transpose keeps its dtype, and Trainium 1 writes only fp32 to PSUM."""
    return nl.float32 if nisa.get_nc_version() == nisa.nc_version.gen2 else dtype


def _load_transposed(head: Hbm) -> Tile:
    """[length, head size] becomes [head size, length]."""
    length, size = head.shape
    columns = in_sbuf((size, length), head.dtype)
    for row in range(0, length, PARTITIONS):
        tile = load(head[row : row + PARTITIONS, :], _transposable(head.dtype))
        transpose(columns[:, row : row + PARTITIONS], tile)
    return columns


def _scores(queries: Tile, keys: Tile, key_bias: Tile) -> Tile:
    length = keys.shape[1]
    scores = in_sbuf((PARTITIONS, length), nl.float32)
    for first in range(0, length, BANK):
        last = min(first + BANK, length)
        products = in_psum((PARTITIONS, last - first), nl.float32)
        nisa.nc_matmul(dst=products, stationary=queries, moving=keys[:, first:last], accumulate=False)
        if key_bias == None:
            nisa.tensor_copy(dst=scores[:, first:last], src=products)
        else:
            nisa.tensor_tensor(
                dst=scores[:, first:last], data1=products, data2=key_bias[:, first:last], op=nl.add
            )
    return scores


def _softmax(scores: Tile, dtype: Any) -> tuple[Tile, Tile]:
    """The weights, and the column of factors that makes each row sum to one.

    A row whose scores are all -inf gets zero weights, not NaN: the two clamps change no other row,
    since any other has a finite maximum and a sum of at least one.
    """
    shift = in_sbuf((PARTITIONS, 1), nl.float32)
    nisa.tensor_reduce(dst=shift, op=nl.maximum, data=scores, axis=(1,), negate=True)
    nisa.tensor_scalar(dst=shift, data=shift, op0=nl.minimum, operand0=LARGEST_FLOAT)
    weights = in_sbuf(scores.shape, dtype)
    total = in_sbuf((PARTITIONS, 1), nl.float32)
    nisa.activation(
        dst=weights,
        op=nl.exp,
        data=scores,
        bias=shift,
        reduce_op=nl.add,
        reduce_res=total,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )
    nisa.tensor_scalar(dst=total, data=total, op0=nl.maximum, operand0=0.5)
    factor = in_sbuf((PARTITIONS, 1), nl.float32)
    nisa.reciprocal(dst=factor, data=total)
    return weights, factor


def _attend_head(out: Hbm, q: Hbm, k: Hbm, v: Hbm, key_bias: Tile) -> None:
    length, size = q.shape
    queries, keys = _load_transposed(q), _load_transposed(k)
    values = []
    for row in range(0, length, PARTITIONS):
        values.append(load(v[row : row + PARTITIONS, :], v.dtype))
    for row in range(0, length, PARTITIONS):
        scores = _scores(queries[:, row : row + PARTITIONS], keys, key_bias)
        weights, factor = _softmax(scores, _transposable(v.dtype))
        # All transposes come first, so that nothing interrupts the Tensor Engine's sum over the keys.
        by_key = []
        for key in range(0, length, PARTITIONS):
            block = in_sbuf((PARTITIONS, PARTITIONS), v.dtype)
            transpose(block, weights[:, key : key + PARTITIONS])
            by_key.append(block)
        sums = in_psum((PARTITIONS, size), nl.float32)
        for step in range(len(values)):
            nisa.nc_matmul(dst=sums, stationary=by_key[step], moving=values[step], accumulate=step > 0)
        context = in_sbuf((PARTITIONS, size), out.dtype)
        nisa.tensor_scalar(dst=context, data=sums, op0=nl.multiply, operand0=factor)
        nisa.dma_copy(dst=out[row : row + PARTITIONS, :], src=context)


@nki.jit
def attend(q: Hbm, k: Hbm, v: Hbm, key_bias: Hbm, length: int, heads: int) -> Hbm:
    """Q, which is already scaled, K and V are [batch * length, width]. `key_bias` is [batch or 1, length]."""
    out = new_result(q.shape, q.dtype)
    size = q.shape[1] // heads
    first, last = own_share(q.shape[0] // length * heads)
    bias = None
    for job in range(first, last):
        sequence, head = job // heads, job % heads
        if key_bias != None and (job == first or head == 0):
            row = sequence % key_bias.shape[0]
            bias = load_on_each_partition(key_bias[row : row + 1, :])
        top, bottom = sequence * length, (sequence + 1) * length
        left, right = head * size, (head + 1) * size
        _attend_head(
            out[top:bottom, left:right],
            q[top:bottom, left:right],
            k[top:bottom, left:right],
            v[top:bottom, left:right],
            bias,
        )
    return out
