"""`patch_model(fp8=True)` on torch's own layers."""

import copy
import pickle
import warnings
from unittest import mock

import torch
from torch import nn

from benchmarks.fp8_reference import bounded_in_torch, rounded_products
from fusedlayers import dispatch, trace, use_backend
from fusedlayers.backends.triton.fp8.linear import fp8_refusal
from fusedlayers.encoder import fp8
from fusedlayers.ops.encoder import segment
from fusedlayers.ops.program import release_plans
from fusedlayers.runtime.host import Chip
from fusedlayers_torch import explain, patch_model, unpatch_model
from fusedlayers_torch.host import host_for
from tests.pytorch.support import (
    DEVICE,
    TorchTest,
    patched,
    poisoned_buffers,
    random_tensor,
    stock_encoder,
    stock_layer,
)
from tests.support.cases import LayerCase, kernel_route
from tests.support.environment import DTYPES, ON_GPU, for_each
from tests.support.fp8 import IN_FP8, assert_accurate_in_fp8, use_fp8_at_any_size
from tests.support.thorough import THOROUGH, on_gpu_or_thorough

HALF = getattr(torch, DTYPES[-1])
CASE = LayerCase(batch=3, length=11, ffn=80)
SEQUENCE_FIRST = CASE._replace(batch_first=False, bias=False, activation="silu")
CASES = {
    "post_norm": CASE,
    "pre_norm": CASE._replace(norm_first=True, activation="relu", route="hopper"),
    **({"sequence_first_without_biases": SEQUENCE_FIRST} if ON_GPU or THOROUGH else {}),
    **({"base": LayerCase(8, 300, 12, 64, 3072)} if ON_GPU else {}),
}


