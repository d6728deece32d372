"""Trained weights and real text: all-MiniLM-L6-v2."""

import copy

import torch
import transformers

from fusedlayers_torch import patch_model, unpatch_model
from tests.huggingface.support import FUSED, MINILM, HuggingFaceTest
from tests.pytorch.support import DEVICE
from tests.support.accuracy import assert_accurate
from tests.support.environment import require

SENTENCES = ["Honeybees dance to show where flowers grow.", "Iron rusts."]


class MiniLMTest(HuggingFaceTest):
    def test_output_and_gradients(self):
        stock = transformers.AutoModel.from_pretrained(MINILM, dtype=torch.float32).to(DEVICE).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
        settings = {"padding": True, "truncation": True, "max_length": 12, "return_tensors": "pt"}
        inputs = dict(tokenizer(SENTENCES, **settings).to(DEVICE))
        self.assert_skips_padding(stock, inputs, expected=FUSED * 6)

    def test_inside_a_sentence_transformer(self):
        require("sentence_transformers")
        from sentence_transformers import SentenceTransformer

        def encode(model):
            return {"embeddings": model.encode(SENTENCES, convert_to_tensor=True).double().cpu().numpy()}

        model = SentenceTransformer(MINILM, device=DEVICE).float()
        stock, exact = encode(model), encode(copy.deepcopy(model).double())
        self.assertEqual(patch_model(model, skip_padding=True), 6)
        with self.on_triton(FUSED * 6):
            assert_accurate(encode(model), stock, exact, "float32")
        self.assertEqual(unpatch_model(model), 6)
        self.assertEqual(encode(model)["embeddings"].tolist(), stock["embeddings"].tolist())
