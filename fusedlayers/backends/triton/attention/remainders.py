"""Keeps, in a byte for each value, what rounding the context to 16 bits loses.

Backward subtracts `context . gradient` from the gradient of each of a query's weights. Where tokens are
nearly alike the two almost cancel, and the context's rounding would swamp the gradients of Q and K.

A remainder is the difference between the fp32 bits before and after rounding, in 128ths of an ulp.
"""

import triton
import triton.language as tl

from fusedlayers.backends.triton.attention.parts import row_products
from fusedlayers.backends.triton.attention.planes import Plane, context_head, load_head


@triton.constexpr_function
def _dropped_bits(dtype: tl.dtype) -> int:
    return tl.float32.fp_mantissa_width - dtype.fp_mantissa_width - 7


@triton.jit
def remainders_of(context: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for part in tl.static_range(len(context)):
        rounded = context[part].to(dtype).to(tl.float32)
        lost = context[part].to(tl.int32, bitcast=True) - rounded.to(tl.int32, bitcast=True)
        lost >>= _dropped_bits(dtype)
        if dtype.is_fp16():  # outside its normal range, it loses more
            lost = tl.minimum(tl.maximum(lost, -64), 64)
        parts += (lost,)
    return parts


@triton.jit
def expected_gradients(
    context: tl.tensor,
    remainders: tl.tensor,
    grad: tl.tuple,
    query: tl.tensor,
    plane: Plane,
    spec: tl.constexpr,
) -> tl.tensor:
    """For each query of a block, the softmax-weighted mean of its weights' gradients."""
    out = load_head(context_head(context, plane, spec), query, spec.block_queries, plane, spec)
    if remainders is not None:
        lost = load_head(context_head(remainders, plane, spec), query, spec.block_queries, plane, spec)
        restored: tl.tuple = ()
        for part in tl.static_range(len(out)):
            bits = out[part].to(tl.float32).to(tl.int32, bitcast=True)
            bits += lost[part].to(tl.int32) << _dropped_bits(out[part].dtype)
            restored += (bits.to(tl.float32, bitcast=True),)
        out = restored
    return row_products(out, grad)
