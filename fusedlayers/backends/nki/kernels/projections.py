"""The attention block's first and last kernels, which work on tokens as rows."""

# ruff: noqa: E711

import math

import nki
import nki.isa as nisa
import nki.language as nl

from fusedlayers.backends.nki.kernels.linear import as_columns, project
from fusedlayers.backends.nki.kernels.norm import normalize
from fusedlayers.backends.nki.kernels.tiles import (
    GROUP,
    PARTITIONS,
    Hbm,
    Tile,
    add_rows,
    in_sbuf,
    load,
    load_rows,
    new_result,
    own_groups,
    store_rows,
)


def _table_for_each_head(table: Hbm, row: int, heads: int) -> Tile:
    """A table of one sequence serves them all. Lengths are multiples of 128, so no tile spans two."""
    first = row % table.shape[0]
    tile = load(table[first : first + PARTITIONS, :], nl.float32)
    return tile.reshape((PARTITIONS, 1, table.shape[1])).broadcast(1, heads)


def _rotate(tiles: list[Tile], cos: Hbm, sin: Hbm, start: int) -> None:
    """Each feature pairs with the one half a head away, and the tables' halves are equal."""
    size = cos.shape[1]
    heads, half = tiles[0].shape[1] // size, size // 2
    row = start
    for tile in tiles:
        values = tile.reshape((PARTITIONS, heads, size))
        crossed = in_sbuf(values.shape, nl.float32)
        nisa.tensor_tensor(
            dst=crossed, data1=values, data2=_table_for_each_head(sin, row, heads), op=nl.multiply
        )
        nisa.tensor_tensor(
            dst=values, data1=values, data2=_table_for_each_head(cos, row, heads), op=nl.multiply
        )
        low, high = values[:, :, 0:half], values[:, :, half:size]
        nisa.tensor_tensor(dst=low, data1=low, data2=crossed[:, :, half:size], op=nl.subtract)
        nisa.tensor_tensor(dst=high, data1=high, data2=crossed[:, :, 0:half], op=nl.add)
        row += PARTITIONS


@nki.jit
def project_qkv(
    x: Hbm,
    q_weight: Hbm,
    q_bias: Hbm,
    k_weight: Hbm,
    k_bias: Hbm,
    v_weight: Hbm,
    v_bias: Hbm,
    cos: Hbm,
    sin: Hbm,
    heads: int,
    norm_weight: Hbm,
    norm_bias: Hbm,
    eps: float,
    rms: bool,
    norm_first: bool,
) -> tuple[Hbm, Hbm, Hbm]:
    """Q, K and V, each [rows, width]. Q has the softmax's scale, applied before it is rounded.

    The rotary tables are [rows or length, head size].
    """
    q = new_result(x.shape, q_weight.dtype)
    k = new_result(x.shape, q_weight.dtype)
    v = new_result(x.shape, q_weight.dtype)
    scale = 1.0 / math.sqrt(x.shape[1] // heads)
    for group in own_groups(x.shape[0], GROUP):
        start, stop = group
        tiles = load_rows(x, start, stop)
        if norm_first:
            normalize(tiles, norm_weight, norm_bias, eps, rms)
        columns = as_columns(tiles, q_weight.dtype)
        store_rows(v, start, project(columns, v_weight, v_bias))

        keys = project(columns, k_weight, k_bias)
        if cos != None:
            _rotate(keys, cos, sin, start)
        store_rows(k, start, keys)

        queries = project(columns, q_weight, q_bias)
        if cos != None:
            _rotate(queries, cos, sin, start)
        for tile in queries:
            nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=scale)
        store_rows(q, start, queries)
    return q, k, v


@nki.jit
def project_context(
    x: Hbm,
    context: Hbm,
    weight: Hbm,
    bias: Hbm,
    norm_weight: Hbm,
    norm_bias: Hbm,
    eps: float,
    rms: bool,
    norm_first: bool,
) -> Hbm:
    """`x + context @ weight + bias`, and then the norm unless it came first."""
    out = new_result(x.shape, x.dtype)
    for group in own_groups(x.shape[0], GROUP):
        start, stop = group
        tiles = project(as_columns(load_rows(context, start, stop), weight.dtype), weight, bias)
        add_rows(tiles, x, start)
        if not norm_first:
            normalize(tiles, norm_weight, norm_bias, eps, rms)
        store_rows(out, start, tiles)
    return out
