"""The gradient of mHC's streams, which adds what comes through the mixing, the projection and the norm."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.mhc import Streams
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import dot, dot_precision, load_tile
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _GradientSpec(Spec):
    n: int
    width: int
    weights: int
    block_weights: int
    precision: str
    keeps_phi: bool  # its tiles fit in shared memory together
    block_tokens: int = 128
    step_tokens: int = 16
    block_columns: int = 64


@triton.jit
def _phi_tile(
    phi: tl.tensor, j: tl.constexpr, column: tl.tensor, like: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[weights, columns] of stream `j`, in bf16 for a result in bf16 and otherwise in fp32."""
    start = phi + j * spec.width * spec.weights
    tile = load_tile(
        start, column, 0, spec.width, spec.weights, spec.weights, spec.block_columns, spec.block_weights
    )
    return tile.to(tl.bfloat16 if like.dtype.element_ty == tl.bfloat16 else tl.float32).T


@Kernel
def _streams_gradient_kernel(
    x: tl.tensor,
    phi: tl.tensor,
    weights: tl.tensor,
    grad_res: tl.tensor,
    grad_layer: tl.tensor,
    grad_projected: tl.tensor,
    grad_x: tl.tensor,
    tokens: tl.int32,
    spec: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (spec.width + spec.block_columns - 1) // spec.block_columns
    first, column = (
        tl.program_id(0) // tiles * spec.block_tokens,
        tl.program_id(0) % tiles * spec.block_columns,
    )
    kept: tl.tuple = ()
    if spec.keeps_phi:
        for j in tl.static_range(spec.n):
            kept += (_phi_tile(phi, j, column, grad_x, spec),)
    # Tiles are lists of runs of eight columns. In the product's shape, they would all be pulled through
    # shared memory into the tensor cores' layout.
    runs: tl.constexpr = spec.block_columns // 8
    run = tl.arange(0, spec.step_tokens * runs)[:, None]
    across = column + run % runs * 8 + tl.arange(0, 8)[None, :]

    for row in range(first, tl.minimum(first + spec.block_tokens, tokens), spec.step_tokens):
        token = (row + run // runs).to(tl.int64)
        mine, exists = weights + token * spec.weights, token < tokens
        offsets, inside = token * (spec.n * spec.width) + across, exists & (across < spec.width)
        projection = load_tile(
            grad_projected,
            row,
            0,
            tokens,
            spec.weights,
            spec.weights + 1,
            spec.step_tokens,
            spec.block_weights,
        )
        merged = tl.load(grad_layer + token * spec.width + across, inside).to(tl.float32)
        mixed: tl.tuple = ()
        streams: tl.tuple = ()
        for i in tl.static_range(spec.n):
            mixed += (tl.load(grad_res + offsets + i * spec.width, inside).to(tl.float32),)
            streams += (tl.load(x + offsets + i * spec.width, inside).to(tl.float32),)
        through_norm = tl.load(grad_projected + token * (spec.weights + 1) + spec.weights, exists)

        totals: tl.tuple = ()  # all loaded before the first store, which later loads would wait for
        for j in tl.static_range(spec.n):
            total = through_norm * streams[j] + tl.load(mine + j, exists) * merged
            for i in tl.static_range(spec.n):
                total += tl.load(mine + (2 + i) * spec.n + j, exists) * mixed[i]
            totals += (total,)
        for j in tl.static_range(spec.n):
            if spec.keeps_phi:
                factors = kept[j]
            else:
                factors = _phi_tile(phi, j, column, grad_x, spec)
            product = dot(projection, factors, None, spec).to(grad_x.dtype.element_ty)
            total = totals[j] + product.reshape(spec.step_tokens * runs, 8).to(tl.float32)
            tl.store(grad_x + offsets + j * spec.width, total.to(grad_x.dtype.element_ty), inside)


def streams_gradient(
    plan: Planner,
    streams: Streams,
    x: Slot,
    phi: Slot,
    weights: Slot,
    grad_res: Slot,
    grad_layer: Slot,
    grad_projected: Slot,
) -> Slot:
    tokens, n, width = streams
    precision = dot_precision(plan, x.dtype)
    if x.dtype == plan.dtypes["float16"] and plan.chip.vendor == "cuda":
        precision = "tf32"  # as fine as the result, with the range that a small gradient needs
    block_weights = max(16, next_power_of_2(streams.weights))
    warps = 8 if x.dtype == plan.float32 else 4
    spec = _GradientSpec(n, width, streams.weights, block_weights, precision, n <= 4, warps=warps)
    grad_x = plan.empty(x.shape, x.dtype)
    tensors = (x, phi, weights, grad_res, grad_layer, grad_projected, grad_x)
    programs = cdiv(tokens, spec.block_tokens) * cdiv(width, spec.block_columns)
    _streams_gradient_kernel.launch(plan, programs, tensors, (tokens,), spec)
    return grad_x
