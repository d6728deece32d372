"""The encoder layer and the norm op against torch's own, through the NKI kernels."""

import torch
import torch.nn.functional as F
from torch import nn

from fusedlayers.ops.residual_norm import ResidualNorm, ResidualNormInputs, ResidualNormOptions
from fusedlayers_torch.framework import TORCH
from tests.neuron.pytorch.support import (
    FUSED,
    ONE_TILE,
    PORTABLE_ATTENTION,
    NeuronTest,
    call,
    layer_and_inputs,
    output,
)
from tests.pytorch.support import patched, random_tensor, stock_encoder
from tests.support.accuracy import assert_accurate
from tests.support.environment import for_each

case = ONE_TILE._replace


class LayerTest(NeuronTest):
    @for_each(
        fp32=(case(padding="right"), "float32", 1),
        bf16=(case(padding="right"), "bfloat16", 1),
        bf16_on_two_cores=(case(batch=3, heads=4, head_size=32, padding="left"), "bfloat16", 2),
        fp16_on_two_cores=(case(padding="holes", activation="silu"), "float16", 2),
        one_tile_for_two_cores=(case(batch=1, heads=1, head_size=128), "float32", 2),
        pre_norm=(case(norm_first=True, activation="gelu_tanh", padding="float_right"), "float32", 1),
        no_biases=(case(bias=False, activation="relu"), "float32", 1),
        sequence_first=(case(batch_first=False, padding="bias"), "float32", 2),
        a_sequence_with_no_keys=(case(padding="empty_sequence"), "float32", 1),
        odd_head_size=(case(batch=1, heads=128, head_size=3), "float32", 1),
        several_banks=(
            case(length=640, batch=1, heads=8, head_size=80, ffn=640, padding="holes"),
            "float32",
            1,
        ),
        longest=(case(length=1024, batch=1, padding="holes"), "bfloat16", 2),
        half_groups=(case(batch=3, ffn=4224, activation="silu"), "float32", 1),
    )
    def test_matches_stock(self, variant):
        layer_case, dtype, cores = variant
        self.assert_matches_stock(*layer_and_inputs(layer_case, dtype), dtype, cores)

    @for_each(one_token=(1, 1, 1), ragged_tile=(3, 91, 2), above_the_longest=(1, 1152, 1))
    def test_the_mlp_stays_fused_at_other_lengths(self, variant):
        batch, length, cores = variant
        layer, inputs = layer_and_inputs(case(batch=batch, length=length))
        calls = self.assert_matches_stock(layer, inputs, cores=cores, expected=PORTABLE_ATTENTION)
        self.assertIn("length", calls[0].reason)

    def test_two_cores_give_the_bits_of_one(self):
        layer, inputs = layer_and_inputs(case(batch=3, padding="right"), "bfloat16")
        found = []
        for cores in (1, 2):
            with self.on_nki(FUSED, cores):
                found.append(patched(layer)(**inputs))
        self.assertTrue(torch.equal(*found))

    def test_autocast(self):
        def under_autocast(module, inputs):
            with torch.autocast("cpu", torch.bfloat16):  # which leaves float64 alone
                out = module(**inputs)
            self.assertEqual(out.dtype, inputs["src"].dtype)
            return out

        self.assert_matches_stock(*layer_and_inputs(case(padding="right")), "bfloat16", read=under_autocast)

    def test_a_strided_input_is_left_as_it_was(self):
        layer, _ = layer_and_inputs()
        source = random_tensor(2, 128, 256).cpu()
        before = source.clone()
        self.assert_matches_stock(layer, {"src": source[..., ::2]})
        self.assertTrue(torch.equal(source, before))

    @for_each(layer=False, stack=True)
    def test_skip_padding(self, stacked):
        layer, inputs = layer_and_inputs(case(padding="right"))
        stock = stock_encoder(ONE_TILE).cpu() if stacked else layer
        self.assert_matches_stock(
            stock,
            inputs,
            expected=FUSED * (2 if stacked else 1),
            fused=patched(stock, skip_padding=True),
            read_stock=lambda module, given: call(module, given) * ~given["src_key_padding_mask"][..., None],
        )

    def test_a_parameter_of_the_wrong_shape_is_refused(self):
        layer, inputs = layer_and_inputs()
        layer.self_attn.in_proj_bias = nn.Parameter(torch.zeros(512))
        with self.on_nki([]), self.assertRaisesRegex(RuntimeError, r"in_proj_bias has shape \[512\]"):
            output(patched(layer), inputs)


class NormTest(NeuronTest):
    @for_each(
        with_a_residual=("float32", 1, (3, 200, 384), ("residual", "norm_weight", "norm_bias", "bias")),
        bf16_on_two_cores=("bfloat16", 2, (300, 128), ("residual", "norm_weight", "norm_bias", "bias")),
        alone=("float32", 2, (5, 1000), ("norm_weight", "norm_bias")),
        without_parameters=("float16", 1, (128,), ()),
    )
    def test_matches_stock(self, variant):
        dtype, cores, shape, given = variant
        tensors = dict.fromkeys(ResidualNormInputs._fields)
        for seed, name in enumerate(("x", *given)):
            size = shape if name in ("x", "residual") else shape[-1:]
            tensors[name] = random_tensor(*size, dtype=dtype, seed=seed).cpu() + 3  # a mean that matters

        def stock(kind):
            x, residual, weight, offset, bias, _ = (
                None if value is None else value.to(kind) for value in tensors.values()
            )
            summed = x if residual is None else x + bias + residual
            return {"output": F.layer_norm(summed, shape[-1:], weight, offset, 1e-3).double().numpy()}

        with self.on_nki(["nki"], cores):
            ours = TORCH.run_op(
                ResidualNorm, ResidualNormOptions(dtype, 1e-3, 0.0), ResidualNormInputs(**tensors)
            )
        self.assertEqual(ours.dtype, getattr(torch, dtype))
        assert_accurate({"output": ours.double().numpy()}, stock(ours.dtype), stock(torch.float64), dtype)
