"""PEFT's LoRA on the kernels, against the real package."""

import copy
import tempfile
from pathlib import Path
from unittest import mock

import torch

from fusedlayers import use_backend
from fusedlayers.backends.triton import backend as kernels
from fusedlayers_torch import patch_model
from tests.huggingface.support import FUSED, HuggingFaceTest, model_inputs, model_results, stock_model
from tests.huggingface.tiny_models import at_real_tokens, quietly_patched, tiny_inputs, tiny_model
from tests.pytorch.support import (
    SMALL,
    layer_inputs,
    patched,
    poisoned_buffers,
    randomized,
    stock_layer,
)
from tests.support.environment import DTYPES, for_each, for_each_dtype, require
from tests.support.seeds import shifted

require("peft")

import peft  # noqa: E402

HALF = DTYPES[-1]


def config(targets="all-linear", **options):
    """With random factors, this scale keeps the activations near 1, as the other tests have them."""
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 1, "target_modules": targets} | options)


def with_lora(model, *arguments, **options):
    return randomized(peft.get_peft_model(model, config(*arguments, **options))).train()


class LoraTest(HuggingFaceTest):
    def check(self, stock, fused=None, dtype="float32", expected=FUSED * 2, inputs=None):
        fused = quietly_patched(stock, skip_padding=True) if fused is None else fused
        return self.assert_model_matches(
            stock, inputs or model_inputs(), dtype, fused, expected, at_real_tokens
        )

    @for_each_dtype
    def test_fp32_adapters_on_all_linears(self, dtype):
        stock = with_lora(stock_model(dtype=dtype))
        self.assertEqual({one.dtype for one in stock.parameters() if one.requires_grad}, {torch.float32})
        self.check(stock, dtype=dtype)

    @for_each(
        some_with_ranks_that_differ={
            "targets": ["query", "value"],
            "rank_pattern": {"value": 40},
            "alpha_pattern": {"value": 8},
            "r": 3,
        },
        rslora_and_biases={"targets": ["intermediate.dense"], "use_rslora": True, "bias": "all"},
        last_layer={"targets": ["output.dense"], "layers_to_transform": [1]},
    )
    def test_options(self, options):
        self.check(with_lora(stock_model(), **options))

    @for_each(ModernBERT="ModernBERT", Gemma="Gemma 3", T5="T5 encoder", DINOv2="DINOv2")
    def test_other_families(self, name):
        model = tiny_model(name)
        self.check(with_lora(model), inputs=tiny_inputs(name, model))

    def test_the_stock_torch_layer(self):
        stock = with_lora(stock_layer(SMALL._replace(activation="gelu")), ["linear1", "linear2"])
        self.assert_matches_stock(stock, layer_inputs(), expected=FUSED)

    def test_patching_first(self):
        self.check(with_lora(stock_model()), with_lora(patched(stock_model(), skip_padding=True)))

    def test_frozen_weights_get_no_product(self):
        fused = patched(with_lora(stock_model(layers=1)))
        with self.on_triton(), poisoned_buffers(), mock.patch.object(kernels, "weight_gradient") as product:
            model_results(fused, model_inputs())
        product.assert_not_called()

    def test_dropout_at_a_rate_of_one(self):
        self.check(with_lora(stock_model(), lora_dropout=1.0))

    def test_each_adapter_draws_its_own_mask_and_backward_uses_it(self):
        fused, inputs = (
            patched(with_lora(stock_model(layers=1), lora_dropout=0.3), skip_padding=True),
            model_inputs(),
        )

        def loss():
            torch.manual_seed(shifted(0))
            return fused(**inputs)[0].double().square().sum()

        factors = [one for one in fused.parameters() if one.requires_grad]
        with self.on_triton():
            grads = torch.autograd.grad(loss(), factors, materialize_grads=True)
            slope = sum(grad.double().square().sum() for grad in grads) ** 0.5
            losses = []
            for step in (0.01, -0.02):  # to either side along the gradient, under the same masks
                for factor, grad in zip(factors, grads, strict=True):
                    factor.data += step * grad / slope
                losses.append(loss().item())
        self.assertAlmostEqual((losses[0] - losses[1]) / 0.02 / slope.item(), 1, delta=2e-3)

        with (
            self.on_triton(),
            poisoned_buffers(),
            mock.patch.object(kernels, "to_low_rank", wraps=kernels.to_low_rank) as down,
        ):
            patched(fused)(**inputs)
        draws = [
            (call.args[2].dropout.site, call.args[2].plane)
            for call in down.call_args_list
            if call.args[2].dropout.rate
        ]
        self.assertEqual(len(set(draws)), 6)

    def test_adapters_that_change_between_calls(self):
        stock = with_lora(stock_model(layers=1))
        stock.add_adapter("second", config(["query", "dense"], r=3))
        fused = patched(randomized(stock).train(), skip_padding=True)
        changes = (
            lambda model: None,
            lambda model: model.set_adapter("second"),
            lambda model: model.base_model.set_adapter(["default", "second"]),
            lambda model: model.base_model.disable_adapter_layers(),
            lambda model: model.base_model.enable_adapter_layers(),
            lambda model: model.merge_adapter(),
            lambda model: model.unmerge_adapter(),
            lambda model: model.encoder.layer[0].attention.self.query.set_scale("second", 3),
        )
        for change in changes:
            change(stock), change(fused)
            with torch.no_grad():
                self.check(stock, fused, expected=FUSED)

    def test_merge_and_unload(self):
        stock = with_lora(stock_model(layers=1))
        fused = patched(stock, skip_padding=True)
        self.check(
            stock.merge_and_unload().requires_grad_(),
            fused.merge_and_unload().requires_grad_(),
            expected=FUSED,
        )

    @for_each(dora=({"use_dora": True}, "Dora"), bias=({"lora_bias": True}, "with a bias"))
    def test_what_has_no_kernel_runs_the_stock_code(self, case):
        options, reason = case
        stock = with_lora(stock_model(layers=1), ["query"], **options)
        self.assertIn(reason, self.check(stock, expected=["portable", "triton"])[0].reason)

    def test_a_learned_scaling_gets_its_gradient(self):
        stock = with_lora(stock_model(layers=1), ["query"])
        stock.gate = torch.nn.Parameter(torch.tensor(0.3, device=stock.device))
        stock.encoder.layer[0].attention.self.query.scaling["default"] = stock.gate
        self.assertIn("needs a gradient", self.check(stock, expected=["portable", "triton"])[0].reason)

    def test_an_adapter_that_is_active_twice(self):
        stock = with_lora(stock_model(layers=1), ["query"])
        stock.base_model.set_adapter(["default", "default"])
        self.assertIn("used twice", self.check(stock, expected=["portable", "triton"])[0].reason)

    def test_saved_adapters_are_the_stock_ones(self):
        stock, files = with_lora(stock_model(layers=1), ["query"]), []
        fused = copy.deepcopy(stock)
        patch_model(fused)
        with use_backend("triton"):
            fused(**model_inputs())
        for model in (stock, fused):
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder, save_embedding_layers=False)
                files.append({path.name: path.read_bytes() for path in Path(folder).glob("adapter*")})
        self.assertEqual(*files)

    def test_compile(self):
        stock, inputs = with_lora(stock_model(layers=1), ["query", "output.dense"]), model_inputs()
        fused = patched(stock, skip_padding=True)
        self.addCleanup(torch.compiler.reset)
        with self.on_triton(FUSED):
            found = model_results(
                fused,
                inputs,
                lambda model: at_real_tokens(torch.compile(model, fullgraph=True, backend="aot_eager")),
            )
        torch.testing.assert_close(found, model_results(stock, inputs, at_real_tokens), rtol=1e-4, atol=1e-4)
