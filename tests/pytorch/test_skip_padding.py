"""With skip_padding, real tokens get the stock values and padded ones get zeros."""

import copy
import pickle
import warnings
from unittest import mock

import torch
from torch import nn

from fusedlayers import trace, use_backend
from fusedlayers.backends.triton import backend as kernels
from fusedlayers_torch import (
    FusedTransformerEncoder,
    FusedTransformerEncoderLayer,
    patch_model,
    unpatch_model,
)
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    in_float64,
    layer_inputs,
    patched,
    poisoned_buffers,
    random_tensor,
    results,
    stock_encoder,
    stock_layer,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import LayerCase, in_each_dtype, kernel_route
from tests.support.environment import ON_GPU, for_each, for_each_dtype, needs_gpu

CASES = {
    "right": LayerCase(3, 70, padding="right"),
    "left_float_sequence_first": LayerCase(3, padding="float_left", batch_first=False, norm_first=True),
    "holes_causal": LayerCase(padding="holes", mask="causal"),
    "empty_sequence": LayerCase(3, padding="empty_sequence"),
    "hopper": LayerCase(3, 90, ffn=136, padding="holes", route="hopper"),
}
if ON_GPU:
    CASES["base"] = LayerCase(8, 512, 12, 64, 3072, padding="right")
    CASES["base_without_hopper"] = CASES["base"]._replace(route="generic")
HOLES = SMALL._replace(padding="holes", batch=3)


def padding_of(inputs, batch_first=True):
    mask = inputs["src_key_padding_mask"]
    padding = mask if mask.dtype == torch.bool else mask <= -1e4
    return (padding if batch_first else padding.T)[..., None]


