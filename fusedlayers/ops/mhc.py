"""The two halves of a manifold-constrained hyper-connection (arXiv 2512.24880), around a sublayer."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from fusedlayers.backends.protocols.mhc import MhcKernels, Mixing, Streams
from fusedlayers.backends.protocols.norm import SumKernels
from fusedlayers.ops.op import Grads, Layout, NothingSaved, Op, rows_obstacle
from fusedlayers.ops.shapes import require_forward_shapes, require_shape
from fusedlayers.runtime.host import Tensor
from fusedlayers.runtime.planner import Slot

STREAM_COUNTS = range(2, 9)
NORM_EPS = {"deepseek": 1e-6, "tileops": 1e-4}  # by convention
ALPHAS = ("alpha_pre", "alpha_post", "alpha_res")


class _Kernels(MhcKernels, SumKernels, Protocol):
    pass


class MhcPreOptions(NamedTuple):
    compute_dtype: str
    n: int
    repeat: int
    eps: float
    convention: str
    # Used where the input of the same name is None.
    alpha_pre: float
    alpha_post: float
    alpha_res: float
    # If not, the first result is the mixing weights, for `MhcPost` to apply. That has no backward.
    mixes: bool = True


class MhcPreInputs(NamedTuple):
    x: Tensor  # [..., n, width] or [..., n * width]
    phi: Tensor  # [n * width, 2n + n * n]
    b: Tensor
    alpha_pre: Tensor | None
    alpha_post: Tensor | None
    alpha_res: Tensor | None


class MhcPreSaved(NamedTuple):
    weights: Tensor
    projected: Tensor


def _obstacle(dtype: str, n: int, layer_shape: Sequence[int]) -> str | None:
    if not STREAM_COUNTS[0] <= n <= STREAM_COUNTS[-1]:
        return f"the kernels take {STREAM_COUNTS[0]} to {STREAM_COUNTS[-1]} streams"
    return rows_obstacle(dtype, layer_shape)


def _layer_shape(inputs: MhcPreInputs, n: int) -> tuple[int, ...]:
    shape, depth = tuple(inputs.x.shape), inputs.phi.shape[0]
    return (*shape[: -1 if shape[-1] == depth else -2], depth // n)


def _require_streams(op: Op, name: str, slot: Slot | None, layer_shape: Sequence[int], n: int) -> None:
    *leading, width = layer_shape
    require_shape(op, name, slot, (*leading, n, width), (*leading, n * width))


class MhcPre(Op):
    """Returns the mixed streams, the sublayer's input, and the weights for its output."""

    name = "mhc_pre"
    Options = MhcPreOptions
    Inputs = MhcPreInputs
    Saved = MhcPreSaved
    results = 3
    kernels: _Kernels

    @classmethod
    def obstacle(cls, options: MhcPreOptions, inputs: MhcPreInputs) -> str | None:
        return _obstacle(options.compute_dtype, options.n, _layer_shape(inputs, options.n))

    @property
    def _streams(self) -> Streams:
        *leading, width = _layer_shape(self.inputs, self.options.n)
        return Streams(math.prod(leading), self.options.n, width)

    def check(self) -> None:
        inputs, streams = self.inputs, self._streams
        _require_streams(self, "x", inputs.x, _layer_shape(inputs, streams.n), streams.n)
        require_shape(self, "phi", inputs.phi, (streams.n * streams.width, streams.weights))
        require_shape(self, "b", inputs.b, (streams.weights,))
        for name in ALPHAS:
            require_shape(self, name, getattr(inputs, name), (), (1,))

    @property
    def _mixing(self) -> Mixing:
        _, _, repeat, eps, convention, *fixed, _ = self.options
        learned = tuple(self.inputs[-3:])
        return Mixing(
            self.inputs.b, learned, tuple(fixed), repeat, eps, convention == "tileops", NORM_EPS[convention]
        )

    def layouts(self) -> list[Layout | None]:
        x, streams, float32 = self.inputs.x, self._streams, self.plan.float32
        layer_shape = _layer_shape(self.inputs, streams.n)
        weights = (streams.tokens, streams.weights), float32
        return [
            (tuple(x.shape), x.dtype) if self.options.mixes else weights,
            (layer_shape, x.dtype),
            ((*layer_shape[:-1], streams.n), float32),
            weights,
            ((streams.tokens, streams.weights + 1), float32),
        ]

    def forward(self, keep: bool) -> tuple[tuple[Slot, ...], MhcPreSaved | None]:
        kernels, plan, x, streams = self.kernels, self.plan, self.inputs.x, self._streams
        partials = kernels.project_streams(plan, streams, x, self.inputs.phi)
        x_res, x_layer, h_post, weights, projected = self.allocate(True)
        if not self.options.mixes:
            x_res, weights = None, x_res
        kernels.mixing_weights(plan, streams, self._mixing, partials, weights, h_post, projected)
        kernels.mix_streams(plan, streams, x, weights, x_res, x_layer)
        return (x_res or weights, x_layer, h_post), MhcPreSaved(weights, projected) if keep else None

    def backward(self, grad_out: tuple[Slot, ...], saved: MhcPreSaved, wanted: Collection[str]) -> Grads:
        self.check()
        require_forward_shapes(self, grad_out, saved)
        kernels, plan, inputs, streams = self.kernels, self.plan, self.inputs, self._streams
        grad_res, grad_layer, grad_h_post = grad_out
        grad_weights = kernels.mixing_weights_gradient(plan, streams, inputs.x, grad_res, grad_layer)
        small = ("b", *ALPHAS)
        grad_projected, sums = kernels.mixing_weights_backward(
            plan,
            streams,
            self._mixing,
            saved.projected,
            grad_weights,
            grad_h_post,
            [name in wanted for name in small],
        )
        grads: Grads = {}
        if "x" in wanted:
            grads["x"] = kernels.streams_gradient(
                plan, streams, inputs.x, inputs.phi, saved.weights, grad_res, grad_layer, grad_projected
            )
        partials = dict(zip(small, sums, strict=True))
        partials["phi"] = (
            kernels.phi_gradient(plan, streams, inputs.x, grad_projected) if "phi" in wanted else None
        )
        for name, parts in partials.items():
            if parts is not None:
                grads[name] = kernels.sum_partials(plan, parts, getattr(inputs, name))
        return grads


