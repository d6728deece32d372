"""Ordinary uses on which a fused layer could silently differ from the stock one, or harm memory."""

import gc
import tempfile
import weakref
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.nn.layer import transformer

import fusedlayers_paddle as fused_nn
from fusedlayers import BackendError, trace, use_backend
from fusedlayers.ops import program
from fusedlayers_paddle import FusedTransformerEncoderLayer, functional, patch_model, unpatch_model
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    keep_mask,
    patched,
    random_tensor,
    randomized,
    results,
    stock_layer,
    stock_stack,
    tensor,
)
from tests.support.bounds import checked_addresses
from tests.support.cases import fresh_plans
from tests.support.environment import for_each

ERRORS = (RuntimeError, OSError)  # Paddle turns an exception inside backward into an OSError
LENGTHS, WIDTH = (5, 3, 4), SMALL.width
SHAPE = [len(LENGTHS), max(LENGTHS), WIDTH]
ATTENTION_FALLS_BACK, MLP_FALLS_BACK = ["portable", "triton"], ["triton", "portable"]


def inputs():
    return {"src": random_tensor(*SHAPE, trainable=True), "src_mask": keep_mask(LENGTHS)}


def at_real_tokens(model, call=None):
    """The results when padded positions count for nothing. A call may drop the last sequences."""

    def masked(src, src_mask):
        out = (call or type(model).__call__)(model, src, src_mask)
        return out * src_mask[: out.shape[0], 0, 0, :, None].astype(out.dtype)

    return results(model, inputs(), masked)


def by_position(x):
    """Wrong, or an error, on anything but the padded batch."""
    assert x.shape[:2] == SHAPE[:2], x.shape
    return x * paddle.arange(SHAPE[1], dtype=x.dtype)[:, None]


class PositionalLinear(nn.Linear):
    def forward(self, x):
        return by_position(super().forward(x))


def hook(name):
    return lambda layer: layer.get_sublayer(name).register_forward_post_hook(
        lambda *call: by_position(call[2])
    )


def replace_forward(layer):
    linear = layer.linear1
    linear.forward = lambda x: by_position(F.linear(x, linear.weight, linear.bias))


class UserCodeTest(PaddleTest):
    @for_each(
        hooked_mlp=(hook("linear2"), MLP_FALLS_BACK),
        hooked_norm=(hook("norm2"), MLP_FALLS_BACK),
        hooked_projection=(hook("self_attn.v_proj"), ATTENTION_FALLS_BACK),
        replaced_mlp=(lambda layer: setattr(layer.linear1, "__class__", PositionalLinear), MLP_FALLS_BACK),
        replaced_forward=(replace_forward, MLP_FALLS_BACK),
        own_activation=(lambda layer: setattr(layer, "activation", by_position), MLP_FALLS_BACK),
    )
    def test_it_sees_the_padded_batch(self, variant):
        change, backends = variant
        for build, rest in ((stock_layer, []), (stock_stack, ["triton"] * 2)):
            stock, fused = build(), patched(build(), skip_padding=True)
            for model in (stock, fused):
                change(model.layers[0] if rest else model)
            expected = at_real_tokens(stock)
            with use_backend("triton", "portable"), trace() as calls:
                self.assert_close(at_real_tokens(fused), expected)
            self.assertEqual([call.backend for call in calls], backends + rest)
            with use_backend("portable"):
                self.assert_close(at_real_tokens(fused), expected)

    def test_a_loop_that_exits_early_gets_the_padded_shape(self):
        def loop(model, src, mask):
            out = model.layers[0](src, mask)
            self.assertEqual(out.shape, SHAPE)
            return out + 0 * model.layers[1](out, mask)

        with self.on_triton():
            found = at_real_tokens(patched(stock_stack(), skip_padding=True), loop)
        self.assert_close(found, at_real_tokens(stock_stack(), loop))

    def test_a_hook_on_a_layer_gets_the_stock_mask(self):
        seen = []
        for model in (stock_stack(), patched(stock_stack(), skip_padding=True)):
            model.layers[1].register_forward_pre_hook(
                lambda _, __, named: seen.append(named["src_mask"].numpy()), with_kwargs=True
            )
            with use_backend("triton"):
                model(**inputs())
        np.testing.assert_array_equal(*seen, strict=True)

    def test_zeros_at_padding_take_no_share_of_a_later_softmax(self):
        fused = patched(stock_stack(), skip_padding=True)
        unpatch_model(fused.layers[1])
        with self.on_triton(["triton"] * 2):
            self.assert_close(at_real_tokens(fused), at_real_tokens(stock_stack()))


