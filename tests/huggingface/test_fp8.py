"""`patch_model(fp8=True)` on each family's tiny model, and on trained models."""

import copy
import re
import unittest

import torch
from torch import nn

from benchmarks import fp8_accuracy
from benchmarks.fp8_reference import rounded_products
from fusedlayers import use_backend
from fusedlayers_torch import explain, hf
from fusedlayers_torch.host import host_for
from tests.huggingface.support import HuggingFaceTest
from tests.huggingface.tiny_models import BY_NAME, at_real_tokens, quietly_patched, tiny_inputs, tiny_model
from tests.pytorch.support import DEVICE, in_float64, poisoned_buffers
from tests.support.environment import DTYPES, ON_GPU, for_each, installed
from tests.support.fp8 import IN_FP8, assert_accurate_in_fp8, use_fp8_at_any_size
from tests.support.thorough import THOROUGH, thorough

HALF = DTYPES[-1]
# Between them: fused embeddings, both orders of the norm, gates, rotation, windows, biases and every tail.
SAMPLE = ("BERT", "ModernBERT", "Gemma 3", "T5 encoder", "DINOv3")
SIZES = {
    **dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "d_ff", "hidden_dim"), 48),
    **{"head_dim": 16, "d_kv": 24},
}
# These round a patch's coordinates to the model's dtype. Thirds would give 16 bits other positions.
SETTINGS = {f"{name} vision": {"patch_size": 3} for name in ("Idefics2", "Idefics3", "SmolVLM")}


def each(names):
    return for_each(**{re.sub(r"\W", "_", name): name for name in names})


class FamiliesTest(HuggingFaceTest):
    @each(BY_NAME if THOROUGH else SAMPLE)
    def test_against_the_reference(self, name):
        use_fp8_at_any_size(self, host_for(torch.empty(0, device=DEVICE).device).chip)
        known = tiny_model(name).config.to_dict()
        sizes = {key: size for key, size in SIZES.items() if key in known}
        stock = tiny_model(name, HALF, **sizes, **SETTINGS.get(name, {})).eval()
        inputs, fused = tiny_inputs(name, stock, HALF), quietly_patched(stock, skip_padding=True, fp8=True)
        exact = copy.deepcopy(stock).double()
        layers = nn.ModuleList(filter(hf.is_layer, exact.modules()))
        expected = ["portable" if BY_NAME[name].attention.obstacle else "triton", "triton"] * 2
        with torch.no_grad():
            with self.on_triton(expected) as calls, poisoned_buffers():
                found = [at_real_tokens(fused)(**inputs)]
            with rounded_products(layers, ()):
                found.append(at_real_tokens(exact)(**in_float64(inputs)))
            found.append(at_real_tokens(exact)(**in_float64(inputs)))
        self.assertEqual({call.reason for call in calls if call.backend == "triton"}, {IN_FP8})
        assert_accurate_in_fp8(*(out.double().cpu().numpy() for out in found))

    @unittest.skipUnless(installed("peft"), "needs peft")
    def test_a_block_with_lora_stays_in_16_bits(self):
        import peft

        use_fp8_at_any_size(self, host_for(torch.empty(0, device=DEVICE).device).chip)
        stock = tiny_model("BERT", HALF, intermediate_size=48, num_hidden_layers=1)
        inputs, config = tiny_inputs("BERT", stock, HALF), peft.LoraConfig(target_modules=["query"])
        fused = quietly_patched(peft.get_peft_model(stock, config).eval(), fp8=True)
        with torch.no_grad(), use_backend("triton"), self.assertWarnsRegex(UserWarning, "merge them"):
            attention, mlp = explain(fused, **inputs)
        self.assertIn("without FP8, because the block has LoRA adapters", attention.reason)
        self.assertEqual(mlp.reason, IN_FP8)


@thorough
class TrainedModelTest(HuggingFaceTest):
    @each(fp8_accuracy.MODELS)
    def test_embeddings_stay_near(self, name):
        use_fp8_at_any_size(self, host_for(torch.empty(0, device=DEVICE).device).chip)
        found = fp8_accuracy.measure(name, fp8_accuracy.paragraphs()[::8], on_kernels=ON_GPU)
        self.assertGreaterEqual(found.mean, fp8_accuracy.LEAST_MEAN)
        self.assertGreaterEqual(found.worst, fp8_accuracy.LEAST_WORST)
