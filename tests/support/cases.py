"""Layer configurations, masks and kernel routes that both frameworks' suites use."""

import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np

from fusedlayers.ops.program import release_plans
from fusedlayers.runtime import layout
from fusedlayers.runtime.host import Chip
from tests.support.environment import DTYPES, ON_GPU
from tests.support.seeds import rng

POISON = 0x7FFF7FFF  # far out of range as an index, and NaN as any float


class LayerCase(NamedTuple):
    batch: int = 2
    length: int = 37
    heads: int = 2
    head_size: int = 16
    ffn: int = 72
    activation: str = "gelu"
    norm_first: bool = False
    batch_first: bool = True
    bias: bool = True
    padding: str = ""  # a pattern of `hidden_keys`; with a "float_" prefix, as 0 and -inf; or "bias"
    mask: str = ""  # "causal", or "bool" or "float", with "_per_head" for one for each head
    route: str = ""

    @property
    def width(self):
        return self.heads * self.head_size


LAYER_CASES = {
    "plain": LayerCase(),
    "relu_pre_norm": LayerCase(activation="relu", norm_first=True),
    "tanh_gelu_sequence_first": LayerCase(
        activation="gelu_tanh", batch_first=False, batch=3, padding="right"
    ),
    "silu_without_biases": LayerCase(activation="silu", bias=False),
    "one_token": LayerCase(batch=1, length=1),
    "head_1": LayerCase(heads=5, head_size=1, ffn=1, length=9),
    "head_4": LayerCase(heads=3, head_size=4, ffn=31, mask="float_per_head"),
    "head_40": LayerCase(heads=1, head_size=40, length=70, padding="holes"),
    "head_128": LayerCase(batch=1, heads=1, head_size=128, length=70, route="hopper"),
    "head_200": LayerCase(batch=1, heads=1, head_size=200, mask="causal"),
    "head_256": LayerCase(batch=1, heads=1, head_size=256, padding="left"),
    "causal": LayerCase(batch=1, length=150, mask="causal", route="hopper"),
    "causal_left_padding": LayerCase(mask="causal", padding="left", length=70, heads=1),
    "long_right_padding": LayerCase(length=200, heads=1, head_size=64, padding="float_right", route="hopper"),
    "long_left_padding": LayerCase(batch=3, length=192, heads=1, padding="left"),
    "empty_sequence": LayerCase(batch=3, padding="empty_sequence"),
    "last_column_padded": LayerCase(padding="last_column"),
    "boolean_mask": LayerCase(mask="bool", length=72),
    "boolean_mask_per_head": LayerCase(mask="bool_per_head", padding="holes", batch_first=False),
    "learned_mask": LayerCase(mask="float", length=80),
    "learned_masks_together": LayerCase(mask="float", padding="bias", length=70, norm_first=True),
    "learned_key_bias": LayerCase(padding="bias", length=70),
    "hopper_products": LayerCase(length=90, ffn=264, route="hopper"),
    "hopper_unaligned_products": LayerCase(head_size=9, ffn=45, route="hopper"),
    "without_hopper": LayerCase(length=90, ffn=300, route="generic", norm_first=True),
}
if ON_GPU:
    LAYER_CASES |= {
        "base": LayerCase(8, 512, 12, 64, 3072),
        "base_padded": LayerCase(
            8, 509, 12, 64, 3072, padding="float_right", norm_first=True, batch_first=False
        ),
        "base_without_hopper": LayerCase(4, 512, 12, 64, 3072, mask="causal", route="generic"),
        "long": LayerCase(1, 4096, 4, 64, 1024),
        "minilm": LayerCase(16, 197, 12, 32, 1536, activation="relu", padding="holes"),
        "one_short_sequence": LayerCase(1, 100, 12, 64, 3072),
        "through_blas": LayerCase(20, 500, 16, 64, 1024, activation="silu"),
        "wide": LayerCase(2, 130, 40, 128, 1000, mask="causal"),
    }


def in_each_dtype(cases):
    return {f"{name}_{dtype}": (case, dtype) for name, case in cases.items() for dtype in DTYPES}


def hidden_keys(pattern, batch, length, generator):
    """[batch, length], True at padding."""
    lengths = np.linspace(length, max(1, length // 3), batch).astype(int)
    hidden = np.arange(length) >= lengths[:, None]
    if pattern == "left":
        hidden = hidden[:, ::-1].copy()
    elif pattern == "holes":
        hidden = generator.random((batch, length)) < 0.4
    elif pattern == "empty_sequence":
        hidden[1] = True
    elif pattern == "last_column":
        hidden[:, -1] = True
    else:
        assert pattern == "right", pattern
    return hidden


def case_masks(case):
    """The key mask [batch, length] and the full mask, boolean with True for hidden, or additive."""
    generator = rng(1)
    padding = mask = None
    if case.padding == "bias":
        padding = generator.normal(size=(case.batch, case.length))
    elif case.padding:
        padding = hidden_keys(case.padding.removeprefix("float_"), case.batch, case.length, generator)
        if case.padding.startswith("float_"):
            padding = np.where(padding, -np.inf, 0.0)
    shape = (case.batch, case.heads) * case.mask.endswith("per_head") + (case.length, case.length)
    if case.mask == "causal":
        mask = np.triu(np.ones(shape, bool), 1)
    elif case.mask.startswith("bool"):
        mask = generator.random(shape) < 0.5
        mask[..., 3, :] = True  # a query with no visible key
    elif case.mask:
        mask = generator.normal(size=shape)
    return padding, mask


def random_parameter(name, shape, fan_in, generator):
    """Distinct values everywhere, at a scale that keeps activations near 1."""
    if len(shape) > 1:
        return generator.normal(size=shape) / np.sqrt(fan_in)
    is_scale = "norm" in name.lower() and name.endswith("weight")
    return is_scale + 0.3 * generator.normal(size=shape)


def widest_gaps(values):
    """For each column, the midpoint of the widest gap among the middle half of its values."""
    ordered = np.sort(values, 0)[len(values) // 4 : len(values) - len(values) // 4]
    below = np.diff(ordered, axis=0).argmax(0)[None]
    return (np.take_along_axis(ordered, below, 0) + np.take_along_axis(ordered, below + 1, 0))[0] / 2


@contextlib.contextmanager
def fresh_plans():
    """No plan crosses into or out of the context."""
    release_plans()
    try:
        yield
    finally:
        release_plans()


@contextlib.contextmanager
def separate_buffers():
    """Every buffer is an allocation of its own, so that no kernel can stray into a neighbour unseen."""
    with mock.patch.object(layout, "SHARES_MEMORY", False), fresh_plans():
        yield


@contextlib.contextmanager
def kernel_route(route):
    """Send small tensors the way that large ones go on Hopper ("hopper") or elsewhere ("generic")."""
    if not route:
        yield
        return
    from fusedlayers.backends.triton.matmul import linear

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(linear, "SMALL_PRODUCT", 0))
        if route == "generic" or not ON_GPU:
            stack.enter_context(mock.patch.object(Chip, "is_hopper", route == "hopper"))
        stack.enter_context(fresh_plans())
        yield
