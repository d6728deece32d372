"""Whatever is not fused says so, with the way out; and `register_family` for a transformers model."""

import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

from fusedlayers import FamilyMismatch, dispatch, trace, use_backend
from fusedlayers_torch import explain, framework, hf, patch_model, register_family
from fusedlayers_torch.hf.families import BERT
from fusedlayers_torch.hf.tables.base_model import copy
from fusedlayers_torch.hf.tables.rotary import QWEN3
from fusedlayers_torch.own_layers import verify
from tests.huggingface.support import FUSED, HuggingFaceTest, model_inputs, stock_model
from tests.huggingface.test_flattened import as_if_loaded_with
from tests.huggingface.tiny_models import BY_NAME, tiny_model
from tests.pytorch.support import DEVICE, patched, randomized
from tests.support.environment import for_each

SPLINTER = copy(BERT, "Splinter", "splinter", "SplinterLayer", "SplinterModel")._replace(
    attention=BERT.attention._replace(weights_dropout="attention_dropout", original=None)
)


def automatic(op, chip, dtype, obstacle):
    return dispatch.Call(op, "portable" if obstacle else "triton", obstacle or "")


class FallbackWarningTest(HuggingFaceTest):
    def setUp(self):
        """The CPU stands in for a GPU: `auto` then gets the kernels."""
        self.enterContext(mock.patch.object(framework, "is_on_gpu", lambda x: True))
        self.enterContext(mock.patch.object(dispatch, "_choose_automatically", automatic))
        dispatch.choose.cache_clear()
        self.addCleanup(dispatch.choose.cache_clear)

    def messages(self, model, **arguments):
        with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
            for _ in range(2):
                model(**model_inputs(batch=1), **arguments)
        return [str(warning.message) for warning in caught if "fusedlayers" in str(warning.message)]

    def test_valid_input_on_the_kernels_is_silent(self):
        self.assertEqual(self.messages(patched(stock_model(), skip_padding=True)), [])

    def test_each_reason_warns_once_for_each_model(self):
        for _ in range(2):
            model = patched(stock_model(hidden_act="mish", attn_implementation="eager"))
            attentions, activation = self.messages(model, output_attentions=True)
            self.assertRegex(
                attentions, "runs attention on.*because output_attentions is set. Leave output_attentions off"
            )
            self.assertRegex(
                activation, "runs mlp on.*the activation is not one of relu.*Choose one of those"
            )

    def test_a_hook_and_a_decoder(self):
        model = patched(stock_model())
        model.encoder.layer[1].output.dense.register_forward_hook(lambda *_: None)
        self.assertRegex(*self.messages(model), "output.dense has a hook. Remove the hook")
        self.assertRegex(*self.messages(patched(stock_model(is_decoder=True))), "used as a decoder")

    def test_naming_portable_allows_it_in_silence(self):
        with use_backend("triton", "portable"):
            self.assertEqual(self.messages(patched(stock_model(hidden_act="mish"))), [])


class ExplainTest(HuggingFaceTest):
    def test_it_takes_a_tokenizers_output(self):
        with use_backend("triton"):
            report = explain(patched(stock_model(layers=1)), transformers.BatchEncoding(model_inputs()))
        self.assertEqual([(call.layer, call.backend) for call in report], [("encoder.layer.0", "triton")] * 2)

    def assert_reports_the_real_call(self, model, inputs):
        with use_backend("triton", "portable"), torch.no_grad():
            with trace() as calls:
                model(**inputs)
            report = explain(model, inputs)
        self.assertEqual([call[1:] for call in report], calls)
        expected = [(f"encoder.layer.{layer}", "triton") for layer in (0, 0, 1, 1)]
        self.assertEqual([(call.layer, call.backend) for call in report], expected)

    @for_each(flex="flex_attention", flash="flash_attention_2")
    def test_it_reports_the_route_of_the_real_call(self, implementation):
        model = patched(as_if_loaded_with(stock_model().eval(), implementation), skip_padding=True)
        self.assert_reports_the_real_call(model, model_inputs())
        bounds = {"cu_seq_lens_q": torch.tensor([0, 4, 13], device=DEVICE), "max_length_q": 9}
        self.assert_reports_the_real_call(model, model_inputs(padding=None, batch=1) | bounds)

    def test_it_names_each_layer_in_training(self):
        model = patched(stock_model(layers=5))
        model.embeddings.register_forward_hook(lambda *_: None)  # the stock loop then runs the layers
        with use_backend("triton"):
            report = explain(model, model_inputs(batch=1))
        self.assertEqual(
            [call.layer for call in report], [f"encoder.layer.{call // 2}" for call in range(10)]
        )

    def test_an_unsupported_model_and_an_unpatched_one(self):
        gpt = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)).to(DEVICE)
        self.assertRegex(str(explain(gpt, model_inputs())), "h.0 .* stock .*GPT2Block.*does not know it")
        self.assertRegex(str(explain(stock_model(), model_inputs())), "BertLayer.*call patch_model")

    def test_a_pipeline_is_told_what_to_pass(self):
        tokenizer = SimpleNamespace(pad_token_id=0, model_max_length=8)
        pipeline = transformers.FeatureExtractionPipeline(model=stock_model(), tokenizer=tokenizer)
        with self.assertRaisesRegex(TypeError, r"not FeatureExtractionPipeline; pass its \.model"):
            patch_model(pipeline)


class RegisteredModelTest(HuggingFaceTest):
    def setUp(self):
        self.enterContext(mock.patch.object(hf, "_registered", []))

    def test_a_copy_of_bert_that_is_not_in_the_table(self):
        register_family(SPLINTER)
        self.assert_skips_padding(stock_model("Splinter", layers=1), model_inputs(), expected=FUSED)

    def test_a_copy_of_a_causal_entry(self):
        attention = QWEN3.attention._replace(head_norms=(), window="")
        family = copy(QWEN3, "Llama", "llama", "LlamaDecoderLayer", "LlamaModel")
        register_family(family._replace(attention=attention))
        config = transformers.LlamaConfig(
            vocab_size=50, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=2
        )
        stock, inputs = randomized(transformers.LlamaModel(config)).to(DEVICE), model_inputs()
        for own in (inputs, {"input_ids": inputs["input_ids"]}):
            self.assert_model_matches(stock, own | {"use_cache": False})

    @for_each(a_bias="T5 encoder", another_form="DINOv2", a_gate="DINOv3")
    def test_the_comparison_accepts_an_entry_with(self, name):
        family, model = BY_NAME[name], tiny_model(name)
        layer = next(module for module in model.modules() if type(module).__name__ == family.layer_class)
        verify(layer, family)
        self.assertRaises(FamilyMismatch, verify, layer, family._replace(norm_first=False))

    def test_a_further_keyword_runs_the_layer_s_own_code(self):
        register_family(SPLINTER)
        fused = patched(stock_model("Splinter", layers=1))
        with self.on_triton(["portable"] * 2) as calls:
            fused(**model_inputs(), slopes=torch.ones(2))
        self.assertEqual(calls[0].reason, "slopes is given")
        with self.on_triton(FUSED):
            fused(**model_inputs(), output_hidden_states=True, num_items_in_batch=3)

    def test_a_model_that_only_looks_like_bert_is_refused(self):
        register_family(copy(BERT, "RoFormer", "roformer", "RoFormerLayer", "RoFormerModel"))
        with self.assertRaisesRegex(FamilyMismatch, "the entry for RoFormer"):
            patch_model(stock_model("RoFormer", layers=1))
