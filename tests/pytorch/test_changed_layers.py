"""Whatever a user has done to a layer, its tensors or its class, the result is the stock one."""

import copy
import gc
import warnings
import weakref
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from fusedlayers import use_backend
from fusedlayers_torch import FusedTransformerEncoderLayer, explain, patch_model, unpatch_model
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import (
    DEVICE,
    TorchTest,
    layer_inputs,
    patched,
    random_tensor,
    stock_encoder,
    stock_layer,
)
from tests.support.cases import LayerCase
from tests.support.environment import for_each

CASE = LayerCase(3, 5, 1, 16, 24, padding="right")
ORIGINAL_ATTENTION, ORIGINAL_MLP = ["portable", "triton"], ["triton", "portable"]


def by_position(values):
    """A factor that tells sequences and positions apart, and fails for any other shape than the batch's."""
    return values * (1 + torch.arange(15.0, device=DEVICE).view(3, 5, 1) / 15)


class PositionalActivation(nn.Module):
    def forward(self, x):
        return by_position(x.tanh())


def hook(path):
    return lambda layer: layer.get_submodule(path).register_forward_hook(lambda *call: by_position(call[2]))


MLP_CHANGES = {
    "a_hooked_linear": hook("linear2"),
    "a_hooked_norm": hook("norm2"),
    "a_hooked_dropout": hook("dropout"),
    "a_replaced_linear": lambda layer: setattr(
        layer, "linear1", nn.Sequential(layer.linear1, PositionalActivation())
    ),
    "an_activation": lambda layer: setattr(layer, "activation", lambda x: by_position(x.tanh())),
}


class UserCodeTest(TorchTest):
    @for_each(**MLP_CHANGES)
    def test_the_padded_batch_reaches(self, change):
        stock = stock_encoder(CASE)
        change(stock.layers[0])
        fused, inputs = patched(stock, skip_padding=True), layer_inputs(CASE)
        expected = zeroing_padding(stock)(**inputs)
        for backends in (["portable"], ["triton", "portable"]):
            with use_backend(*backends):
                torch.testing.assert_close(fused(**inputs), expected, atol=2e-5, rtol=0)

    def test_a_hook_that_drops_sequences_between_layers(self):
        def first_two(layer, arguments, keywords):
            return (arguments[0][:2],), keywords | {"src_key_padding_mask": padding[:2]}

        fused, inputs = patched(stock_encoder(CASE), skip_padding=True), layer_inputs(CASE)
        fused.norm, padding = None, inputs["src_key_padding_mask"]
        handle = fused.layers[1].register_forward_pre_hook(lambda _, arguments: arguments[0][:2])
        with self.on_triton(), self.assertRaisesRegex(AssertionError, "src_key_padding_mask must have shape"):
            fused(**inputs)
        handle.remove()
        with self.on_triton():
            expected = fused(**inputs)[:2]
            fused.layers[1].register_forward_pre_hook(first_two, with_kwargs=True)
            torch.testing.assert_close(fused(**inputs), expected, atol=2e-5, rtol=0)


class UnusualSettingTest(TorchTest):
    @for_each(first=("norm1", ORIGINAL_ATTENTION), second=("norm2", ORIGINAL_MLP))
    def test_a_norm_over_two_axes(self, variant):
        stock = stock_layer(CASE)
        setattr(stock, variant[0], nn.LayerNorm((CASE.length, CASE.width), elementwise_affine=False))
        self.assert_matches_stock(stock, layer_inputs(CASE), expected=variant[1])

    @for_each(numpy=np.float32, an_integer=int, a_tensor=torch.tensor)
    def test_eps_as(self, kind):
        stock = stock_layer(CASE)
        stock.norm1.eps = kind(1.0)
        self.assert_matches_stock(stock, layer_inputs(CASE))

    @for_each(numpy=np.bool_, an_array=np.array)
    def test_a_flag_that_changes_after_a_call(self, kind):
        stock = stock_layer(CASE)
        stock.norm_first = kind(False)
        fused = patched(stock)
        self.assert_matches_stock(stock, layer_inputs(CASE), fused=fused)
        stock.norm_first = kind(True)
        if kind is np.array:
            fused.norm_first[()] = True
        else:
            fused.norm_first = kind(True)
        self.assert_matches_stock(stock, layer_inputs(CASE), fused=fused)

    @for_each(
        the_mlp=(nn.TransformerEncoderLayer, "_ff_block", ORIGINAL_MLP),
        the_attention=(nn.TransformerEncoderLayer, "_sa_block", ORIGINAL_ATTENTION),
        the_layer=(nn.TransformerEncoderLayer, "forward", ["portable"] * 2),
        a_linear=(nn.Linear, "forward", ["portable"] * 2),
        a_norm=(nn.LayerNorm, "forward", ["portable"] * 2),
    )
    def test_a_method_of_a_stock_class_replaced_after_a_call(self, variant):
        owner, name, expected = variant
        stock, original = stock_layer(CASE), getattr(owner, name)
        fused = patched(stock)
        self.assert_matches_stock(stock, layer_inputs(CASE), fused=fused)
        with mock.patch.object(owner, name, lambda *given, **named: original(*given, **named).tanh()):
            self.assert_matches_stock(stock, layer_inputs(CASE), fused=fused, expected=expected)

    def test_a_replaced_loop_of_the_stock_stack(self):
        def first_layer_only(stack, src, mask=None, src_key_padding_mask=None, is_causal=None):
            return stack.layers[0](src, mask, src_key_padding_mask)

        stock = stock_encoder(CASE)
        with mock.patch.object(nn.TransformerEncoder, "forward", first_layer_only), self.on_triton():
            out = patched(stock, skip_padding=True)(**layer_inputs(CASE))
            torch.testing.assert_close(out, zeroing_padding(stock)(**layer_inputs(CASE)), atol=2e-5, rtol=0)


