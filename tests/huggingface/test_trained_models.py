"""Trained models, whose activations have outliers that random weights lack. They are downloaded."""

import torch
import transformers

from tests.huggingface.support import HuggingFaceTest
from tests.huggingface.texts import PASSAGES
from tests.huggingface.tiny_models import at_real_tokens, quietly_patched
from tests.pytorch.support import DEVICE, random_tensor
from tests.support.thorough import thorough


@thorough
class TrainedModelTest(HuggingFaceTest):
    def check(self, stock, inputs, layers):
        stock, inputs = (
            stock.to(DEVICE, torch.float32).eval(),
            {name: x.to(DEVICE) for name, x in inputs.items()},
        )
        fused = quietly_patched(stock, skip_padding=True)
        with torch.no_grad():
            self.assert_model_matches(
                stock, inputs, "float32", fused, ["triton"] * 2 * layers, at_real_tokens
            )

    def test_mpnet(self):
        name = "sentence-transformers/all-mpnet-base-v2"
        batch = transformers.AutoTokenizer.from_pretrained(name)(
            list(PASSAGES[:2]), padding=True, return_tensors="pt"
        )
        self.check(transformers.AutoModel.from_pretrained(name), batch, 12)

    def test_dinov2(self):
        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.check(model, {"pixel_values": random_tensor(1, 3, 112, 112)}, 12)

    def test_whisper(self):
        name, tone = "openai/whisper-tiny", torch.arange(32000).square().div(4e5).sin().numpy()
        features = transformers.AutoFeatureExtractor.from_pretrained(name)(
            tone, sampling_rate=16000, return_tensors="pt"
        )
        self.check(transformers.AutoModel.from_pretrained(name).encoder, features, 4)

    def test_wav2vec2(self):
        model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
        self.check(model, {"input_values": random_tensor(1, 12000)}, 12)