def inputs_of(case=CASE):
    """The hidden states, and a mask that is true at padding."""
    grid = (case.batch, case.length) if case.batch_first else (case.length, case.batch)
    lengths = torch.linspace(case.length, case.length // 3, case.batch, device=DEVICE).long()
    return random_tensor(*grid, case.width).to(HALF), torch.arange(case.length, device=DEVICE) >= lengths[
        :, None
    ]


class Fp8Test(TorchTest):
    def setUp(self):
        use_fp8_at_any_size(self, host_for(torch.empty(0, device=DEVICE).device).chip)
        self.enterContext(torch.no_grad())
        self.enterContext(warnings.catch_warnings(action="error", category=UserWarning))

    def in_fp8(self, model, x, padding=None):
        with self.on_triton() as calls, poisoned_buffers():
            out = model(x, src_key_padding_mask=padding)
        self.assertEqual({call.reason for call in calls}, {IN_FP8})
        return out

    def check(self, stock, case, skip_padding, x=None):
        """`stock` is in training mode, so that it takes its ordinary path."""
        x, padding = inputs_of(case)[0] if x is None else x, inputs_of(case)[1]
        found = [self.in_fp8(patched(stock, skip_padding=skip_padding, fp8=True), x, padding)]
        exact = copy.deepcopy(stock).double()
        with rounded_products(exact, bounded_in_torch(exact.layers)):
            found.append(exact(x.double(), src_key_padding_mask=padding))
        found.append(exact(x.double(), src_key_padding_mask=padding))
        real = ~padding if case.batch_first else ~padding.T
        assert_accurate_in_fp8(*(out[real].double().cpu().numpy() for out in found))

    @for_each(**CASES)
    def test_dense_and_packed(self, case):
        with kernel_route(case.route):
            for skip_padding in (False, True):
                self.check(stock_encoder(case).to(HALF), case, skip_padding)

    def test_autocast(self):
        stock, (x, _) = stock_encoder(CASE), inputs_of()
        with torch.autocast(DEVICE, HALF):
            ours = self.in_fp8(patched(stock, fp8=True), x.float())
        with rounded_products(stock, bounded_in_torch(stock.layers)):
            reference = stock(x.float())
        self.assertEqual(ours.dtype, torch.float32)
        assert_accurate_in_fp8(*(out.cpu().numpy() for out in (ours, reference, stock(x.float()))))

    @for_each(post_norm=False, pre_norm=True)
    def test_values_in_the_thousands(self, norm_first):
        case = CASE._replace(norm_first=norm_first)
        stock = stock_encoder(case).to(HALF)
        for layer in stock.layers:  # every operand becomes large, and the scores stay as they were
            for norm in (layer.norm1, layer.norm2):
                norm.weight *= 1500
            layer.self_attn.in_proj_weight[: 2 * case.width] /= 1500
        self.check(stock, case, True, 1500 * inputs_of(case)[0])

    def test_a_sequence_has_the_same_bits_in_any_batch_that_runs_in_fp8(self):
        case = CASES.get("base", CASE)
        fused, (x, padding) = (
            patched(stock_encoder(case).to(HALF), skip_padding=True, fp8=True),
            inputs_of(case),
        )
        length = int((~padding[1]).sum())
        x[0] *= 3000
        x[2, 0, 0] = float("nan")
        together = self.in_fp8(fused, x, padding)
        alone = self.in_fp8(fused, x[1:2, :length], padding[1:2, :length])
        self.assertTrue(torch.equal(together[1, :length], alone[0]))
        self.assertTrue(together[2, 0].isnan().all())

    def test_parameters_stay_the_users(self):
        stock, (x, _) = stock_layer(CASE).to(HALF), inputs_of()
        fused = patched(stock, fp8=True)
        before = self.in_fp8(fused, x)
        torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=0)
        for layer in (stock, fused):
            layer.linear1.weight.data *= 50
        after = self.in_fp8(fused, x)
        self.assertFalse(torch.equal(before, after))
        self.assertTrue(torch.equal(after, self.in_fp8(pickle.loads(pickle.dumps(fused)), x)))

    def test_patching_again_or_unpatching_turns_it_off(self):
        stock, (x, _) = stock_layer(CASE).to(HALF), inputs_of()
        fused = patched(stock, fp8=True)
        self.in_fp8(fused, x)
        self.assertEqual(vars(fused.to_stock()).keys() & {fp8.FP8_FLAG}, set())
        patch_model(fused)
        with self.on_triton() as calls:
            fused(x)
        self.assertEqual({call.reason for call in calls}, {"named"})
        patch_model(fused, fp8=True)
        unpatch_model(fused)
        self.assertEqual(vars(fused).keys(), vars(stock).keys())

    def test_patching_one_layer_reaches_the_stack_above_it(self):
        fused, (x, _) = patched(stock_encoder(CASE).to(HALF)), inputs_of()
        with self.on_triton() as calls:
            fused(x[:1])
            patch_model(fused.layers[1], fp8=True)
            fused(x[:1])
        self.assertEqual([call.reason for call in calls], ["named"] * 6 + [IN_FP8] * 2)

    def test_a_bad_argument_changes_nothing(self):
        layer = stock_layer(CASE)
        with self.assertRaisesRegex(TypeError, "fp8 must be a bool, not 'e4m3'"):
            patch_model(layer, fp8="e4m3")
        self.assertIs(type(layer), nn.TransformerEncoderLayer)

    def assert_runs_without_fp8(self, stock, reason, warns=True, blocks=2):
        x, fused = inputs_of()[0].to(stock.linear1.weight.dtype), patched(stock, fp8=True)
        with use_backend("triton"), warnings.catch_warnings(record=True, action="always") as caught:
            report = explain(fused, x)
            torch.manual_seed(0)
            ours = fused(x)
            torch.manual_seed(0)
            self.assertEqual(torch.equal(ours, patched(stock)(x)), blocks == 2)
        self.assertEqual([reason in str(warning.message) for warning in caught], [True] * warns)
        self.assertEqual(sum(f"without FP8, because {reason}" in call.reason for call in report), blocks)

    def test_gradients_turn_it_off_with_one_warning(self):
        with torch.enable_grad():
            self.assert_runs_without_fp8(stock_layer(CASE).to(HALF), "gradients are on")

    def test_so_does_float32(self):
        self.assert_runs_without_fp8(stock_layer(CASE), "the layer runs in float32")

    def test_so_does_dropout(self):
        self.assert_runs_without_fp8(stock_layer(CASE, dropout=0.1).to(HALF), "dropout is on")

    def test_so_does_an_odd_width_in_its_own_block(self):
        stock = stock_layer(CASE._replace(ffn=72)).to(HALF)
        self.assert_runs_without_fp8(stock, "a weight has a side that is not a multiple of 16", blocks=1)

    def test_so_does_a_chip_without_it(self):
        with mock.patch.object(dispatch, "fp8_refusal", lambda chip: fp8_refusal(Chip("cuda", 80, 108))):
            self.assert_runs_without_fp8(stock_layer(CASE).to(HALF), "the FP8 kernels need an NVIDIA GPU")

    def test_a_narrow_layer_stays_in_16_bits_in_silence(self):
        with mock.patch.object(fp8, "LEAST_WIDTH", CASE.width + 1):
            self.assert_runs_without_fp8(stock_layer(CASE).to(HALF), "the width is below", warns=False)

    def test_so_does_a_batch_of_a_small_shape(self):
        stock, (x, padding) = stock_layer(CASE).to(HALF), inputs_of()
        fused, tokens = patched(stock, skip_padding=True, fp8=True), padding.numel()
        release_plans()
        self.addCleanup(release_plans)
        with mock.patch.object(segment, "least_rows", lambda width: tokens):
            self.in_fp8(fused, x, padding)  # its padding counts
            with self.on_triton() as calls:
                ours = fused(x[:2], src_key_padding_mask=padding[:2])
            self.in_fp8(fused, x, padding)
        reason = f"named; without FP8, because it would be slower with fewer than {tokens} tokens"
        self.assertEqual([call.reason for call in calls], [reason] * 2)
        with self.on_triton():
            sixteen_bit = patched(stock, skip_padding=True)(x[:2], src_key_padding_mask=padding[:2])
        self.assertTrue(torch.equal(ours, sixteen_bit))

    def test_the_portable_path_warns(self):
        stock, x = stock_layer(CASE), inputs_of()[0].float()
        with use_backend("portable"), self.warns("fp8=True has no effect"):
            torch.testing.assert_close(patched(stock, fp8=True)(x), stock(x))

    def test_compiled_code_notices_the_flag(self):
        layer = stock_layer(CASE)
        compiled = torch.compile(lambda x: x + fp8.wants_fp8(layer), fullgraph=True, backend="eager")
        for wanted in (False, True, False):
            patch_model(layer, fp8=wanted)
            self.assertEqual(compiled(torch.zeros(())), wanted)

    @on_gpu_or_thorough
    def test_compiled_code_gives_the_same_bits(self):
        fused, (x, padding) = patched(stock_encoder(CASE).to(HALF), skip_padding=True, fp8=True), inputs_of()
        fused.norm = None
        compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
        with use_backend("triton"), trace():
            found = compiled(x, src_key_padding_mask=padding)
        self.assertTrue(torch.equal(found, self.in_fp8(fused, x, padding)))
