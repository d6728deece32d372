"""The state of Paddle that decides how a call may run."""

import paddle
from paddle import Tensor

from fusedlayers.encoder.description import Precision
from fusedlayers.runtime.host import FLOAT_DTYPES
from fusedlayers_paddle import compat
from fusedlayers_paddle.host import DTYPE_NAMES

_OWN_DTYPES = Precision()


def static_graph() -> str | None:
    """Why this call has to be made of Paddle's own ops, whichever back end is named."""
    return None if paddle.in_dynamic_mode() else "a static graph is being built"


def precision(x: Tensor) -> Precision:
    """The dtypes that Paddle's own ops would use. Under AMP a `PyLayer` gets its inputs uncast."""
    if not paddle.is_autocast_enabled() or DTYPE_NAMES.get(x.dtype) not in FLOAT_DTYPES:
        return _OWN_DTYPES
    products = "float32" if compat.kept_in_float32("matmul_v2") else paddle.get_autocast_dtype()
    return Precision(products, compat.kept_in_float32("layer_norm"))  # level O1 lists the norm