class BackwardTest(TorchTest):
    def assert_same_gradient(self, compute, stock=None, **options):
        stock, found = stock or stock_layer(CASE), []
        for model in (patched(stock, **options), zeroing_padding(stock) if options else stock):
            x = layer_inputs(CASE)["src"]
            with use_backend("triton"):
                found.append(torch.autograd.grad((compute(model, x) * x.detach().cos()).sum(), x))
        torch.testing.assert_close(*found, atol=1e-4, rtol=0)

    @for_each(
        zeros_with_no_memory=torch.sgn,
        negated_lazily=lambda out: torch.complex(out.detach(), out).conj().imag,
        sparse=lambda out: (
            nn.functional.embedding(
                torch.arange(15, device=DEVICE).view(3, 5), out.flatten(0, 1), sparse=True
            ).detach()
            + out
        ),
        broadcast=lambda out: out.sum(1, keepdim=True).expand_as(out),
    )
    def test_a_gradient_that_is(self, after):
        self.assert_same_gradient(lambda model, x: after(model(x)))

    @for_each(layer=stock_layer, stack=stock_encoder)
    def test_the_input_changed_in_place_after_forward(self, build):
        def residual(model, x):
            hidden = 2 * x
            hidden += model(hidden)
            return hidden

        self.assert_same_gradient(residual, build(CASE))

    @for_each(padded={}, packed={"skip_padding": True})
    def test_masks_refilled_before_backward(self, options):
        def twice(model, x):
            padding = layer_inputs(CASE)["src_key_padding_mask"]
            mask = torch.eye(CASE.length, dtype=torch.bool, device=DEVICE).roll(1, 1)
            first = model(x, mask, padding).clone()
            if options:  # the reference's hook keeps its mask
                padding = padding.clone()
            return first + model(x, mask.copy_(mask.T.clone()), padding.copy_(padding.flip(0)))

        self.assert_same_gradient(twice, **options)

    @for_each(first="linear1", last="linear2", attention="self_attn.out_proj")
    def test_a_bias_changed_before_backward(self, path):
        def changing(model, x):
            out = model(x)
            with torch.no_grad():
                model.get_submodule(path).bias.add_(1)
            return out

        self.assert_same_gradient(changing)

    def test_a_weight_whose_memory_was_freed_never_reaches_a_kernel(self):
        fused, inputs = patched(stock_layer(CASE)), layer_inputs(CASE)
        with self.on_triton():
            out = fused(**inputs)
            fused.linear1.weight.untyped_storage().resize_(0)
            self.assertRaisesRegex(RuntimeError, "linear1.weight has no memory", out.sum().backward)
            self.assertRaisesRegex(RuntimeError, "linear1.weight has no memory", fused, **inputs)

    def test_a_weight_resized_before_backward_never_reaches_a_kernel(self):
        fused = patched(stock_layer(CASE))
        with self.on_triton():
            out = fused(**layer_inputs(CASE))
        fused.linear1.weight.data = random_tensor(2, CASE.width)
        self.assertRaisesRegex(RuntimeError, "backward needs linear1.weight", out.sum().backward)


class Halved(FusedTransformerEncoderLayer):
    def _ff_block(self, x: Tensor) -> Tensor:
        return self.linear2(self.linear1(x).relu()) / 2


class OwnershipTest(TorchTest):
    def test_scripting_keeps_an_override_and_the_model(self):
        model = nn.Sequential(Halved(CASE.width, 1, CASE.ffn, 0.0, batch_first=True, device=DEVICE))
        layer, src = model[0], layer_inputs(CASE)["src"]
        expected = model(src)
        with warnings.catch_warnings(action="ignore"):
            torch.testing.assert_close(torch.jit.script(model)(src), expected, atol=2e-5, rtol=0)
        self.assertIs(model[0], layer)
        self.assertIs(type(layer), Halved)

    @for_each(layer=stock_layer, stack=stock_encoder)
    def test_unpatching_lets_go_of_all_that_was_read(self, build):
        model = patched(build(CASE), skip_padding=True)
        layer = model.layers[0] if build is stock_encoder else model
        with self.on_triton():
            model(**layer_inputs(CASE))
        child = weakref.ref(layer.linear1)
        unpatch_model(model)
        layer.linear1 = nn.Identity()
        gc.collect()
        self.assertIsNone(child())

    def test_a_patch_that_raises_changes_nothing(self):
        class Unreadable(nn.Module):
            def named_modules(self, *arguments, **keywords):
                raise OSError

        model = nn.Sequential(stock_encoder(CASE), Unreadable())
        self.assertRaises(OSError, patch_model, model)
        self.assertEqual(explain(model[0], **layer_inputs(CASE))[0].backend, "stock")
        self.assertIs(type(copy.copy(model[0])), nn.TransformerEncoder)
