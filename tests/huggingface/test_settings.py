"""Settings that are not the plain numbers or the parameters that a family's table expects."""

import copy

import torch
from torch import nn

from tests.huggingface.support import (
    FUSED,
    ORIGINAL_ATTENTION,
    HuggingFaceTest,
    model_inputs,
    stock_model,
)
from tests.huggingface.tiny_models import tiny_inputs, tiny_model
from tests.pytorch.support import DEVICE, SMALL, layer_inputs, patched, stock_layer
from tests.support.environment import for_each, for_each_dtype


def bert():
    return stock_model(layers=1, attn_implementation="eager")


def scaled(model, shape, trains):
    values = torch.linspace(0.7, 0.2, torch.Size(shape).numel(), device=DEVICE).reshape(shape)
    model.encoder.layer[0].attention.self.scaling = nn.Parameter(values, trains)
    return model


class TensorSettingTest(HuggingFaceTest):
    @for_each(
        learned=((), True, ORIGINAL_ATTENTION, "scaling is a tensor that needs a gradient"),
        for_each_head=((2, 1, 1), False, ORIGINAL_ATTENTION, "scaling has several elements"),
        frozen=((), False, FUSED, ""),
    )
    def test_a_scale_that_is_set_after_a_call(self, case):
        *setting, expected, reason = case
        fused, inputs = patched(bert()), model_inputs()
        with self.on_triton():
            fused(**inputs)
        calls = self.assert_model_matches(
            scaled(bert(), *setting), inputs, fused=scaled(fused, *setting), expected=expected
        )
        self.assertIn(reason, calls[0].reason)

    @for_each(learned=True, frozen=False)
    def test_compile_with_a_scale(self, trains):
        stock, inputs = scaled(bert(), (), trains), model_inputs()
        self.addCleanup(torch.compiler.reset)
        with self.on_triton(ORIGINAL_ATTENTION):
            found = torch.compile(patched(stock), fullgraph=True, backend="aot_eager")(**inputs)
        torch.testing.assert_close(found[0], stock(**inputs)[0])


class MissingSettingTest(HuggingFaceTest):
    def test_beit_without_layer_scale(self):
        stock = tiny_model("BEiT", layer_scale_init_value=0.0)
        self.assert_model_matches(stock, tiny_inputs("BEiT", stock))

    @for_each_dtype
    def test_an_rms_norm_with_torchs_default_eps(self, dtype):
        stock, inputs = (
            stock_layer(SMALL._replace(norm_first=True, activation="gelu"), dtype),
            layer_inputs(SMALL, dtype),
        )
        stock.norm1 = nn.RMSNorm(SMALL.width, device=DEVICE, dtype=getattr(torch, dtype))
        inputs["src"].data *= 1e-3  # so that eps matters
        explicit = copy.deepcopy(stock)
        explicit.norm1.eps = torch.finfo(torch.float32).eps
        self.assertTrue(torch.equal(stock(**inputs), explicit(**inputs)))
        self.addCleanup(torch.compiler.reset)
        with self.on_triton():
            expected, fused = patched(explicit)(**inputs), patched(stock)
            for call in (fused, torch.compile(fused, fullgraph=True, backend="aot_eager")):
                self.assertTrue(torch.equal(call(**inputs), expected))
