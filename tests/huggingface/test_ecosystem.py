"""Patched models under torch.compile with dynamic shapes, ONNX export and torch.func."""

import unittest
import warnings

import torch
from torch import nn

from fusedlayers import use_backend
from tests.huggingface.support import (
    FUSED,
    HuggingFaceTest,
    first_output,
    model_inputs,
    stock_model,
    zeroed_at_padding,
)
from tests.huggingface.tiny_models import at_real_tokens, tiny_inputs, tiny_model
from tests.pytorch.support import patched
from tests.support.environment import for_each, require
from tests.support.thorough import THOROUGH, if_thorough, thorough

COMPILER = "aot_eager" if THOROUGH else "eager"  # only Dynamo sees the code that is special to these models


class HiddenStates(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask)[0]


class EcosystemTest(HuggingFaceTest):
    def setUp(self):
        torch.compiler.reset()
        self.enterContext(warnings.catch_warnings(action="ignore"))

    @for_each(
        packed_bert=("Bert", True),
        padded_vit=("ViT", False),
        **if_thorough(padded_roberta=("Roberta", False), packed_distilbert=("DistilBert", True)),
    )
    def test_dynamic_shapes_compile_once(self, variant):
        family, skip_padding = variant
        stock = stock_model(family, layers=1)
        fused = patched(stock, skip_padding=skip_padding)
        compiled = torch.compile(first_output(fused), fullgraph=True, dynamic=True, backend=COMPILER)
        reads = {
            "read": lambda _: compiled,
            "read_stock": zeroed_at_padding if skip_padding else first_output,
        }
        for stance, batch, length in (("default", 5, 7), ("fail_on_recompile", 2, 19)):
            with torch.compiler.set_stance(stance):
                inputs = model_inputs(family, batch=batch, length=length)
                self.assert_model_matches(stock, inputs, fused=fused, expected=FUSED, **reads)

    @for_each(layers=("Qwen3", "layers"), images=("ViT", "layers"), encoder=("CLIP vision", ""))
    def test_parts_that_are_compiled_in_place(self, case):
        name, path = case
        stock = tiny_model(name)
        fused, inputs = patched(stock, skip_padding=True), tiny_inputs(name, stock)
        for part in fused.get_submodule(path) if path else [fused.encoder]:
            part.compile(fullgraph=True, backend=COMPILER)
        self.assert_model_matches(stock, inputs, fused=fused, read=at_real_tokens)

    def test_a_method_that_is_replaced_after_compiling_is_called(self):
        self.assert_noticed(
            lambda model: setattr(model.encoder.layer[0].output.dense, "forward", lambda x: x[..., :1])
        )

    @unittest.skipIf(torch.__version__ < "2.12", "torch 2.11 misses this in the stock model too")
    def test_causality_that_is_set_after_compiling_applies(self):
        self.assert_noticed(lambda model: setattr(model.config, "is_causal", True))

    def assert_noticed(self, change):
        stock, inputs = stock_model(layers=1), model_inputs(padding="")
        fused = patched(stock)
        compiled = torch.compile(first_output(fused), backend="eager")
        with use_backend("triton", "portable"), torch.no_grad():
            before = compiled(**inputs)
            change(stock)
            change(fused)
            expected = first_output(stock)(**inputs)
            self.assertFalse(torch.allclose(before, expected, atol=1e-3))
            torch.testing.assert_close(compiled(**inputs), expected)

    @thorough
    def test_onnx_runtime(self):
        require("onnxscript")
        require("onnxruntime")
        stock = stock_model(layers=1).cpu().eval()
        example, other = (
            {name: value.cpu() for name, value in inputs.items()}
            for inputs in (model_inputs(), model_inputs(padding="holes", batch=2, length=9))
        )
        dynamic = {name: {0: "batch", 1: "length"} for name in example}
        fused = HiddenStates(patched(stock, skip_padding=True)).eval()
        with self.on_triton(["portable"] * 2):
            exported = torch.onnx.export(fused, kwargs=example, dynamic_shapes=dynamic, verbose=False)
        self.assertEqual({node.domain for node in exported.model.graph}, {""})
        torch.testing.assert_close(exported(**other)[0], zeroed_at_padding(stock)(**other))

    def test_per_sample_gradients(self):
        stock, inputs = stock_model(layers=1), model_inputs()

        def gradient(model):
            def loss(weights, ids, visible):
                out = torch.func.functional_call(model, weights, (ids[None], visible[None]))[0]
                return (out * visible[:, None]).sin().sum()

            return torch.func.grad(loss)

        weights, samples = dict(stock.named_parameters()), (inputs["input_ids"], inputs["attention_mask"])
        with self.on_triton(["portable"] * 2):
            ours = torch.func.vmap(gradient(patched(stock, skip_padding=True)), (None, 0, 0))(
                weights, *samples
            )
        for index, sample in enumerate(zip(*samples, strict=True)):
            found = {name: grads[index] for name, grads in ours.items()}
            torch.testing.assert_close(found, gradient(stock)(weights, *sample))

    def test_a_trace_does_not_keep_the_example_s_padding(self):
        stock, other = stock_model(layers=1).eval(), model_inputs(padding="holes")
        fused = HiddenStates(patched(stock, skip_padding=True))
        with self.on_triton(["portable"] * 2), torch.no_grad():
            traced = torch.jit.trace(fused, example_kwarg_inputs=model_inputs(), check_trace=False)
        torch.testing.assert_close(traced(**other), zeroed_at_padding(stock)(**other))
