"""Generated from the table of families: each one's whole tiny model against stock, on padded input."""

import contextlib
import re
from unittest import mock

import torch
import transformers
from torch import nn

from fusedlayers import trace, use_backend
from fusedlayers_torch import bridge, hf
from fusedlayers_torch.hf.tables.base_model import notes
from tests.huggingface.support import HuggingFaceTest, first_output
from tests.huggingface.tiny_models import (
    BY_NAME,
    LAYERS,
    at_real_tokens,
    is_rate,
    quietly_patched,
    real_tokens,
    tiny_inputs,
    tiny_model,
)
from tests.support.environment import DTYPES, ON_GPU, ROOT, for_each
from tests.support.thorough import THOROUGH

each_family = for_each(**{re.sub(r"\W", "_", name): name for name in BY_NAME})

ONE_BY_ONE = {"ALBERT", "DeBERTa", "DeBERTa-v2", "Idefics3 vision", "SigLIP 2 vision", "SmolVLM vision"}
if transformers.__version__.startswith("5.17."):
    ONE_BY_ONE |= {"DINOv2", "DINOv2 with registers", "Idefics2 vision"}


def layer_trace(name):
    return ["portable" if BY_NAME[name].attention.obstacle else "triton", "triton"]


def dropout_sites(layer):
    """Every rate that the layer's modules hold, whether or not the table names it."""
    for module in layer.modules():
        rates = [name for name, value in vars(module).items() if is_rate(name, value) and name != "drop_prob"]
        yield from ((module, name) for name in (["p"] if isinstance(module, nn.Dropout) else rates))


class TableTest(HuggingFaceTest):
    @each_family
    def test_outputs_and_gradients(self, name):
        family = BY_NAME[name]
        for dtype in DTYPES if ON_GPU or THOROUGH else DTYPES[:1]:
            if dtype == "float16" and family.mlp.branch.clamps:
                continue  # test_family_options.py checks that such training falls back
            stock = tiny_model(name, dtype)
            inputs, fused = tiny_inputs(name, stock, dtype), quietly_patched(stock, skip_padding=True)
            read = first_output if notes(family).reads_padding else at_real_tokens
            self.assert_model_matches(stock, inputs, dtype, fused, layer_trace(name) * LAYERS, read)

    @each_family
    def test_dropout_acts_where_stock_has_it(self, name):
        """At a rate of 1 it is deterministic, so each rate is checked on its own."""
        stock = tiny_model(name)
        stock.set_attn_implementation("eager")  # SDPA's kernels differ on a rate of 1
        models, inputs = (stock, quietly_patched(stock)), tiny_inputs(name, stock)
        inputs.pop("attention_mask", None)  # in float64, eager gives NaN where a window holds only padding
        layers = [next(filter(hf.is_layer, model.modules())) for model in models]
        sites = list(zip(*map(dropout_sites, layers), strict=True))
        self.assertNotEqual(sites, [])
        for pair in sites:
            with contextlib.ExitStack() as changes, torch.no_grad():
                for module, attribute in pair:
                    changes.enter_context(mock.patch.object(module, attribute, 1.0))
                self.assert_model_matches(
                    stock, inputs, "float32", models[1], layer_trace(name) * LAYERS, at_real_tokens
                )

    @each_family
    def test_inference_is_one_plan(self, name):
        if name in ONE_BY_ONE:
            self.skipTest("its model passes on a full mask or no extra arguments, or repeats a layer")
        stock = tiny_model(name).eval()
        inputs, fused = tiny_inputs(name, stock), quietly_patched(stock, skip_padding=True)
        read = first_output if notes(BY_NAME[name]).reads_padding else at_real_tokens
        with torch.no_grad(), mock.patch.object(bridge, "run", wraps=bridge.run) as run:
            self.assert_model_matches(stock, inputs, "float32", fused, read=read)
        self.assertEqual(run.call_count, 1)

    @each_family
    def test_hidden_states_and_the_portable_path(self, name):
        stock = tiny_model(name, "float64")
        fused, inputs = quietly_patched(stock), tiny_inputs(name, stock, "float64")
        with trace() as calls:
            found = fused(**inputs, output_hidden_states=True)
        self.assertEqual({call.backend for call in calls}, {"portable"})
        torch.testing.assert_close(
            dict(found), dict(stock(**inputs, output_hidden_states=True)), rtol=0, atol=1e-12
        )

    @for_each(
        **{
            name.split()[0]: name
            for name in (
                "ModernBERT",
                "Gemma 3",
                "CLIP text",
                "T5 encoder",
                "MPNet",
                "wav2vec2",
                "BEiT",
                "DINOv3",
            )
        }
    )
    def test_layers_that_run_one_by_one_give_the_stock_hidden_states(self, name):
        stock = tiny_model(name).eval()
        inputs = tiny_inputs(name, stock) | {"output_hidden_states": True}

        def read(model):
            def call(**inputs):
                states = torch.cat(model(**inputs).hidden_states, -1)
                return states * real_tokens()[..., None] if "attention_mask" in inputs else states

            return call

        with torch.no_grad():
            self.assert_model_matches(
                stock, inputs, "float32", quietly_patched(stock, skip_padding=True), read=read
            )

    @each_family
    def test_attention_weights_are_returned(self, name):
        stock = tiny_model(name, attn_implementation="eager").eval()
        inputs = tiny_inputs(name, stock) | {"output_attentions": True}
        with torch.no_grad():
            expected = stock(**inputs).get("attentions")
            with use_backend("triton", "portable"):
                found = quietly_patched(stock)(**inputs).get("attentions")
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)

    def test_there_are_60_model_types(self):
        self.assertGreaterEqual(len({family.module for family in BY_NAME.values()}), 60)

    def test_the_docs_list_the_table(self):
        page = (ROOT / "docs/families.md").read_text()
        rows = re.findall(
            r"^\| (.+?) \|", page.partition("## transformers")[2].partition("\n## ")[0], re.MULTILINE
        )
        listed = [name for row in rows[1:] for name in row.split(", ")]
        self.assertCountEqual(listed, [family.name for family in hf.families.FAMILIES])
