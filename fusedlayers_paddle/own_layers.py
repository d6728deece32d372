"""Layer classes that stand alone, in Paddle: PaddleClas's ViT block, and those that users register."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from fusedlayers.adapter.own_layers import RUNNER, OwnLayers, Runner
from fusedlayers.adapter.verification import Bench
from fusedlayers.encoder.families import Attention, Branch, Family, Mlp
from fusedlayers_paddle import compat
from fusedlayers_paddle.framework import PADDLE
from fusedlayers_paddle.kinds import KINDS

_DROP_PATH = Branch(drop_path="drop_path")
PADDLECLAS = Family(
    "PaddleClas's ViT",
    "ppcls.arch.backbone.model_zoo.vision_transformer",
    "Block",
    "",
    "",
    Attention(
        module="attn",
        head_size="",
        heads="num_heads",
        weights_dropout="attn.attn_drop",
        projections=("attn.qkv",),
        out="attn.proj",
        dropout="attn.proj_drop",
        norm="norm1",
        scale="scale",
        branch=_DROP_PATH,
    ),
    Mlp(
        projections=("mlp.fc1",),
        activation="mlp.act",
        inner_dropout="mlp.drop",
        out="mlp.fc2",
        dropout="mlp.drop",
        norm="norm2",
        branch=_DROP_PATH,
    ),
    norm_first=True,
)
# A clone and the installed package give the same file two names.
_FAMILIES = PADDLECLAS, PADDLECLAS._replace(module=f"paddleclas.{PADDLECLAS.module}")
_KINDS = KINDS._replace(
    activations=(
        *KINDS.activations,
        (nn.ReLU, "relu"),
        (nn.GELU, "gelu"),
        (nn.Silu, "silu"),
        (nn.Swish, "silu"),
    ),
    activation_modules=True,
    identities=(*KINDS.identities, *(f"{family.module}.Identity" for family in _FAMILIES)),
)


@compat.untranslated
def _run(layer: nn.Layer, args: tuple, kwargs: dict[str, Any]) -> Any:
    return getattr(type(layer), RUNNER).run(layer, args, kwargs)


def _members(runner: Runner) -> dict[str, Any]:
    def forward(self: nn.Layer, *args: Any, **kwargs: Any) -> Any:
        return _run(self, args, kwargs)

    return {"forward": forward}


def _new_fused(stock: type) -> nn.Layer:
    return OWN_LAYERS.classes.new(stock)


OWN_LAYERS = OwnLayers(PADDLE, _KINDS, _FAMILIES, _members, _new_fused)


class PaddleBench(Bench):
    framework, kinds = PADDLE, _KINDS

    def copy(self, layer: nn.Layer) -> nn.Layer:
        # Under `LazyGuard`, the layer's own have no values to copy.
        fresh = {id(one): nn.Parameter(self.tensor(np.ones(one.shape))) for one in layer.parameters()}
        twin = copy.deepcopy(layer, fresh)
        twin.to(device="cpu", dtype="float64")
        for sublayer in twin.sublayers(True):
            for name in KINDS.hooks:
                getattr(sublayer, name).clear()
        for parameter in twin.parameters():
            parameter.stop_gradient = True
        return twin

    @contextlib.contextmanager
    def keeping_generator(self) -> Iterator[None]:
        state = paddle.get_rng_state("cpu")
        try:
            yield
        finally:
            paddle.set_rng_state(state, "cpu")

    def tensor(self, values: np.ndarray) -> Tensor:
        return paddle.to_tensor(values, place="cpu")

    def assign(self, parameter: Tensor, values: np.ndarray) -> None:
        parameter.set_value(np.asarray(values))

    def gradients(self, loss: Callable[[], Tensor], leaves: Sequence[Tensor]) -> list[np.ndarray]:
        try:
            for leaf in leaves:
                leaf.stop_gradient = False
            with paddle.enable_grad():
                grads = paddle.grad(loss(), list(leaves), allow_unused=True)
        finally:
            for leaf in leaves:
                leaf.stop_gradient = True
        pairs = zip(leaves, grads, strict=True)
        return [np.zeros(leaf.shape) if grad is None else grad.numpy() for leaf, grad in pairs]


verify = PaddleBench().verify
