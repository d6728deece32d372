"""The MLP block, plain or gated, as one kernel. Its hidden values never leave SBUF."""

# ruff: noqa: E711

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from fusedlayers.backends.nki.kernels.linear import as_columns, project, project_to_psum
from fusedlayers.backends.nki.kernels.norm import normalize
from fusedlayers.backends.nki.kernels.tiles import (
    BANK,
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

FULL_GROUP_WIDTH = 4096  # a full group's hidden values then take 64 KiB of each partition in fp32


def _function(activation: str) -> Any:
    if activation == "relu":
        return nl.relu
    if activation == "gelu":
        return nl.gelu
    if activation == "gelu_tanh":
        return nl.gelu_apprx_tanh
    assert activation == "silu", "unknown activation"
    return nl.silu


def _activated(columns: list[Tile], weight: Hbm, bias: Hbm, first: int, op: Any, dtype: Any) -> list[Tile]:
    """Up to 512 features of `op(x @ weight + bias)` from `first` on, as columns."""
    blocks = []
    feature = first
    for sums in project_to_psum(columns, weight[:, first : min(first + BANK, weight.shape[1])], True):
        offsets = None
        if bias != None:
            offsets = load(bias.reshape((bias.shape[0], 1))[feature : feature + PARTITIONS, :], nl.float32)
        block = in_sbuf(sums.shape, dtype)
        nisa.activation(dst=block, op=op, data=sums, bias=offsets)
        blocks.append(block)
        feature += PARTITIONS
    return blocks


def _hidden(columns: list[Tile], up: Hbm, up_bias: Hbm, gate: Hbm, gate_bias: Hbm, op: Any) -> list[Tile]:
    """As columns, which is how the output projection takes it."""
    hidden = []
    for first in range(0, up.shape[1], BANK):
        if gate == None:
            hidden.extend(_activated(columns, up, up_bias, first, op, up.dtype))
        else:
            gates = _activated(columns, gate, gate_bias, first, op, nl.float32)
            values = _activated(columns, up, up_bias, first, nl.copy, nl.float32)
            for index in range(len(gates)):
                block = in_sbuf(gates[index].shape, up.dtype)
                nisa.tensor_tensor(dst=block, data1=gates[index], data2=values[index], op=nl.multiply)
                hidden.append(block)
    return hidden


@nki.jit
def mlp(
    x: Hbm,
    up: Hbm,
    up_bias: Hbm,
    gate: Hbm,
    gate_bias: Hbm,
    down: Hbm,
    down_bias: Hbm,
    activation: str,
    norm_weight: Hbm,
    norm_bias: Hbm,
    eps: float,
    rms: bool,
    norm_first: bool,
) -> Hbm:
    """`x` is [rows, width], with any number of rows. Without a `gate`, the activation applies to `up`."""
    out = new_result(x.shape, x.dtype)
    for group in own_groups(x.shape[0], GROUP if up.shape[1] <= FULL_GROUP_WIDTH else GROUP // 2):
        start, stop = group
        tiles = load_rows(x, start, stop)
        if norm_first:
            normalize(tiles, norm_weight, norm_bias, eps, rms)
        hidden = _hidden(as_columns(tiles, up.dtype), up, up_bias, gate, gate_bias, _function(activation))
        tiles = project(hidden, down, down_bias)
        add_rows(tiles, x, start)
        if not norm_first:
            normalize(tiles, norm_weight, norm_bias, eps, rms)
        store_rows(out, start, tiles)
    return out
