"""from_stock, to_stock, patch_model and explain, and life inside torch's own stacks."""

import copy
import pickle
import warnings
from unittest import mock

import torch
from torch import nn

from fusedlayers import use_backend
from fusedlayers.ops.program import Program
from fusedlayers_torch import FusedTransformerEncoderLayer, explain, functional, patch_model, unpatch_model
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    layer_inputs,
    patched,
    random_tensor,
    randomized,
    stock_encoder,
    stock_layer,
)
from tests.support.environment import for_each


class ConversionTest(TorchTest):
    def test_from_stock_and_back_share_parameters_and_nothing_else(self):
        stock = stock_layer()
        fused = FusedTransformerEncoderLayer.from_stock(stock)
        back = fused.to_stock()
        self.assertEqual(
            [type(stock), type(fused), type(back)],
            [nn.TransformerEncoderLayer, FusedTransformerEncoderLayer, nn.TransformerEncoderLayer],
        )
        for layer in (fused, back):
            self.assertEqual(list(map(id, layer.parameters())), list(map(id, stock.parameters())))
        self.assert_matches_stock(stock, layer_inputs(), fused=fused)
        fused.eval().linear1.register_forward_hook(print)
        self.assertTrue(stock.dropout.training and not stock.linear1._forward_hooks)

    def test_from_stock_refuses_what_it_would_lose(self):
        class Custom(nn.TransformerEncoderLayer):
            def _ff_block(self, x):
                return x

        self.assertRaisesRegex(
            TypeError, "overrides _ff_block", FusedTransformerEncoderLayer.from_stock, Custom(8, 2)
        )
        self.assertRaisesRegex(
            TypeError, "layer must be", FusedTransformerEncoderLayer.from_stock, nn.Linear(2, 2)
        )

    def test_patching_keeps_identities_and_is_undone(self):
        model = stock_encoder()
        before, identities = pickle.dumps(model), list(map(id, (*model.modules(), *model.parameters())))
        self.assertEqual((patch_model(model), patch_model(model)), (2, 0))
        self.assertEqual(list(map(id, (*model.modules(), *model.parameters()))), identities)
        self.assertEqual((unpatch_model(model), unpatch_model(model)), (2, 0))
        self.assertNotIn(b"fusedlayers", pickle.dumps(model))
        self.assertEqual(vars(model).keys(), vars(pickle.loads(before)).keys())
        self.assertTrue(model.use_nested_tensor)

    def test_nothing_to_fuse_warns(self):
        with self.warns("nn.TransformerEncoderLayer"):
            self.assertEqual(patch_model(nn.Linear(2, 2)), 0)
        self.assertRaisesRegex(TypeError, "model must be", patch_model, [])

    def test_explain(self):
        model = stock_encoder()
        patch_model(model.layers[0])
        model.layers[0].linear2.register_forward_hook(lambda *_: None)
        with use_backend("triton"):
            report = explain(model, layer_inputs()["src"])
        expected = [
            ("layers.0", "attention", "triton"),
            ("layers.0", "mlp", "portable"),
            ("layers.1", "layer", "stock"),
        ]
        self.assertEqual([row[:3] for row in report], expected)
        self.assertRegex(str(report), r"layers.0 +mlp +portable +linear2 has a hook")
        self.assertFalse(any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.layers))

    def test_explain_leaves_stacks_whole_and_tells_them_apart(self):
        model = nn.Sequential(stock_encoder(), stock_encoder())
        patch_model(model)
        spy = mock.patch.object(Program, "forward", autospec=True, side_effect=Program.forward)
        with use_backend("triton"), torch.no_grad(), spy as programs:
            report = explain(model, layer_inputs()["src"])
        self.assertEqual(programs.call_count, 2)
        names = [f"{stack}.layers.{layer}" for stack in (0, 1) for layer in (0, 0, 1, 1)]
        self.assertEqual([call.layer for call in report], names)

    def test_explain_gives_a_block_function_to_the_layer_that_calls_it(self):
        model = stock_encoder()
        patch_model(model)
        weight = torch.eye(SMALL.width, device=model.layers[0].linear2.weight.device)
        model.layers[0].linear2.register_forward_hook(
            lambda *call: functional.mlp_block(call[2], weight, weight)
        )
        with use_backend("triton"):
            report = explain(model, layer_inputs()["src"])
        self.assertEqual([call.layer for call in report], ["layers.0"] * 3 + ["layers.1"] * 2)


class StackTest(TorchTest):
    @for_each(padded=SMALL._replace(padding="holes"), causal=SMALL._replace(mask="causal", batch_first=False))
    def test_inside_an_encoder(self, case):
        inputs = layer_inputs(case)
        inputs.pop("is_causal", None)  # the stack detects it
        inputs["mask"] = inputs.pop("src_mask", None)
        self.assert_matches_stock(stock_encoder(case), inputs)

    def test_a_patched_encoder_gives_the_training_answer_in_inference(self):
        case = SMALL._replace(padding="right")
        stock = stock_encoder(case)
        with torch.no_grad():
            self.assert_matches_stock(stock, layer_inputs(case), fused=patched(stock).eval())

    @for_each(triton="triton", portable="portable")
    def test_nested_input_from_an_encoder_built_on_a_fused_layer(self, backend):
        for pattern in ("last_column", "empty_sequence"):
            stock, inputs = stock_encoder(), layer_inputs(SMALL._replace(padding=pattern, batch=3))
            fused = stock_encoder(layer=patched(stock_layer())).eval()
            nested = []
            fused.layers[1].register_forward_pre_hook(
                lambda _, arguments, seen=nested: seen.append(arguments[0].is_nested)
            )
            with use_backend(backend), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                out, expected = fused(**inputs), stock(**inputs)
            self.assertEqual((nested, out.shape), ([True], expected.shape))
            real = ~inputs["src_key_padding_mask"]
            torch.testing.assert_close(out[real], expected[real])

    def test_jagged_input_is_refused(self):
        jagged = torch.nested.nested_tensor([random_tensor(3, SMALL.width)], layout=torch.jagged)
        self.assertRaisesRegex(AssertionError, "strided", patched(stock_layer()), jagged)

    def test_inside_a_transformer(self):
        stock = randomized(nn.Transformer(SMALL.width, 2, 1, 1, 24, 0.0, "gelu", batch_first=True)).to(DEVICE)
        inputs = layer_inputs(SMALL._replace(padding="right")) | {"tgt": random_tensor(2, 5, SMALL.width)}
        self.assert_matches_stock(stock, inputs, fused=patched(copy.deepcopy(stock)))
