"""Projections: decides for each between our product kernel and BLAS with a second kernel.

Each comparison of a row count splits the sizes that one plan serves, so all of a layer's products compare
it with the same few limits.
"""

from typing import NamedTuple

import triton

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.triton import interpreter
from fusedlayers.backends.triton.launch import Kernel
from fusedlayers.backends.triton.matmul.activation import activation_backward, activation_forward
from fusedlayers.backends.triton.matmul.epilogue import Epilogue
from fusedlayers.backends.triton.matmul.product import ProductTiles, product
from fusedlayers.backends.triton.matmul.resizing import resized
from fusedlayers.backends.triton.matmul.weight_gradient import GradientTiles, product_over_rows
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot
from fusedlayers.runtime.sizes import example_of

# Up to this many multiply-adds a product takes less GPU time than BLAS takes host time.
SMALL_PRODUCT = 2**31
# Beyond this many, BLAS is up to 2% faster on Hopper, and the GPU is busy enough to hide its host time.
MEDIUM_PRODUCT = 3 * 2**34
_GLUON_VERSIONS = (3, 6), (3, 8), (3, 9)
_TINY_ROWS, _LARGE_WEIGHT = 256, 2**19
_FEW_ROWS = 2048  # beyond this, a weight's gradient needs its sum split among programs

_SMALL = ProductTiles(64, 64, 64, warps=4, stages=3)
_TINY = ProductTiles(64, 32, 128, warps=4, stages=4)  # for a few rows and a large weight, to occupy the chip
_FLOAT32 = ProductTiles(64, 64, 32, warps=4, stages=2)
_WITHOUT_TMA = ProductTiles(128, 128, 32, warps=4, stages=3)
_NARROW = ProductTiles(128, 64, 32, warps=4, stages=3, slices=2)  # leaves registers for a second matrix
# Measured on an H100. With a long epilogue, two programs on a multiprocessor take turns at the tensor cores.
_HOPPER_WIDE = ProductTiles(128, 256, 64, warps=8, stages=4, slices=4, resident=1)
_HOPPER_PAIRED = ProductTiles(128, 128, 64, warps=4, stages=3, slices=4, resident=2)

_SMALL_GRADIENT = GradientTiles(64, 64, stages=3)
_FLOAT32_GRADIENT = GradientTiles(64, 32, stages=2, resident=2)
_GRADIENT_WITHOUT_TMA = GradientTiles(128, 32, stages=3, resident=2)
_HOPPER_GRADIENT = GradientTiles(128, 64, stages=6, resident=1, tma=True)


class _Limits(NamedTuple):
    """The most rows of a small and of a medium product."""

    small: int
    medium: int


