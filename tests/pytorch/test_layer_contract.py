"""The fused layer behaves as the stock one in everything but speed."""

import copy
import functools
import io
import pickle
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from fusedlayers import BackendError, trace, use_backend
from fusedlayers_torch import FusedTransformerEncoderLayer
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    layer_inputs,
    patched,
    randomized,
    results,
    stock_layer,
)
from tests.support.cases import LayerCase
from tests.support.environment import ON_GPU, for_each
from tests.support.seeds import shifted

B, S, E, H = SMALL.batch, SMALL.length, SMALL.width, SMALL.heads


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


REFUSED = {
    "src_4d": ("src", {"src": zeros(1, B, S, E)}),
    "src_1d": ("src", {"src": zeros(E)}),
    "src_width": ("src", {"src": zeros(B, S, E + 1)}),
    "src_float16": ("src", {"src": zeros(B, S, E, dtype=torch.float16)}),
    "src_float64": ("src", {"src": zeros(B, S, E, dtype=torch.float64)}),
    "integer_mask": ("src_mask", {"src_mask": zeros(S, S, dtype=torch.int64)}),
    "integer_padding": ("src_key_padding_mask", {"src_key_padding_mask": zeros(B, S, dtype=torch.uint8)}),
    "float64_mask": ("src_mask", {"src_mask": zeros(S, S, dtype=torch.float64)}),
    "mask_per_sequence": ("src_mask", {"src_mask": zeros(B, S, S)}),
    "mask_leading_one": ("src_mask", {"src_mask": zeros(1, S, S)}),
    "mask_one_row": ("src_mask", {"src_mask": zeros(1, S)}),
    "mask_4d": ("src_mask", {"src_mask": zeros(B, H, S, S)}),
    "unbatched_mask": ("src_mask", {"src": zeros(S, E), "src_mask": zeros(H + 1, S, S)}),
    "padding_transposed": ("src_key_padding_mask", {"src_key_padding_mask": zeros(S, B)}),
    "padding_broadcast": ("src_key_padding_mask", {"src_key_padding_mask": zeros(1, S)}),
    "padding_1d": ("src_key_padding_mask", {"src_key_padding_mask": zeros(S)}),
    "causal_without_mask": ("is_causal", {"is_causal": True}),
    "causal_none": ("is_causal", {"is_causal": None}),
}
if ON_GPU:
    REFUSED["src_on_cpu"] = ("src", {"src": torch.zeros(B, S, E)})
    REFUSED["mask_on_cpu"] = ("src_mask", {"src_mask": torch.zeros(S, S)})


class ErrorTest(TorchTest):
    @for_each(**REFUSED)
    def test_refuses_as_stock_does(self, variant):
        argument, inputs = variant[0], {"src": zeros(B, S, E)} | variant[1]
        for norm_first in (False, True):
            stock = stock_layer(SMALL._replace(norm_first=norm_first))
            with self.assertRaises((AssertionError, RuntimeError, TypeError)) as refusal:
                stock(**inputs)
            for backend in ("triton", "portable"):
                with (
                    use_backend(backend),
                    trace() as calls,
                    self.assertRaisesRegex(type(refusal.exception), argument),
                ):
                    patched(stock)(**inputs)
                self.assertEqual(calls, [])

    def test_constructor_errors(self):
        for error, arguments in (
            (AssertionError, (10, 3)),
            (ValueError, (8, 2, 16, 1.5)),
            (RuntimeError, (8, 2, 16, 0.1, "swish")),
        ):
            for kind in (nn.TransformerEncoderLayer, FusedTransformerEncoderLayer):
                self.assertRaises(error, kind, *arguments)

    def test_a_misshapen_parameter_never_reaches_a_kernel(self):
        fused = patched(stock_layer())
        fused.norm1.weight = nn.Parameter(zeros(E - 1))
        with (
            use_backend("triton"),
            self.assertRaisesRegex(RuntimeError, r"norm1.weight has shape \[31\], expected \[32\]"),
        ):
            fused(zeros(B, S, E))

    @for_each(
        float64=(lambda: stock_layer().double(), "the kernels take"),
        wide_head=(lambda: stock_layer(LayerCase(heads=1, head_size=264)), "head size"),
        activation=(lambda: nn.TransformerEncoderLayer(E, H, 8, 0.0, F.mish, device=DEVICE), "activation"),
    )
    def test_what_no_kernel_covers(self, variant):
        stock = variant[0]()
        src = torch.randn_like(stock.linear1.weight[:3].expand(2, 3, -1))
        with use_backend("triton"), self.assertRaisesRegex(BackendError, variant[1]):
            patched(stock)(src)
        with use_backend("triton", "portable"), trace() as calls:
            torch.testing.assert_close(patched(stock)(src), stock(src))
        self.assertTrue(any(call.backend == "portable" and variant[1] in call.reason for call in calls))
        torch.testing.assert_close(patched(stock)(src), stock(src))

    def test_auto_uses_triton_only_on_a_gpu(self):
        with use_backend("auto"), trace() as calls:
            patched(stock_layer())(**layer_inputs())
        backend = "triton" if ON_GPU else "portable"
        self.assertEqual([call[:2] for call in calls], [("attention", backend), ("mlp", backend)])