class SkipPaddingTest(TorchTest):
    def assert_skips(
        self, stock, inputs, dtype="float32", backend="triton", fused=None, call=None, batch_first=True
    ):
        """Ours gets NaN at the padded positions of its input, which must reach nothing."""
        padding = padding_of(inputs, batch_first)

        def reference(layer, given):
            return results(layer, given, lambda **arguments: layer(**arguments).masked_fill(padding, 0))

        fused = patched(stock, skip_padding=True) if fused is None else fused
        poisoned = inputs | {
            "src": inputs["src"]
            .detach()
            .masked_fill(padding, torch.nan)
            .requires_grad_(inputs["src"].requires_grad)
        }
        with use_backend(backend), trace() as calls, poisoned_buffers():
            ours = results(fused, poisoned, call)
        self.assertFalse(ours["output"][padding[..., 0].cpu().numpy()].any())
        assert_accurate(
            ours,
            reference(stock, inputs),
            reference(copy.deepcopy(stock).double(), in_float64(inputs)),
            dtype,
        )
        return [call.backend for call in calls]

    @for_each(**in_each_dtype(CASES))
    def test_layer(self, variant):
        case, dtype = variant
        for training in (True, False):
            with kernel_route(case.route), torch.set_grad_enabled(training):
                served = self.assert_skips(
                    stock_layer(case, dtype), layer_inputs(case, dtype), dtype, batch_first=case.batch_first
                )
            self.assertEqual(served, ["triton"] * 2)

    @for_each(**{name: case for name, case in CASES.items() if "base" not in name})
    def test_portable(self, case):
        served = self.assert_skips(
            stock_layer(case), layer_inputs(case), backend="portable", batch_first=case.batch_first
        )
        self.assertEqual(served, ["portable"] * 2)

    def test_under_autocast_backward_casts_the_first_weight_of_the_mlp_again(self):
        case = CASES["base"] if ON_GPU else HOLES
        stock, inputs, saved = stock_layer(case), layer_inputs(case), []
        fused, autocast = patched(stock, skip_padding=True), torch.autocast(DEVICE, torch.float16)
        reference = zeroing_padding(stock)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
        with self.on_triton(), poisoned_buffers(), hooks:
            ours = results(fused, inputs, autocast(fused))
        self.assertIn(fused.linear1.weight.data_ptr(), [tensor.data_ptr() for tensor in saved])
        exact = results(zeroing_padding(copy.deepcopy(stock).double()), in_float64(inputs))
        assert_accurate(ours, results(reference, inputs, autocast(reference)), exact, "float16")

    def test_portable_products_see_only_real_tokens(self):
        fused, inputs = patched(stock_layer(), skip_padding=True), layer_inputs(HOLES)
        with (
            use_backend("portable"),
            mock.patch("torch.nn.functional.linear", wraps=nn.functional.linear) as linear,
        ):
            fused(**inputs)
        rows = [call.args[0].shape[:-1].numel() for call in linear.call_args_list]
        self.assertEqual(rows, [int((~padding_of(inputs)).sum())] * 4)

    @for_each(triton="triton", portable="portable")
    def test_other_float_values_stay_a_bias_and_a_full_mask_keeps_its_positions(self, backend):
        inputs = layer_inputs(HOLES._replace(mask="float_per_head"))
        inputs["src_key_padding_mask"] = random_tensor(3, SMALL.length).masked_fill(
            inputs["src_key_padding_mask"], -1e4
        )
        for learned, training in ((False, True), (False, False), (True, True)):
            inputs["src_mask"].requires_grad_(learned)
            with torch.set_grad_enabled(training):
                self.assertEqual(set(self.assert_skips(stock_layer(), inputs, backend=backend)), {backend})

    @for_each(triton="triton", portable="portable")
    def test_nothing_or_everything_padded(self, backend):
        for value in (False, True):
            for training in (True, False):
                inputs = layer_inputs(HOLES)
                inputs["src_key_padding_mask"].fill_(value)
                with torch.set_grad_enabled(training):
                    self.assertEqual(
                        set(self.assert_skips(stock_layer(), inputs, backend=backend)), {backend}
                    )

    def test_unbatched(self):
        inputs = {name: value[1].detach() for name, value in layer_inputs(HOLES).items()}
        inputs["src"].requires_grad_()
        for model in (stock_layer(SMALL._replace(batch_first=False)), stock_encoder()):
            self.assertEqual(set(self.assert_skips(model, inputs)), {"triton"})

    @for_each(plain=False, hooked=True)
    def test_a_stack_packs_once_unless_a_hook_needs_the_padded_batch(self, hooked):
        stock, shapes = stock_encoder(), []
        fused = patched(stock, skip_padding=True)
        if hooked:
            fused.layers[0].register_forward_hook(lambda _, __, out: shapes.append(out.shape))
        for training in (True, False):
            with (
                mock.patch.object(kernels, "unpack_tokens", wraps=kernels.unpack_tokens) as unpack,
                torch.set_grad_enabled(training),
            ):
                self.assertEqual(self.assert_skips(stock, layer_inputs(HOLES), fused=fused), ["triton"] * 4)
            if not hooked and not ON_GPU:  # there, other size classes are planned too
                self.assertEqual(unpack.call_count, 1 + training)  # the result, and the input's gradient
        self.assertEqual(shapes, [(3, SMALL.length, SMALL.width)] * 2 * hooked)

    def test_changed_children_inside_a_packed_stack(self):
        stock = stock_encoder()
        stock.layers[0].norm1 = nn.Sequential(nn.RMSNorm(SMALL.width, device=DEVICE))
        stock.layers[1].linear1 = nn.Sequential(stock.layers[1].linear1, nn.Tanh())
        for training in (True, False):
            with torch.set_grad_enabled(training):
                self.assertEqual(
                    self.assert_skips(stock, layer_inputs(HOLES)),
                    ["portable", "triton", "triton", "portable"],
                )

    def test_frozen_lower_layers(self):
        stock, inputs = stock_encoder(), layer_inputs(HOLES)
        stock.layers[0].requires_grad_(False)
        inputs["src"].requires_grad_(False)
        self.assertEqual(self.assert_skips(stock, inputs), ["triton"] * 4)

    def test_compiled_without_a_graph_break(self):
        torch.compiler.reset()
        stock = stock_encoder()
        fused = patched(stock, skip_padding=True)
        compiled = torch.compile(fused, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
        for training in (True, False):
            with torch.set_grad_enabled(training):
                self.assertEqual(
                    self.assert_skips(stock, layer_inputs(HOLES), fused=fused, call=compiled), ["triton"] * 4
                )

    def test_exported(self):
        stock, inputs = stock_encoder(), layer_inputs(HOLES)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(patched(stock, skip_padding=True), (), inputs).module()
            self.assert_skips(stock, inputs, fused=program)

    @for_each_dtype
    def test_in_inference_a_sequence_does_not_depend_on_the_others(self, dtype):
        case = LayerCase(16, 256, 12, 64, 3072, padding="right") if ON_GPU else HOLES
        fused, inputs = (
            patched(stock_encoder(case), skip_padding=True).to(getattr(torch, dtype)),
            layer_inputs(case, dtype),
        )
        with self.on_triton(), torch.no_grad():
            expected = fused(**inputs)[-1]
            # The interpreter multiplies with NumPy, whose rounding depends on a row's place in the tile.
            tolerance = {"atol": 0, "rtol": 0} if ON_GPU else {}
            for others_padded in (slice(0, 0), slice(1, None)):
                inputs["src"][:-1] = torch.nan
                inputs["src_key_padding_mask"][:-1] = False
                inputs["src_key_padding_mask"][:-1, others_padded] = True
                torch.testing.assert_close(fused(**inputs)[-1], expected, **tolerance)

    def test_construction_and_round_trips(self):
        layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
        encoder = pickle.loads(pickle.dumps(FusedTransformerEncoder(layer, 2, skip_padding=True)))
        self.assertTrue(encoder.skip_padding and isinstance(encoder.layers[1], FusedTransformerEncoderLayer))
        nn.TransformerEncoder(layer, 2).load_state_dict(encoder.state_dict(), strict=True)
        self.assertEqual((unpatch_model(encoder), type(encoder)), (2, nn.TransformerEncoder))
        fused = FusedTransformerEncoderLayer.from_stock(layer, skip_padding=True)
        self.assertTrue(fused.skip_padding and not hasattr(fused.to_stock(), "skip_padding"))
        self.assertRaisesRegex(
            TypeError, "skip_padding must be a bool", patch_model, layer, skip_padding="yes"
        )
        self.assertIs(type(layer), nn.TransformerEncoderLayer)

    @needs_gpu
    def test_host_synchronisations(self):
        fused, inputs = patched(stock_encoder(), skip_padding=True), layer_inputs(HOLES)
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        for training, expected in ((True, 1), (False, 0)):
            with self.on_triton(), torch.set_grad_enabled(training):
                fused(**inputs)
                torch.cuda.set_sync_debug_mode("warn")
                with warnings.catch_warnings(record=True, action="always") as caught:
                    out = fused(**inputs)
                    if training:
                        out.sum().backward()
                torch.cuda.set_sync_debug_mode("default")
            self.assertEqual(sum("synchronizing" in str(warning.message) for warning in caught), expected)

    @needs_gpu
    @for_each(training=True, inference=False)
    def test_a_graph_replays_with_other_lengths(self, training):
        case = LayerCase(4, 100, 2, 16, 72, padding="right")
        fused, inputs = patched(stock_encoder(case), skip_padding=True), layer_inputs(case)
        leaves, upstream = [inputs["src"], *fused.parameters()], random_tensor(4, 100, case.width)

        def step():
            out = fused(**inputs)
            return [out.detach(), *(torch.autograd.grad(out, leaves, upstream) if training else ())]

        graph = torch.cuda.CUDAGraph()
        with self.on_triton(), torch.set_grad_enabled(training):
            step()
            with torch.cuda.graph(graph):
                captured = step()
            for pattern in ("holes", "empty_sequence", "left"):
                inputs["src_key_padding_mask"].copy_(
                    layer_inputs(case._replace(padding=pattern))["src_key_padding_mask"]
                )
                graph.replay()
                torch.testing.assert_close(captured, step(), atol=1e-4, rtol=1e-4)
