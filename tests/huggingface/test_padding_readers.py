"""Heads that read padded positions get the stock answers, under `skip_padding` and from `GraphedEncoder`."""

import copy

import torch
import transformers

from fusedlayers import use_backend
from fusedlayers_torch import GraphedEncoder, patch_model
from tests.huggingface.support import FUSED, MINILM, HuggingFaceTest, model_inputs
from tests.huggingface.tiny_models import quietly_patched, tiny_inputs, tiny_model
from tests.pytorch.graph_stand_in import counted_recordings
from tests.pytorch.support import DEVICE, patched, randomized
from tests.support.environment import ON_GPU, for_each, require

CLASSIFIER = transformers.Qwen3ForSequenceClassification


def embedded(model, inputs):
    inputs = dict(inputs)
    return {"inputs_embeds": model.get_input_embeddings()(inputs.pop("input_ids")).detach(), **inputs}


class SkipPaddingTest(HuggingFaceTest):
    @for_each(
        Qwen3=("Qwen3", CLASSIFIER), Gemma=("Gemma 3", transformers.Gemma3TextForSequenceClassification)
    )
    def test_a_classifier_without_ids(self, case):
        name, head = case
        stock = tiny_model(name, head=head)
        fused, inputs = patched(stock, skip_padding=True), tiny_inputs(name, stock)
        with self.warns("skip_padding has no effect on a call with inputs_embeds"):
            self.assert_model_matches(stock, embedded(stock, inputs), fused=fused)
        with self.on_triton(), torch.no_grad():
            self.assertFalse(fused.model(**inputs)[0][inputs["attention_mask"] == 0].any())

    def test_a_reader_of_passages(self):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
        stock = randomized(transformers.DPRReader(transformers.DPRConfig(**sizes))).to(DEVICE).eval()
        fused = copy.deepcopy(stock)
        with self.warns("skip_padding has no effect on DPRReader"):
            patch_model(fused, skip_padding=True)
        with torch.no_grad():
            self.assert_model_matches(stock, model_inputs(), fused=fused)

    def test_a_language_model_with_a_vision_tower(self):
        towers = {
            "vision_config": tiny_model("CLIP vision").config,
            "text_config": tiny_model("Qwen3").config,
        }
        stock = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**towers))
        stock, inputs = randomized(stock).to(DEVICE), model_inputs(padding="left") | {"use_cache": False}
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        fused = copy.deepcopy(stock)
        with self.warns("skip_padding has no effect on LlavaForConditionalGeneration"):
            patch_model(fused, skip_padding=True)
        with self.on_triton(), torch.no_grad():
            torch.testing.assert_close(fused(**inputs).loss, stock(**inputs).loss)

    def test_colbert_s_expanded_queries(self):
        require("sentence_transformers")
        from sentence_transformers import MultiVectorEncoder

        model = MultiVectorEncoder(MINILM, device=DEVICE).float()
        model[0].query_expansion = {"strategy": "fixed", "attend": False, "length": 12}
        expected = model.encode_query(["Iron rusts."])
        with self.warns("skip_padding has no effect on Transformer, which scores the masked tokens"):
            patch_model(model, skip_padding=True)
        with self.on_triton(FUSED * 6):
            torch.testing.assert_close(model.encode_query(["Iron rusts."]), expected)


class GraphedTest(HuggingFaceTest):
    def count_recordings(self, stock, inputs, length=32):
        served = GraphedEncoder(quietly_patched(stock.eval()), lengths=(length,))
        with counted_recordings() as recordings, use_backend("triton" if ON_GPU else "portable"):
            torch.testing.assert_close(served(**inputs), stock(**inputs), atol=2e-5, rtol=1e-5)
        return recordings.call_count

    def ids(self):
        return {"input_ids": model_inputs(batch=1, padding="")["input_ids"], "use_cache": False}

    def test_a_classifier_is_padded_only_if_it_can_find_its_last_token(self):
        stock = tiny_model("Qwen3", head=CLASSIFIER)
        self.assertEqual(self.count_recordings(stock, self.ids()), 1)
        self.assertEqual(self.count_recordings(stock, embedded(stock, self.ids())), 0)
        stock.config.pad_token_id = None
        self.assertEqual(self.count_recordings(stock, self.ids()), 0)

    def test_the_last_logits_of_a_language_model(self):
        stock = tiny_model("Qwen3", head=transformers.Qwen3ForCausalLM)
        self.assertEqual(self.count_recordings(stock, self.ids() | {"logits_to_keep": 1}), 0)

    def test_siglip_is_recorded_only_at_its_own_length(self):
        stock, ids = tiny_model("SigLIP text"), {"input_ids": self.ids()["input_ids"]}
        self.assertEqual([self.count_recordings(stock, ids, length) for length in (32, 13)], [0, 1])

    def test_sequences_that_only_their_positions_separate(self):
        positions = torch.arange(13, device=DEVICE)[None] % 8
        self.assertEqual(
            self.count_recordings(tiny_model("Qwen3"), self.ids() | {"position_ids": positions}), 0
        )
