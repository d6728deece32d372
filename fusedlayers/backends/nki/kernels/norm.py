"""LayerNorm and RMSNorm on tiles, and the kernel for a norm outside a block."""

# ruff: noqa: E711

import nki
import nki.isa as nisa
import nki.language as nl

from fusedlayers.backends.nki.kernels.tiles import (
    GROUP,
    Hbm,
    Tile,
    add_rows,
    apply_vector,
    in_sbuf,
    load_rows,
    new_result,
    own_groups,
    store_rows,
)


def normalize(tiles: list[Tile], weight: Hbm, bias: Hbm, eps: float, rms: bool) -> None:
    for tile in tiles:
        if not rms:
            _center(tile)
        _scale_to_unit_rms(tile, eps)
    apply_vector(tiles, nl.multiply, weight)
    apply_vector(tiles, nl.add, bias)


def _center(tile: Tile) -> None:
    rows, width = tile.shape
    mean = in_sbuf((rows, 1), nl.float32)
    nisa.tensor_reduce(dst=mean, op=nl.add, data=tile, axis=(1,))
    nisa.tensor_scalar(dst=mean, data=mean, op0=nl.multiply, operand0=1.0 / width)
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.subtract, operand0=mean)


def _scale_to_unit_rms(tile: Tile, eps: float) -> None:
    rows, width = tile.shape
    factor = in_sbuf((rows, 1), nl.float32)
    nisa.activation(
        dst=in_sbuf(tile.shape, nl.float32),
        op=nl.square,
        data=tile,
        reduce_op=nl.add,
        reduce_res=factor,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )
    nisa.tensor_scalar(
        dst=factor, data=factor, op0=nl.multiply, operand0=1.0 / width, op1=nl.add, operand1=eps
    )
    # GpSimd's rsqrt is more precise than the activation of that name.
    nisa.tensor_scalar(dst=factor, data=factor, op0=nl.rsqrt, operand0=0.0, engine=nisa.engine.gpsimd)
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=factor)


@nki.jit
def residual_norm(x: Hbm, bias: Hbm, residual: Hbm, norm_weight: Hbm, norm_bias: Hbm, eps: float) -> Hbm:
    """`layer_norm(x + bias + residual)` for [rows, width]. Without those two addends it is the plain norm."""
    out = new_result(x.shape, x.dtype)
    for group in own_groups(x.shape[0], GROUP):
        start, stop = group
        tiles = load_rows(x, start, stop)
        apply_vector(tiles, nl.add, bias)
        if residual != None:
            add_rows(tiles, residual, start)
        normalize(tiles, norm_weight, norm_bias, eps, False)
        store_rows(out, start, tiles)
    return out