class MhcPostOptions(NamedTuple):
    compute_dtype: str


class MhcPostInputs(NamedTuple):
    x: Tensor  # the mixed streams
    layer_out: Tensor  # [..., width]
    h_post: Tensor  # [..., n]
    weights: Tensor | None = None  # if given, `x` is still to be mixed by them


class MhcPost(Op):
    """Adds the sublayer's output to each mixed stream, by its weight."""

    name = "mhc_post"
    Options = MhcPostOptions
    Inputs = MhcPostInputs
    Saved = NothingSaved
    kernels: MhcKernels

    @classmethod
    def obstacle(cls, options: MhcPostOptions, inputs: MhcPostInputs) -> str | None:
        return _obstacle(options.compute_dtype, inputs.h_post.shape[-1], inputs.layer_out.shape)

    @property
    def _streams(self) -> Streams:
        *leading, width = self.inputs.layer_out.shape
        return Streams(math.prod(leading), self.inputs.h_post.shape[-1], width)

    def _check(self, name: str, whole: Slot) -> None:
        """`whole` holds all streams: it is `x`, or in backward the result's gradient."""
        inputs, streams = self.inputs, self._streams
        _require_streams(self, name, whole, inputs.layer_out.shape, streams.n)
        require_shape(self, "h_post", inputs.h_post, (*inputs.layer_out.shape[:-1], streams.n))
        require_shape(self, "weights", inputs.weights, (streams.tokens, streams.weights))

    def check(self) -> None:
        self._check("x_res", self.inputs.x)

    def layouts(self) -> list[Layout | None]:
        return [(tuple(self.inputs.x.shape), self.inputs.x.dtype)]

    def forward(self, keep: bool) -> tuple[Slot, Any]:
        (out,) = self.allocate(keep)
        x, layer_out, h_post, weights = self.inputs
        self.kernels.add_to_streams(self.plan, self._streams, x, layer_out, h_post, weights, out)
        return out, ()

    def backward(self, grad_out: Slot, saved: Any, wanted: Collection[str]) -> Grads:
        self._check("the result's gradient", grad_out)
        _, layer_out, h_post, _ = self.inputs
        grads: Grads = {
            name: self.plan.empty(like.shape, like.dtype) if name in wanted else None
            for name, like in (("layer_out", layer_out), ("h_post", h_post))
        }
        if any(grads.values()):
            self.kernels.add_to_streams_backward(
                self.plan, self._streams, grad_out, layer_out, h_post, grads["layer_out"], grads["h_post"]
            )
        return grads | {"x": grad_out}
