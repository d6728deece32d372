"""The output and every gradient against float64, with Triton named."""

import copy
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedlayers import trace, use_backend
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    avoid_relu_kink,
    in_float64,
    layer_inputs,
    patched,
    random_tensor,
    results,
    stock_layer,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import LAYER_CASES, LayerCase, in_each_dtype, kernel_route
from tests.support.environment import DTYPES, ON_GPU, for_each, for_each_dtype, needs_gpu
from tests.support.seeds import shifted

INFERENCE_CASES = (
    "plain",
    "relu_pre_norm",
    "learned_mask",
    "causal_left_padding",
    "hopper_products",
    "without_hopper",
    "base",
)


class ParityTest(TorchTest):
    @for_each(**in_each_dtype(LAYER_CASES))
    def test_training(self, variant):
        case, dtype = variant
        stock, inputs = stock_layer(case, dtype), layer_inputs(case, dtype)
        if case.activation == "relu":
            avoid_relu_kink(stock, inputs)
        with kernel_route(case.route):
            self.assert_matches_stock(stock, inputs, dtype)

    @for_each(**in_each_dtype({name: case for name, case in LAYER_CASES.items() if name in INFERENCE_CASES}))
    def test_inference(self, variant):
        case, dtype = variant
        fused = patched(stock_layer(case, dtype, dropout=0.5)).eval()
        with kernel_route(case.route), torch.no_grad():
            self.assert_matches_stock(stock_layer(case, dtype), layer_inputs(case, dtype), dtype, fused)

    @for_each(
        **{
            name: LAYER_CASES[name]
            for name in ("plain", "causal_left_padding", "learned_masks_together", "empty_sequence")
        }
    )
    def test_portable_in_eval_is_the_ordinary_path(self, case):
        stock, inputs = stock_layer(case), layer_inputs(case)
        with use_backend("portable"), trace() as calls, torch.no_grad():
            torch.testing.assert_close(patched(stock).eval()(**inputs), stock(**inputs))
        self.assertEqual([call.backend for call in calls], ["portable"] * 2)

    def test_wholly_hidden_key_blocks_are_never_read(self):
        fused, src = patched(stock_layer()), random_tensor(2, 192, SMALL.width)
        padding = torch.ones(2, 192, dtype=torch.bool, device=DEVICE)
        padding[0, :50] = padding[1, 140:] = False
        src[0, 64:] = src[1, :128] = torch.nan  # a weight of zero times NaN would show
        with self.on_triton(), torch.no_grad():
            self.assertTrue(fused(src, src_key_padding_mask=padding)[~padding].isfinite().all())

    def test_unbatched(self):
        for batch_first in (False, True):
            inputs = {
                "src": random_tensor(9, SMALL.width).requires_grad_(),
                "src_mask": random_tensor(SMALL.heads, 9, 9).requires_grad_(),
                "src_key_padding_mask": random_tensor(9, seed=4).requires_grad_(),
            }
            self.assert_matches_stock(stock_layer(SMALL._replace(batch_first=batch_first)), inputs)

    @for_each(
        input_only=lambda name: False,
        biases=lambda name: "bias" in name,
        weights=lambda name: "weight" in name,
        norms=lambda name: "norm" in name,
    )
    def test_frozen_parameters(self, trainable):
        for norm_first in (False, True):
            stock, inputs = stock_layer(SMALL._replace(norm_first=norm_first)), layer_inputs()
            for name, parameter in stock.named_parameters():
                parameter.requires_grad_(trainable(name))
            inputs["src"].requires_grad_(not any(parameter.requires_grad for parameter in stock.parameters()))
            self.assert_matches_stock(stock, inputs)

    def test_strided_and_unaligned_tensors(self):
        stock = stock_layer(dtype="float16")
        inputs = {
            "src": random_tensor(2, SMALL.width, 24, dtype="float16").mT[:, ::2].requires_grad_(),
            "src_mask": random_tensor(13, 12, dtype="float16")[1:].T.requires_grad_(),
            "src_key_padding_mask": random_tensor(1, 25, dtype="float16")[:, 1::2].expand(2, 12),
        }
        fused = patched(stock)
        for parameter in fused.parameters():  # as views into a flat buffer are
            parameter.data = torch.cat([parameter.new_zeros(1), parameter.data.flatten()])[1:].view_as(
                parameter
            )
        fused.linear1.weight.data = fused.linear1.weight.data.T.contiguous().T
        with kernel_route("hopper"):
            self.assert_matches_stock(stock, inputs, "float16", fused)

    def test_sum_backward_and_output_changed_in_place(self):
        stock = stock_layer()
        fused, ours, theirs = patched(stock), layer_inputs()["src"], layer_inputs()["src"]
        with self.on_triton():
            fused(ours).sum().backward()
            fused(ours).mul_(2).square().sum().backward()
        stock(theirs).sum().backward()
        stock(theirs).mul_(2).square().sum().backward()
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)

    @for_each(minus_1e9=-1e9, lowest=torch.finfo(torch.float32).min)
    def test_a_wholly_masked_row_of_a_finite_mask_stays_a_softmax(self, value):
        stock, inputs = stock_layer(), layer_inputs()
        inputs["src_key_padding_mask"] = torch.zeros(SMALL.batch, SMALL.length, device=DEVICE)
        inputs["src_key_padding_mask"][0] = inputs["src_key_padding_mask"][1, 5:] = value
        with self.on_triton():
            ours = results(patched(stock), inputs)
        with sdpa_kernel(SDPBackend.MATH):  # stock's other kernels lose the row's sum in backward
            torch.testing.assert_close(ours, results(stock, inputs), atol=2e-5, rtol=1e-5)

    def test_one_boolean_and_one_float_mask(self):
        case = SMALL._replace(mask="float", padding="right")
        with self.warns("both boolean or both floating"):
            patched(stock_layer(case))(**layer_inputs(case))
        with warnings.catch_warnings(action="ignore"):
            self.assert_matches_stock(stock_layer(case), layer_inputs(case))

    def test_is_causal_ignores_the_mask_unless_there_is_padding(self):
        for padding in ("", "right"):
            case = SMALL._replace(mask="bool", padding=padding)
            self.assert_matches_stock(stock_layer(case), layer_inputs(case) | {"is_causal": True})

    @for_each(no_batch=(0, 5), no_length=(3, 0))
    def test_empty_input(self, shape):
        for backend in ("triton", "portable"):
            fused = patched(stock_layer(dropout=0.1))
            src = torch.zeros(*shape, SMALL.width, device=DEVICE, requires_grad=True)
            with use_backend(backend):
                out = fused(src, src_key_padding_mask=torch.zeros(shape, dtype=torch.bool, device=DEVICE))
                out.sum().backward()
            self.assertEqual((out.shape, src.grad.shape), (src.shape, src.shape))
            self.assertFalse(
                any(parameter.grad.any() for parameter in fused.parameters() if parameter.grad is not None)
            )

    @for_each(
        **{
            f"{low}_{'pre' if norm_first else 'post'}_norm_{source}_input": (
                low,
                norm_first,
                low if source == "low" else "float32",
            )
            for low in DTYPES[1:]
            for norm_first in (False, True)
            for source in ("float32", "low")
        }
    )
    def test_autocast(self, variant):
        low, norm_first, source = variant
        case = LayerCase(4, 300, 8, 64, 2048) if ON_GPU else SMALL
        case = case._replace(norm_first=norm_first, padding="right")
        stock, inputs = stock_layer(case), layer_inputs(case, source)
        fused = patched(stock)
        exact = results(copy.deepcopy(stock).double(), in_float64(inputs))
        fused_call, stock_call = (
            torch.autocast(DEVICE, getattr(torch, low))(layer) for layer in (fused, stock)
        )
        with self.on_triton():
            ours = results(fused, inputs, fused_call)
            self.assertEqual(fused_call(**inputs).dtype, stock_call(**inputs).dtype)
        assert_accurate(ours, results(stock, inputs, stock_call), exact, low)

    @for_each_dtype
    def test_results_repeat_bit_for_bit(self, dtype):
        case = LAYER_CASES["base_padded"] if ON_GPU else SMALL
        fused, inputs, runs = patched(stock_layer(case, dtype, dropout=0.1)), layer_inputs(case, dtype), []
        for _ in range(2):
            torch.manual_seed(shifted(0))
            with self.on_triton():
                runs.append(results(fused, inputs))
        torch.testing.assert_close(*runs, atol=0, rtol=0)

    @needs_gpu
    def test_tf32_follows_the_torch_setting(self):
        case = LayerCase(4, 300, 8, 64, 1024)
        self.addCleanup(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        self.assert_matches_stock(stock_layer(case), layer_inputs(case))
