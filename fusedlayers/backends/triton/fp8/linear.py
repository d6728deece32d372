"""Picks the tiles of products with E4M3 operands.

The tiles depend on the chip and the weight, never on the row count, so a row's bits do not either.
"""

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.fp8 import Fp8Rows, Fp8Weight
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.triton.matmul.epilogue import Epilogue, Scales
from fusedlayers.backends.triton.matmul.linear import gluon_kernel
from fusedlayers.backends.triton.matmul.product import ProductTiles, product
from fusedlayers.runtime.host import FP8, Chip, DType
from fusedlayers.runtime.planner import Planner, Slot

_OLDEST_ARCH = 89

_WITHOUT_TMA = ProductTiles(128, 128, 64, warps=8, stages=4)
_HOPPER = ProductTiles(128, 128, 128, warps=4, stages=3, slices=4, resident=2)
_GLUON = ProductTiles(128, 128, 128, warps=4, stages=5, slices=2, resident=1)
_GLUON_ACTIVATED = _GLUON._replace(stages=6)  # an E4M3 result leaves shared memory for one more
_GLUON_ADDING = _GLUON._replace(stages=4, slices=4)


def fp8_refusal(chip: Chip) -> str | None:
    if chip.vendor == "cpu" or (chip.vendor == "cuda" and int(chip.arch) >= _OLDEST_ARCH):
        return None
    return f"the FP8 kernels need an NVIDIA GPU of sm_{_OLDEST_ARCH} or later, such as an L4 or an H100"


def _tiles(plan: Planner, epilogue: Epilogue) -> ProductTiles:
    if not plan.chip.is_hopper:
        return _WITHOUT_TMA
    if kernel := gluon_kernel():
        tiles = _GLUON_ACTIVATED if epilogue.activation else _GLUON_ADDING if epilogue.addend else _GLUON
        return tiles._replace(kernel=kernel)
    return _HOPPER


def _product(plan: Planner, rows: Rows, x: Fp8Rows, weight: Fp8Weight, dtype: DType, rest: Epilogue) -> Slot:
    scales = Scales(x.scales, weight.scales, x.bound or weight.bound, dtype)
    epilogue = rest._replace(bias=weight.bias, scales=scales)
    return product(plan, _tiles(plan, epilogue), rows, x.values, weight.values, True, epilogue)[0]


def fp8_linear(
    plan: Planner, rows: Rows, x: Fp8Rows, weight: Fp8Weight, dtype: DType, addend: Slot | None = None
) -> Slot:
    return _product(plan, rows, x, weight, dtype, Epilogue(addend=addend))


def fp8_activated_linear(
    plan: Planner, rows: Rows, x: Fp8Rows, weight: Fp8Weight, activation: Activation
) -> Fp8Rows:
    values = _product(plan, rows, x, weight, plan.dtypes[FP8], Epilogue(activation=activation))
    return Fp8Rows(values, bound=weight.bound)