class StateTest(TorchTest):
    def test_same_seed_same_weights_and_strict_loading_both_ways(self):
        for bias in (True, False):
            layers = []
            for kind in (nn.TransformerEncoderLayer, FusedTransformerEncoderLayer):
                torch.manual_seed(shifted(5))
                layers.append(kind(E, H, 24, bias=bias))
            stock, fused = layers
            self.assertEqual(list(fused.state_dict()), list(stock.state_dict()))
            torch.testing.assert_close(fused.state_dict(), stock.state_dict(), atol=0, rtol=0)
            fused.load_state_dict(randomized(stock).state_dict(), strict=True)
            stock.load_state_dict(randomized(fused, 1).state_dict(), strict=True)
            torch.testing.assert_close(fused.state_dict(), stock.state_dict(), atol=0, rtol=0)

    def test_a_saved_state_dict_does_not_mention_the_library(self):
        file = io.BytesIO()
        torch.save(patched(stock_layer()).state_dict(), file)
        self.assertNotIn(b"fusedlayers", file.getvalue())

    @for_each(deepcopy=copy.deepcopy, pickle=lambda layer: pickle.loads(pickle.dumps(layer)))
    def test_copies(self, clone):
        stock = stock_layer()
        self.assert_matches_stock(stock, layer_inputs(), fused=clone(patched(stock)))

    def test_meta_device_then_assign(self):
        fused = FusedTransformerEncoderLayer(E, H, SMALL.ffn, 0.0, "gelu", batch_first=True, device="meta")
        with self.on_triton(["portable"] * 2):
            self.assertEqual(fused(torch.empty(B, S, E, device="meta")).shape, (B, S, E))
        stock = stock_layer()
        fused.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
        self.assert_matches_stock(stock, layer_inputs(), fused=fused)

    def test_skip_init(self):
        fused = nn.utils.skip_init(FusedTransformerEncoderLayer, E, H)
        self.assertEqual(
            (type(fused), fused.linear1.weight.device.type), (FusedTransformerEncoderLayer, "cpu")
        )

    def test_weights_are_read_at_each_call(self):
        stock = stock_layer()
        fused = patched(stock)
        with self.on_triton():
            fused(**layer_inputs())
        self.assert_matches_stock(randomized(stock, 7), layer_inputs(), fused=randomized(fused, 7))


class Doubled(nn.Module):
    def forward(self, values):
        return 2 * values


class LowRankAdapter(nn.Module):
    """Exposes the base weight, as PEFT's wrappers do."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.update = randomized(
            nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))
        )

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.update(x)


def doubling_hook(module, inputs, output):
    return (2 * output[0], output[1]) if isinstance(output, tuple) else 2 * output


ATTENTION_CHANGED, MLP_CHANGED, UNCHANGED = ["portable", "triton"], ["triton", "portable"], ["triton"] * 2
CHANGES = {
    "adapter": (lambda layer: setattr(layer, "linear1", LowRankAdapter(layer.linear1)), MLP_CHANGED),
    "rms_norm": (lambda layer: setattr(layer, "norm1", nn.RMSNorm(E)), UNCHANGED),
    "other_norm": (lambda layer: setattr(layer, "norm1", nn.Tanh()), ATTENTION_CHANGED),
    "attention_hook": (lambda layer: layer.self_attn.register_forward_hook(doubling_hook), ATTENTION_CHANGED),
    "dropout_hook": (lambda layer: layer.dropout.register_forward_hook(doubling_hook), MLP_CHANGED),
    "backward_hook": (
        lambda layer: layer.norm2.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
        MLP_CHANGED,
    ),
    "parametrization": (
        lambda layer: parametrize.register_parametrization(layer.self_attn.out_proj, "weight", Doubled()),
        ATTENTION_CHANGED,
    ),
    "pruning": (lambda layer: prune.l1_unstructured(layer.linear2, "weight", 0.5), MLP_CHANGED),
    "replaced_forward": (lambda layer: setattr(layer.dropout1, "forward", torch.neg), ATTENTION_CHANGED),
    "overridden_block": (lambda layer: setattr(layer, "_ff_block", torch.sin), MLP_CHANGED),
    "zero_attention": (lambda layer: setattr(layer.self_attn, "add_zero_attn", True), ATTENTION_CHANGED),
    "reassigned_activation": (
        lambda layer: setattr(layer, "activation", functools.partial(F.gelu, approximate="tanh")),
        UNCHANGED,
    ),
    "norm_without_weights": (lambda layer: setattr(layer, "norm2", nn.LayerNorm(E, 0.1, False)), UNCHANGED),
    "layer_hook": (lambda layer: layer.register_forward_hook(doubling_hook), UNCHANGED),
}


class ChangedChildTest(TorchTest):
    @for_each(**CHANGES)
    def test_is_called_while_the_other_block_stays_fused(self, variant):
        change, expected = variant
        stock, inputs = stock_layer(), layer_inputs(SMALL._replace(padding="right"))
        fused = patched(stock).eval()
        for layer in (stock, fused):
            change(layer)
            layer.to(DEVICE)
        with self.on_triton(expected):
            ours = results(fused, inputs)
        torch.testing.assert_close(ours, results(stock, inputs), atol=5e-5, rtol=1e-5)
        with self.on_triton(expected), torch.no_grad():
            torch.testing.assert_close(fused(**inputs), stock(**inputs))

    def test_dynamic_quantisation(self):
        stock, src = stock_layer().cpu(), layer_inputs()["src"].cpu()
        with warnings.catch_warnings(action="ignore"):
            stock, fused = (
                torch.ao.quantization.quantize_dynamic(layer, {nn.Linear})
                for layer in (stock, patched(stock))
            )
        with torch.no_grad():
            torch.testing.assert_close(fused.eval()(src), stock.train()(src))
