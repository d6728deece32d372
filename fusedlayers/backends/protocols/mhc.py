"""Manifold-constrained hyper-connections: each token's mixing weights, and the passes over its streams."""

from typing import NamedTuple, Protocol

from fusedlayers.runtime.planner import Planner, Slot


class Streams(NamedTuple):
    """The shape of mHC's residual streams."""

    tokens: int
    n: int
    width: int

    @property
    def weights(self) -> int:
        """A token's mixing weights: n for the layer's input, n for its output, then an n by n matrix."""
        return self.n * (self.n + 2)


class Mixing(NamedTuple):
    """How a token's projection becomes its mixing weights."""

    bias: Slot
    alphas: tuple[Slot | None, ...]  # pre, post, res
    fixed_alphas: tuple[float, ...]  # used where `alphas` has None
    repeat: int
    eps: float
    tileops: bool  # the convention, if not DeepSeek's
    norm_eps: float  # added to the mean square, or with `tileops` to its root


class MhcKernels(Protocol):
    """`weights` is fp32 [tokens, streams.weights]. Its columns for `h_post` are neither written nor read."""

    def project_streams(self, plan: Planner, streams: Streams, x: Slot, phi: Slot) -> Slot:
        """Partial sums [parts, tokens, weights + 1] of `x @ phi` and, in the last column, of `x * x`."""

    def mixing_weights(
        self,
        plan: Planner,
        streams: Streams,
        mixing: Mixing,
        partials: Slot,
        weights: Slot,
        h_post: Slot,
        projected: Slot,
    ) -> None:
        """From the partial sums of `project_streams`, fill `weights` and `h_post`.

        `projected` [tokens, weights + 1] receives `x @ phi` over the norm, and last the root in that norm.
        """

    def mix_streams(
        self, plan: Planner, streams: Streams, x: Slot, weights: Slot, x_res: Slot | None, x_layer: Slot
    ) -> None:
        """Fill `x_res` with the mixed streams, and `x_layer` with the sublayer's input."""

    def add_to_streams(
        self,
        plan: Planner,
        streams: Streams,
        x_res: Slot,
        layer_out: Slot,
        h_post: Slot,
        weights: Slot | None,
        out: Slot,
    ) -> None:
        """`out[i] = x_res[i] + h_post[i] * layer_out`. With `weights`, `x_res` is first mixed by them."""

    def add_to_streams_backward(
        self,
        plan: Planner,
        streams: Streams,
        grad_out: Slot,
        layer_out: Slot,
        h_post: Slot,
        grad_layer_out: Slot | None,
        grad_h_post: Slot | None,
    ) -> None:
        """Fill the last two. The gradient of `x_res` is `grad_out` itself."""

    def mixing_weights_gradient(
        self, plan: Planner, streams: Streams, x: Slot, grad_res: Slot, grad_layer: Slot
    ) -> Slot:
        """The gradient of the `weights` that `mix_streams` read."""

    def mixing_weights_backward(
        self,
        plan: Planner,
        streams: Streams,
        mixing: Mixing,
        projected: Slot,
        grad_weights: Slot,
        grad_h_post: Slot,
        wanted: list[bool],
    ) -> tuple[Slot, list[Slot | None]]:
        """The gradient of `x @ phi`, with a last column that times `x` is the gradient through the norm.

        Also returns partial sums for those of the bias and the three alphas that are `wanted`.
        """

    def streams_gradient(
        self,
        plan: Planner,
        streams: Streams,
        x: Slot,
        phi: Slot,
        weights: Slot,
        grad_res: Slot,
        grad_layer: Slot,
        grad_projected: Slot,
    ) -> Slot:
        """The gradient of `x`, through the mixing, the projection and the norm."""

    def phi_gradient(self, plan: Planner, streams: Streams, x: Slot, grad_projected: Slot) -> Slot:
        """Partial sums [parts, n * width, weights] of `x.T @ grad_projected[:, :-1]`."""