def drop_sequences(layer, positional, named):
    return (positional[0][:2],), named | {"src_mask": named["src_mask"][:2]}


def hide_a_key(layer, positional, named):
    named["src_mask"][..., 0] = -100.0


class MemoryAccessTest(PaddleTest):
    def test_a_loop_that_drops_sequences(self):
        def loop(model, src, mask):
            return model.layers[1](model.layers[0](src, mask)[:1], mask[:1])

        with self.on_triton(), checked_addresses():
            found = at_real_tokens(patched(stock_stack(), skip_padding=True), loop)
        self.assert_close(found, at_real_tokens(stock_stack(), loop))

    @for_each(drops_sequences=drop_sequences, edits_the_mask=hide_a_key)
    def test_a_hook_that(self, change):
        stock, fused = stock_stack(), patched(stock_stack(), skip_padding=True)
        for model in (stock, fused):
            model.layers[1].register_forward_pre_hook(change, with_kwargs=True)
        with self.on_triton(), checked_addresses():
            self.assert_close(at_real_tokens(fused), at_real_tokens(stock))

    def test_a_hook_that_drops_sequences_under_one_shared_mask(self):
        found, given = [], inputs() | {"src_mask": keep_mask(LENGTHS)[1:2]}
        with self.on_triton(), checked_addresses():
            for model in (patched(stock_stack(), skip_padding=True), stock_stack()):
                model.layers[0].register_forward_post_hook(lambda *call: call[2][:2])
                found.append(results(model, given, lambda model=model, **given: model(**given)[:, :3]))
        self.assert_close(*found)

    def test_a_hook_that_drops_sequences_but_not_their_masks_raises(self):
        fused = patched(stock_stack(), skip_padding=True)
        fused.layers[0].register_forward_post_hook(lambda *call: call[2][:2])
        with self.on_triton(["triton"] * 2):
            self.assertRaisesRegex(ValueError, "src_mask must broadcast", fused, **inputs())

    @for_each(sign=paddle.sign, broadcast=lambda out: out.sum(0), one_element=lambda out: out[0, 0, :1])
    def test_an_unusual_gradient(self, head):
        def call(model):
            return results(model, inputs(), lambda **given: head(model(**given)))

        with self.on_triton():
            self.assert_close(call(patched(stock_layer())), call(stock_layer()))

    @for_each(
        another_shape=lambda weight: setattr(weight, "data", paddle.zeros([WIDTH, 8])),
        no_memory=lambda weight: weight._clear_data(),
    )
    def test_a_parameter_is_not_read_once_it_has(self, change):
        fused = patched(stock_layer())
        with self.on_triton(["triton"] * 2), checked_addresses():
            out = fused(**inputs())
            change(fused.linear1.weight)
            self.assertRaisesRegex(ERRORS, "linear1.weight", out.sum().backward)
            self.assertRaisesRegex((ValueError, BackendError), "linear[12].weight", fused, **inputs())

    def test_layers_of_different_widths_raise(self):
        fused = patched(stock_stack())
        fused.layers[1] = FusedTransformerEncoderLayer(WIDTH // 2, 2, 8)
        with use_backend("triton"), checked_addresses():
            self.assertRaisesRegex(ValueError, "shape", fused, **inputs())


def halved(function):
    return lambda *arguments, **named: function(*arguments, **named) / 2


def doubled_values(self, key, value, compute=nn.MultiHeadAttention.compute_kv):
    keys, values = compute(self, key, value)
    return keys, 2 * values


def bias_as_a_buffer(layer):
    del layer.linear1.bias
    layer.linear1.bias = random_tensor(SMALL.ffn)


def two_axes(layer):
    layer.norm1 = nn.LayerNorm(SHAPE[1:], weight_attr=False, bias_attr=False)


class ChangeTest(PaddleTest):
    """Each change comes after a first call, whose route the model remembers."""

    @for_each(
        attention=(nn.MultiHeadAttention, "forward", ATTENTION_FALLS_BACK),
        keys_and_values=(nn.MultiHeadAttention, "compute_kv", ATTENTION_FALLS_BACK),
        mask_conversion=(transformer, "_convert_attention_mask", ATTENTION_FALLS_BACK),
        linear=(nn.Linear, "forward", ["portable"] * 2),
        norm=(nn.LayerNorm, "forward", ["portable"] * 2),
        dropout=(nn.Dropout, "forward", ["portable"] * 2),
        layer=(nn.TransformerEncoderLayer, "forward", ["portable"] * 2),
        stack=(nn.TransformerEncoder, "forward", ["triton"] * 2),
    )
    def test_a_method_replaced_on_the_stock_class(self, variant):
        owner, name, backends = variant
        replacement = doubled_values if name == "compute_kv" else halved(getattr(owner, name))
        for skip_padding in (False, True):
            fused = patched(stock_stack(), skip_padding=skip_padding)
            with self.on_triton():
                before = at_real_tokens(fused)
            with mock.patch.object(owner, name, replacement), self.on_triton(backends * 2):
                self.assert_close(at_real_tokens(fused), at_real_tokens(stock_stack()))
            with self.on_triton():
                self.assert_close(at_real_tokens(fused), before, tolerance=0)

    @for_each(
        norm_over_two_axes=(two_axes, ATTENTION_FALLS_BACK),
        numpy_flag=(lambda layer: setattr(layer, "normalize_before", np.bool_(True)), None),
        numpy_epsilon=(lambda layer: setattr(layer.norm1, "_epsilon", np.float32(9e-4)), None),
        tensor_rate=(lambda layer: setattr(layer.dropout2, "p", paddle.ones([1])), None),
        activation=(lambda layer: setattr(layer, "activation", F.silu), None),
        activation_layer=(lambda layer: setattr(layer, "activation", nn.GELU(True)), MLP_FALLS_BACK),
        heads=(lambda layer: vars(layer.self_attn).update(num_heads=4, head_dim=WIDTH // 4), None),
        no_bias=(lambda layer: setattr(layer.linear2, "bias", None), None),
        bias_as_a_buffer=(bias_as_a_buffer, None),
        weight_norm=(lambda layer: nn.utils.weight_norm(layer.linear1), MLP_FALLS_BACK),
        new_weight=(lambda layer: setattr(layer.linear1, "weight", stock_layer().linear1.weight), None),
    )
    def test_a_changed_layer(self, variant):
        change, backends = variant
        stock, fused = stock_stack(), patched(stock_stack())
        with self.on_triton():
            results(fused, inputs())
        for model in (stock, fused):
            change(model.layers[1])
        with self.on_triton(backends and ["triton"] * 2 + backends):
            self.assert_close(results(fused, inputs()), results(stock, inputs()))

    def test_a_rate_changed_in_place(self):
        stock, fused = stock_layer(), patched(stock_layer())
        stock.dropout2.p, fused.dropout2.p = 1.0, paddle.zeros([1])
        with self.on_triton():
            fused(**inputs())
            fused.dropout2.p.fill_(1.0)
            self.assert_close(results(fused, inputs()), results(stock, inputs()))

    def test_another_dtype(self):
        fused = patched(stock_layer())
        with self.on_triton(["triton"] * 2):
            fused(**inputs())
            self.assertRaisesRegex(ValueError, "src has dtype", fused.to(dtype="float16"), **inputs())

    def test_the_linear_loss_calls_a_replaced_forward(self):
        head, x = randomized(functional.FusedLinearCrossEntropyLoss(8, 5)), random_tensor(4, 8)
        labels = paddle.arange(4)
        with mock.patch.object(nn.Linear, "forward", halved(nn.Linear.forward)), use_backend("triton"):
            self.assertAlmostEqual(head(x, labels).item(), F.cross_entropy(head.linear(x), labels).item(), 5)


class InPlaceTest(PaddleTest):
    def assert_as_stock(self, compute, skip_padding=False):
        with self.on_triton():
            found = at_real_tokens(patched(stock_stack(), skip_padding=skip_padding), compute)
        self.assert_close(found, at_real_tokens(stock_stack(), compute))

    def test_a_residual_added_to_the_input(self):
        def compute(model, src, mask):
            hidden = src * 2
            hidden += model(hidden, mask)
            return hidden

        self.assert_as_stock(compute)

    def test_a_residual_added_to_the_output(self):
        self.assert_as_stock(lambda model, src, mask: model(src, mask).add_(src))

    @for_each(
        boolean_keys=("bool", 1),
        float_keys=("float32", 1),
        boolean_rows=("bool", 5),
        float_rows=("float32", 5),
    )
    def test_a_mask_buffer_refilled_before_backward(self, variant):
        dtype, rows = variant

        def compute(model, src, mask):
            values = mask if dtype == "bool" else (mask.astype(dtype) - 1) * 1e4
            buffer = values.tile([1, 1, rows, 1])
            out = model(src, buffer)
            paddle.assign(buffer.flip([0]), buffer)
            return out

        for skip_padding in (False, True):
            self.assert_as_stock(compute, skip_padding)

    @for_each(**{name: name for name in ("linear1", "linear2", "self_attn.q_proj", "self_attn.out_proj")})
    def test_a_bias_edited_before_backward(self, name):
        def compute(model, src, mask):
            out = model(src, mask)
            with paddle.no_grad():
                model.layers[0].get_sublayer(name).bias.scale_(3)
            return out

        self.assert_as_stock(compute)
        self.assert_as_stock(compute, skip_padding=True)


class Halved(FusedTransformerEncoderLayer):
    def forward(self, src, src_mask=None):
        return super().forward(src, src_mask) / 2


class OverrideTest(PaddleTest):
    def setUp(self):
        self.model, stock = patched(stock_stack(), skip_padding=True), stock_stack()
        self.model.layers[0].__class__ = Halved
        stock.layers[0].register_forward_post_hook(lambda *call: call[2] / 2)
        self.expected = at_real_tokens(stock)

    def test_a_stack_calls_it(self):
        with self.on_triton(["triton"] * 4):
            self.assert_close(at_real_tokens(self.model), self.expected)

    def test_saving_keeps_it_and_leaves_the_model_alone(self):
        specs = [
            paddle.static.InputSpec([None, None, WIDTH]),
            paddle.static.InputSpec([None, 1, 1, None], "bool"),
        ]
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(self.model, f"{folder}/model", specs)
            found = paddle.jit.load(f"{folder}/model")(*inputs().values()).numpy()
        self.assert_close({"output": found}, {"output": self.expected["output"]})
        with self.on_triton(["triton"] * 4):
            self.assert_close(at_real_tokens(self.model), self.expected)

    def test_unpatching_and_converting_do_not_lose_it(self):
        self.assertRaisesRegex(TypeError, "overrides forward", self.model.layers[0].to_stock)
        self.assertEqual((unpatch_model(self.model), type(self.model.layers[0])), (1, Halved))


class LossScaleTest(PaddleTest):
    def test_rare_classes_keep_their_gradients_in_float16(self):
        x, labels = random_tensor(16, 16, dtype="float16"), paddle.arange(16) % 4
        weight = tensor(0.05 * random_tensor(16, 256, seed=4), "float16", trainable=True)
        bias = tensor(17.0 * (np.arange(256) < 4), "float16")
        wide = tensor(weight, "float64", trainable=True)
        exact = F.cross_entropy(x.astype("float64") @ wide + bias.astype("float64"), labels)
        with self.on_triton():
            loss = functional.linear_cross_entropy(x, weight, labels, linear_bias=bias)
        found, expected = (
            paddle.grad(value.astype("float64") * 2.0**15, leaf)[0].astype("float64").numpy()[:, 4:]
            for value, leaf in ((loss, weight), (exact, wide))
        )
        errors = np.linalg.norm(found - expected, axis=0) / np.linalg.norm(expected, axis=0)
        self.assertLess(errors.max(), 0.02)


class HeldMemoryTest(PaddleTest):
    def test_an_unpatched_model_lets_go(self):
        model = stock_stack()
        patch_model(model)
        with self.on_triton(), fresh_plans():
            results(model, inputs())
            old = [
                weakref.ref(value)
                for value in (model.layers[0].linear1.weight, *program._cache.programs.values())
            ]
            unpatch_model(model)
            model.layers[0].linear1 = nn.Linear(WIDTH, SMALL.ffn)
            gc.collect()
            self.assertEqual([reference() for reference in old], [None] * len(old))

    def test_a_patched_model_lets_go_of_a_replaced_weight(self):
        model = patched(stock_stack())
        with self.on_triton(), paddle.no_grad():
            model(**inputs())
        old = weakref.ref(model.layers[0].linear1.weight)
        model.layers[0].linear1.weight = stock_layer().linear1.weight
        gc.collect()
        self.assertIsNone(old())

    def test_a_layer_that_its_hook_refers_to_is_freed(self):
        layer = patched(stock_layer())
        layer.linear1.register_forward_pre_hook(lambda *_, layer=layer: None)
        with self.on_triton(MLP_FALLS_BACK):
            results(layer, inputs())
        old = weakref.ref(layer)
        del layer
        gc.collect()
        self.assertIsNone(old())


class ArgumentTypeTest(PaddleTest):
    def test_numpy_numbers_in_the_encoder_layer(self):
        def build(kind):
            return randomized(kind(WIDTH, 2, 8, np.float64(0), "gelu", layer_norm_eps=np.float32(5e-4)))

        with self.on_triton():
            found = results(build(FusedTransformerEncoderLayer), inputs())
        self.assert_close(found, results(build(nn.TransformerEncoderLayer), inputs()))

    @for_each(
        attention=lambda **given: fused_nn.FusedMultiHeadAttention(WIDTH, 2, 0.0, 0.0, **given),
        feed_forward=lambda **given: fused_nn.FusedFeedForward(WIDTH, 8, 0.0, **given),
        residual_norm=lambda **given: fused_nn.FusedBiasDropoutResidualLayerNorm(WIDTH, 0.0, **given),
    )
    def test_a_numpy_epsilon_in_the_smaller_layers(self, build):
        x = inputs()["src"]
        layers = [randomized(build(epsilon=eps)) for eps in (np.float32(2**-11), 2**-11)]
        given = (x, x) if hasattr(layers[0], "linear_bias") else (x,)
        with self.on_triton():
            np.testing.assert_array_equal(*(layer(*given).numpy() for layer in layers))

    @for_each(smoothing=("label_smoothing", 0.25), ignored=("ignore_index", 1))
    def test_a_loss_setting_as_a_tensor_or_a_numpy_number(self, variant):
        (name, value), logits, labels = variant, random_tensor(4, 5), paddle.arange(4)
        expected = F.cross_entropy(logits, labels, **{name: value}).item()
        for given in (paddle.to_tensor(value), np.array(value)[()]):
            with self.on_triton():
                self.assertAlmostEqual(
                    functional.cross_entropy(logits, labels, **{name: given}).item(), expected, 5
                )

    def test_soft_labels_of_the_wrong_rank_are_named(self):
        with self.assertRaisesRegex(ValueError, "label holds probabilities"):
            functional.cross_entropy(random_tensor(4, 5), random_tensor(4), soft_label=True)