def _limits(*sides: int) -> _Limits:
    """A layer's weights all count as an MLP's, four times as long as the layer is wide."""
    width, length = sorted(sides)
    size = max(1, width * (4 * width if length <= 8 * width else length))  # a vocabulary is longer
    small = SMALL_PRODUCT // size
    if size >= _LARGE_WEIGHT:  # it has `_TINY_ROWS` for a limit too, so two close ones become one
        small = min(small, _FEW_ROWS)
    return _Limits(small, MEDIUM_PRODUCT // size)


def gluon_kernel() -> Kernel | None:
    """Gluon's interface is experimental, so it serves only the versions that it has been compiled with."""
    if interpreter.ENABLED or tuple(map(int, triton.__version__.split(".")[:2])) not in _GLUON_VERSIONS:
        return None
    from fusedlayers.backends.triton.matmul.product_hopper import hopper_product_kernel

    return hopper_product_kernel


def _suits_tma(plan: Planner, *matrices: Slot | None) -> bool:
    suited = all(matrix.aligned and matrix.shape[-1] % 8 == 0 for matrix in matrices if matrix)
    return plan.chip.is_hopper and suited


def _rows_to_tile(rows: Rows) -> int:
    return rows.total if rows.tiled_for is None else rows.tiled_for


def _allows_blas(plan: Planner, rows: Rows, dtype: DType) -> bool:
    if rows.tiled_for is not None or rows.live:
        return False
    # BLAS would break a plan's CUDA graph, and choose its kernel anew for each count of packed rows.
    return not (rows.packed and plan.chip.is_hopper and dtype != plan.float32)


def suits_gluon(plan: Planner, rows: Rows, x: Slot, weight: Slot, addend: Slot) -> bool:
    """Whether a product is one for the Gluon kernels, where BLAS is no rival."""
    tiles = product_tiles(plan, rows, x, weight, Epilogue(addend=addend), only_ours=True)
    return bool(tiles and tiles.kernel)


def product_tiles(
    plan: Planner, rows: Rows, x: Slot, weight: Slot, epilogue: Epilogue, *, only_ours: bool = False
) -> ProductTiles | None:
    """Our kernel's tiles, or None where BLAS is the better choice."""
    allows_blas = not only_ours and _allows_blas(plan, rows, x.dtype)
    if x.dtype == plan.float32:
        return None if allows_blas else _FLOAT32
    first, second = weight.shape
    count, limits = _rows_to_tile(rows), _limits(first, second)
    if count <= limits.small:
        few_tiles = plan.chip.is_hopper and first * second >= _LARGE_WEIGHT and count <= _TINY_ROWS
        return _TINY if few_tiles else _SMALL
    has_side = epilogue.side_in or epilogue.want_side
    if not _suits_tma(plan, x, weight, epilogue.side_in) or first % 8:
        return None if allows_blas else _NARROW if has_side else _WITHOUT_TMA

    addend = epilogue.addend
    gluon = None if addend and addend.dtype != x.dtype else gluon_kernel()
    if allows_blas and not epilogue.activation and not (gluon and count <= limits.medium):
        return None
    if gluon:
        stages = 4 if has_side else 5  # what shared memory the epilogue leaves
        return _HOPPER_PAIRED._replace(stages=stages, resident=1, kernel=gluon)
    if epilogue.activation or count <= limits.medium:  # smaller tiles also occupy more of the chip
        return _HOPPER_PAIRED
    return _HOPPER_WIDE._replace(stages=3) if addend else _HOPPER_WIDE


def _gradient_tiles(plan: Planner, rows: Rows, left: Slot, right: Slot) -> GradientTiles | None:
    allows_blas = _allows_blas(plan, rows, left.dtype)
    if left.dtype == plan.float32:
        return None if allows_blas else _FLOAT32_GRADIENT
    count, limits = _rows_to_tile(rows), _limits(left.shape[-1], right.shape[-1])
    if count <= min(limits.small, _FEW_ROWS) or not example_of(rows.total):  # TMA takes no empty matrix
        return _SMALL_GRADIENT
    if not _suits_tma(plan, left, right):
        return None if allows_blas else _GRADIENT_WITHOUT_TMA
    return _HOPPER_GRADIENT if not allows_blas or count <= limits.medium else None


def linear(
    plan: Planner, rows: Rows, x: Slot, weight: Slot, transposed: bool, bias: Slot | None = None
) -> Slot:
    epilogue = Epilogue(bias)
    if tiles := product_tiles(plan, rows, x, weight, epilogue):
        return product(plan, tiles, rows, x, weight, transposed, epilogue)[0]
    return plan.matmul(x, weight, transposed, bias and resized(plan, bias, bias.shape, x.dtype))


def linear_added_to(
    plan: Planner, rows: Rows, total: Slot, x: Slot, weight: Slot, transposed: bool, bias: Slot | None = None
) -> Slot:
    epilogue = Epilogue(bias, total)
    if tiles := product_tiles(plan, rows, x, weight, epilogue):
        return product(plan, tiles, rows, x, weight, transposed, epilogue)[0]
    return plan.matmul_add(total, x, weight, transposed, bias and resized(plan, bias, bias.shape, x.dtype))


def weight_gradient(plan: Planner, rows: Rows, left: Slot, right: Slot, dtype: DType) -> Slot:
    if tiles := _gradient_tiles(plan, rows, left, right):
        return product_over_rows(plan, tiles, rows, left, right, dtype)
    return plan.matmul_over_rows(left, right, dtype)


def activated_linear(
    plan: Planner,
    rows: Rows,
    x: Slot,
    weight: Slot,
    transposed: bool,
    bias: Slot | None,
    activation: Activation,
    keep: bool,
) -> tuple[Slot, Slot | None]:
    epilogue = Epilogue(bias, activation=activation, want_side=keep)
    if not activation.gated and (tiles := product_tiles(plan, rows, x, weight, epilogue)):
        return product(plan, tiles, rows, x, weight, transposed, epilogue)[:2]
    projected = linear(plan, rows, x, weight, transposed, bias)
    return activation_forward(plan, rows, projected, activation), projected if keep else None


def activated_linear_backward(
    plan: Planner,
    rows: Rows,
    grad: Slot,
    weight: Slot,
    transposed: bool,
    projected: Slot,
    activation: Activation,
    want_hidden: bool,
    want_partials: bool,
) -> tuple[Slot, Slot | None, Slot | None]:
    epilogue = Epilogue(
        activation=activation, projected=projected, want_side=want_hidden, want_partials=want_partials
    )
    if not activation.gated and (tiles := product_tiles(plan, rows, grad, weight, epilogue)):
        return product(plan, tiles, rows, grad, weight, transposed, epilogue)
    grad_hidden = linear(plan, rows, grad, weight, transposed)
    return activation_backward(plan, rows, grad_hidden, projected, activation, want_hidden, want_partials)
