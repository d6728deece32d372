"""Projections: decides for each between our product kernel and BLAS with a second kernel."""

import triton

from fusedlayers.backends.arguments import Activation, Rows
from fusedlayers.backends.triton import interpreter
from fusedlayers.backends.triton.launch import Kernel, cdiv
from fusedlayers.backends.triton.matmul.activation import activation_backward, activation_forward
from fusedlayers.backends.triton.matmul.product import ProductTiles, product
from fusedlayers.backends.triton.matmul.resizing import resized
from fusedlayers.backends.triton.matmul.weight_gradient import product_over_rows
from fusedlayers.runtime.host import DType
from fusedlayers.runtime.planner import Planner, Slot

# Up to this many multiply-adds a product takes less GPU time than BLAS takes host time.
SMALL_PRODUCT = 2**31
MEDIUM_LAYER = 2**33  # tokens times the width squared
_FEW_ROWS = 2048  # beyond this, a weight's gradient needs its sum split among programs

_SMALL = ProductTiles(64, 64, 64, warps=4, stages=3)
_TINY = ProductTiles(64, 32, 128, warps=4, stages=4)  # for a few rows and a large weight, to occupy the chip
_FLOAT32 = ProductTiles(64, 64, 32, warps=4, stages=2)
_WITHOUT_TMA = ProductTiles(128, 128, 32, warps=4, stages=3)
# Measured on an H100. With a long epilogue, two programs on a multiprocessor take turns at the tensor cores.
_HOPPER = {
    "plain": ProductTiles(128, 256, 64, warps=8, stages=4, slices=4, resident=1),
    "added": ProductTiles(128, 256, 64, warps=8, stages=3, slices=4, resident=1),
    "added in fp32": ProductTiles(128, 256, 64, warps=8, stages=3, slices=4, resident=1),
    "forward": ProductTiles(128, 128, 64, warps=4, stages=3, slices=4, resident=2),
    "keeping": ProductTiles(128, 128, 64, warps=4, stages=3, slices=4, resident=2),
    "backward": ProductTiles(128, 128, 64, warps=4, stages=3, slices=4, resident=2),
}
# The ring of the Gluon kernel takes what shared memory its epilogue leaves.
_GLUON_STAGES = {"plain": 5, "added": 4, "forward": 5, "keeping": 4, "backward": 4}


def _gluon_kernel() -> Kernel | None:
    """Gluon's interface is experimental, so it serves only the versions that it has been compiled with."""
    if interpreter.ENABLED or tuple(map(int, triton.__version__.split(".")[:2])) not in ((3, 6), (3, 9)):
        return None
    from fusedlayers.backends.triton.matmul.product_hopper import hopper_product_kernel

    return hopper_product_kernel


def _suits_tma(plan: Planner, *matrices: Slot) -> bool:
    return plan.chip.is_hopper and all(matrix.aligned and matrix.shape[-1] % 8 == 0 for matrix in matrices)


def _is_medium(rows: int, first: int, second: int) -> bool:
    """Whether a layer this size trains at the host's pace. On Hopper, BLAS saves 2% of the GPU's time."""
    return rows * min(first, second) ** 2 <= MEDIUM_LAYER


