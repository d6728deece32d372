"""The dtypes that Paddle's own ops would use. Under AMP a `PyLayer` gets its inputs uncast."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from paddle import Tensor
from paddle.base.framework import _dygraph_tracer

from fusedlayers.runtime.host import FLOAT_DTYPES
from fusedlayers_paddle.host import DTYPE_NAMES


def kept_in_float32(op: str) -> bool:
    _, black_list = _dygraph_tracer()._get_amp_op_list()
    return op in black_list


def block_dtypes(x: Tensor, norm_first: bool) -> tuple[str, str]:
    """Names of the products' dtype and of the result's."""
    name = DTYPE_NAMES.get(x.dtype, "")
    if not paddle.is_autocast_enabled() or name not in FLOAT_DTYPES:
        return name, name
    compute = "float32" if kept_in_float32("matmul_v2") else paddle.get_autocast_dtype()
    ends_in_float32_norm = not norm_first and kept_in_float32("layer_norm")  # as at level O1
    return compute, "float32" if ends_in_float32_norm or name != compute else name


@contextmanager
def autocast_off() -> Iterator[None]:
    """`auto_cast(False)` without its rebuilding of the op lists. Ops choose their dtypes themselves."""
    tracer = _dygraph_tracer()
    if tracer is None:  # a static graph is being built
        yield
        return
    level, tracer._amp_level = tracer._amp_level, paddle.base.core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level
