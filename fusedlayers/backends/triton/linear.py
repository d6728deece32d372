"""Projections: decides for each between our product kernel and BLAS with a second kernel."""

from fusedlayers.backends.arguments import Activation, Rows
from fusedlayers.backends.triton.activation import activation_backward, activation_forward
from fusedlayers.backends.triton.launch import cdiv
from fusedlayers.backends.triton.product import ProductTiles, product
from fusedlayers.host import Host, Tensor

# Up to this many multiply-adds a product takes less GPU time than BLAS takes host time.
SMALL_PRODUCT = 2**31

_SMALL = ProductTiles(64, 64, 64, warps=4, stages=3)
_FLOAT32 = ProductTiles(64, 64, 32, warps=4, stages=2)
_WITHOUT_TMA = ProductTiles(128, 128, 32, warps=4, stages=3)
# Measured on an H100. With a long epilogue, two programs on a multiprocessor take turns at the tensor cores.
_HOPPER = {
    "plain": ProductTiles(128, 256, 64, warps=8, stages=4, slices=4, resident=1),
    "forward": ProductTiles(128, 128, 64, warps=4, stages=3, slices=4, resident=2),
    "backward": ProductTiles(128, 128, 64, warps=4, stages=3, slices=4, resident=2),
}


def _tiles(host: Host, rows: Rows, x: Tensor, weight: Tensor, epilogue: str) -> ProductTiles | None:
    """Our kernel's tiles, or None where BLAS is the better choice."""
    if x.dtype == host.float32:
        return _FLOAT32 if rows.padded else None
    first, second = weight.shape
    if (rows.padded or rows.count) * first * second <= SMALL_PRODUCT:
        return _SMALL
    if not rows.padded and epilogue == "plain":
        return None
    suits_tma = (first | second) % 8 == 0 and (x.data_ptr() | weight.data_ptr()) % 16 == 0
    if host.chip.is_hopper and suits_tma:
        return _HOPPER[epilogue]
    return _WITHOUT_TMA if rows.padded else None


def linear(
    host: Host, rows: Rows, x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None = None
) -> Tensor:
    """`x @ weight + bias`, or with `weight.T`."""
    tiles = _tiles(host, rows, x, weight, "plain")
    if tiles:
        return product(host, tiles, rows.count, x, weight, transposed, bias)
    if bias is not None and bias.dtype != x.dtype:
        bias = host.cast(bias, x.dtype)
    return host.matmul(x, weight, transposed, bias)


def activated_linear(
    host: Host,
    rows: Rows,
    x: Tensor,
    weight: Tensor,
    transposed: bool,
    bias: Tensor | None,
    activation: Activation,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """`dropout(activation(projected))`, and with `keep` also `projected = x @ weight + bias`."""
    tiles = None if activation.gated else _tiles(host, rows, x, weight, "forward")
    if tiles is None:
        projected = linear(host, rows, x, weight, transposed, bias)
        return activation_forward(host, rows.count, projected, activation), projected
    projected = host.empty((rows.count, weight.shape[0 if transposed else 1]), x.dtype) if keep else None
    return product(host, tiles, rows.count, x, weight, transposed, bias, activation, projected), projected


def activated_linear_backward(
    host: Host,
    rows: Rows,
    grad: Tensor,
    weight: Tensor,
    transposed: bool,
    projected: Tensor,
    activation: Activation,
    want_hidden: bool,
    want_partials: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Carry `grad @ weight` back through dropout and the activation.

    Returns the gradient of `projected`, the activation's recomputed output, and column partial sums.
    """
    width = weight.shape[0 if transposed else 1]
    hidden = host.empty((rows.count, width), grad.dtype) if want_hidden else None
    tiles = None if activation.gated else _tiles(host, rows, grad, weight, "backward")
    if tiles is None:
        grad_hidden = linear(host, rows, grad, weight, transposed)
        grad, partials = activation_backward(
            host, rows.count, grad_hidden, projected, activation, hidden, want_partials
        )
    else:
        partials = host.empty((cdiv(rows.count, tiles.rows), width), host.float32) if want_partials else None
        grad = product(
            host,
            tiles,
            rows.count,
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