def _tiles(plan: Planner, rows: Rows, x: Slot, weight: Slot, epilogue: str) -> ProductTiles | None:
    """Our kernel's tiles, or None where BLAS is the better choice."""
    if x.dtype == plan.float32:
        return _FLOAT32 if rows.padded else None
    first, second = weight.shape
    if (rows.padded or rows.actual) * first * second <= SMALL_PRODUCT:
        few_tiles = (rows.padded or rows.actual) <= 256 and first * second >= 2**19
        return _TINY if few_tiles and plan.chip.is_hopper else _SMALL
    suits_tma = _suits_tma(plan, x, weight) and first % 8 == 0
    gluon_kernel = _gluon_kernel() if suits_tma and epilogue in _GLUON_STAGES else None
    spares_the_host = rows.packed or (gluon_kernel and _is_medium(rows.actual, first, second))
    if not spares_the_host and epilogue in ("plain", "added", "added in fp32"):
        return None
    if gluon_kernel:
        return ProductTiles(128, 128, 64, 4, _GLUON_STAGES[epilogue], 4, resident=1, kernel=gluon_kernel)
    if suits_tma:
        tiles = _HOPPER[epilogue]
        columns = first * second // x.shape[-1]
        real_rows = rows.padded // 2 if rows.padded else rows.actual  # a guess, which keeps tiles fixed
        if cdiv(real_rows, tiles.rows) * cdiv(columns, tiles.columns) < plan.chip.multiprocessors:
            return _HOPPER["forward"]  # smaller tiles, to occupy more of the chip
        return tiles
    return _WITHOUT_TMA if rows.padded else None


def linear(
    plan: Planner, rows: Rows, x: Slot, weight: Slot, transposed: bool, bias: Slot | None = None
) -> Slot:
    """`x @ weight + bias`, or with `weight.T`."""
    tiles = _tiles(plan, rows, x, weight, "plain")
    if tiles:
        return product(plan, tiles, rows, x, weight, transposed, bias)
    return plan.matmul(x, weight, transposed, bias and resized(plan, bias, bias.shape, x.dtype))


def linear_added_to(plan: Planner, rows: Rows, total: Slot, x: Slot, weight: Slot, transposed: bool) -> Slot:
    """`total + x @ weight`, in the shape and dtype of `total`, which may be overwritten."""
    tiles = _tiles(plan, rows, x, weight, "added" if total.dtype == x.dtype else "added in fp32")
    if tiles:
        return product(plan, tiles, rows, x, weight, transposed, addend=total)
    return plan.matmul_add(total, x, weight, transposed)


def weight_gradient(plan: Planner, rows: int, left: Slot, right: Slot, dtype: DType) -> Slot:
    """`left.T @ right`."""
    sides = left.shape[-1], right.shape[-1]
    small = rows <= _FEW_ROWS and rows * sides[0] * sides[1] <= SMALL_PRODUCT
    if left.dtype != plan.float32 and (small or (_is_medium(rows, *sides) and _suits_tma(plan, left, right))):
        return product_over_rows(plan, rows, left, right, dtype, tma=not small)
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
    """`dropout(activation(projected))`, and with `keep` also `projected = x @ weight + bias`."""
    tiles = None if activation.gated else _tiles(plan, rows, x, weight, "keeping" if keep else "forward")
    if tiles is None:
        whole = linear(plan, rows, x, weight, transposed, bias)
        return activation_forward(plan, rows.actual, whole, activation, rows.live), whole
    projected = plan.empty((rows.actual, weight.shape[0 if transposed else 1]), x.dtype) if keep else None
    return product(plan, tiles, rows, x, weight, transposed, bias, activation, projected), projected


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
    """Carry `grad @ weight` back through dropout and the activation.

    Returns the gradient of `projected`, the activation's recomputed output, and column partial sums.
    """
    width = weight.shape[0 if transposed else 1]
    hidden = plan.empty((rows.actual, width), grad.dtype) if want_hidden else None
    tiles = None if activation.gated else _tiles(plan, rows, grad, weight, "backward")
    if tiles is None:
        grad_hidden = linear(plan, rows, grad, weight, transposed)
        grad, partials = activation_backward(
            plan, rows.actual, grad_hidden, projected, activation, hidden, want_partials
        )
    else:
        partials = plan.empty((cdiv(rows.actual, tiles.rows), width), plan.float32) if want_partials else None
        grad = product(
            plan,
            tiles,
            rows,
            grad,
            weight,
            transposed,
            None,
            activation,
            projected,
            True,
            hidden,
            partials,
        )
    return grad, hidden, partials
