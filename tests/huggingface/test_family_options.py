"""The options of single families, and the ways in which their base models differ."""

import copy
import pickle
import warnings
from unittest import mock

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedlayers import BackendError, trace, use_backend
from fusedlayers_torch import patch_model, unpatch_model
from tests.huggingface.support import FUSED, HuggingFaceTest, model_inputs, model_results
from tests.huggingface.tiny_models import at_real_tokens, quietly_patched, tiny_inputs, tiny_model
from tests.pytorch.support import DEVICE, random_tensor, randomized
from tests.support.environment import DTYPES, for_each
from tests.support.seeds import shifted

HALF = DTYPES[-1]
GATED = {
    "T5 encoder": {"feed_forward_proj": "gated-gelu"},
    "DINOv2": {"use_swiglu_ffn": True},
    "DINOv3": {"use_gated_mlp": True},
}


def each(*names):
    return for_each(**{name.replace(" ", "_"): name for name in names})


class OptionsTest(HuggingFaceTest):
    def check(
        self,
        name,
        dtype="float32",
        inputs=None,
        expected=FUSED * 2,
        skip_padding=True,
        stock=None,
        **settings,
    ):
        stock = tiny_model(name, dtype, **settings) if stock is None else stock
        fused, inputs = (
            quietly_patched(stock, skip_padding=skip_padding),
            inputs or tiny_inputs(name, stock, dtype),
        )
        return self.assert_model_matches(stock, inputs, dtype, fused, expected, at_real_tokens)

    @each("ModernBERT", "Gemma 3", "Qwen3", "MPNet", "CLIP text", "BEiT", "DINOv3")
    def test_sixteen_bits(self, name):
        self.check(name, HALF)

    @each("ModernBERT", "Gemma 3", "Qwen3", "MPNet", "T5 encoder")
    def test_padding_that_is_not_skipped(self, name):
        self.check(name, skip_padding=False)

    @each("ModernBERT", "Qwen3", "MPNet")
    def test_several_tiles_with_holes(self, name):
        inputs = model_inputs(padding="holes", batch=2, length=150)
        inputs["attention_mask"][:, 0] = 1  # so that each causal query sees a key
        self.check(name, inputs=inputs, max_position_embeddings=160)

    @each(*GATED)
    def test_gated_mlp(self, name):
        self.check(name, **GATED[name])

    def test_bidirectional_gemma_that_a_call_makes_causal(self):
        self.check("Gemma 3", inputs=model_inputs(padding="") | {"is_causal": True})

    @each("Gemma 3", "Qwen3", "ModernBERT")
    def test_windows_after_a_layer_is_removed(self, name):
        kinds = ["sliding_attention", "full_attention", "sliding_attention"]
        stock = tiny_model(name, num_hidden_layers=3, layer_types=kinds)
        del stock.layers[0]
        self.check(name, stock=stock)

    @each("Gemma 3", "ModernBERT")
    def test_a_layer_s_type_that_changes_after_a_call(self, name):
        stock = tiny_model(name, layer_types=["sliding_attention", "full_attention"])
        fused, inputs = quietly_patched(stock), tiny_inputs(name, stock)
        with self.on_triton():
            fused(**inputs)
        for model in (stock, fused):
            if name == "ModernBERT":
                model.layers[0].attention_type = "full_attention"
            else:
                model.config.layer_types[0] = "full_attention"
        self.assert_model_matches(stock, inputs, fused=fused, read=at_real_tokens)

    def test_albert_stays_fused_beside_a_keyword_that_it_ignores(self):
        stock = tiny_model("ALBERT")
        inputs = tiny_inputs("ALBERT", stock)
        self.check("ALBERT", stock=stock, inputs=inputs | {"modality": "text"})

    def test_t5_whose_first_block_has_no_bias(self):
        stock = tiny_model("T5 encoder")
        stock.encoder.block = stock.encoder.block[::-1]
        self.check("T5 encoder", stock=stock)

    def test_causal_gemma_with_left_padding(self):
        self.check("Gemma 3", inputs=model_inputs(padding="left"), use_bidirectional_attention=False)

    @each("Qwen3", "CLIP text")
    def test_causal_without_a_mask(self, name):
        inputs = model_inputs(padding="")
        self.check(name, inputs=inputs)
        self.check(name, inputs=inputs | {"output_hidden_states": True})

    def test_a_full_mask_takes_the_place_of_causality_and_the_window(self):
        stock, inputs = tiny_model("Qwen3"), model_inputs(padding="")
        inputs["attention_mask"] = torch.ones(3, 1, 13, 13, dtype=torch.bool, device=DEVICE)
        self.assert_model_matches(stock, inputs)

    def test_causality_that_is_turned_off_by_the_config(self):
        stock = tiny_model("Qwen3")
        stock.config.is_causal = False
        self.check("Qwen3", stock=stock)
        self.check("Qwen3", inputs=model_inputs(padding=""), stock=stock)

    def test_a_window_that_is_changed_in_the_config(self):
        stock = tiny_model("ModernBERT")
        stock.config.local_attention = 14
        self.check("ModernBERT", stock=stock)

    def test_a_replaced_mask_function_is_called(self):
        module = transformers.models.qwen3.modeling_qwen3
        with mock.patch.object(
            module, "create_causal_mask", lambda **_: torch.zeros(1, 1, 14, 14, device=DEVICE)
        ):
            self.check("Qwen3", skip_padding=False)

    def test_a_cache_is_filled_by_the_stock_code(self):
        stock = tiny_model("Qwen3", head=transformers.Qwen3ForCausalLM, use_cache=True).eval()
        ids, options = model_inputs()["input_ids"][:1], {"max_new_tokens": 3, "do_sample": False}
        with use_backend("triton"), trace() as calls:
            found = quietly_patched(stock).generate(ids, **options)
        self.assertEqual(found.tolist(), stock.generate(ids, **options).tolist())
        self.assertRegex(calls[0].reason, "(cache|past_key_values) is given")

    def test_esm_with_absolute_positions(self):
        self.check("ESM", position_embedding_type="absolute")

    @each("ModernBERT", "T5 encoder", "BEiT")
    def test_gradient_checkpointing(self, name):
        stock = tiny_model(name)
        stock.gradient_checkpointing_enable({"use_reentrant": False})
        self.check(name, expected=FUSED * 4, stock=stock)

    @each("ModernBERT", "T5 encoder", "DINOv2")
    def test_autocast(self, name):
        stock = tiny_model(name)

        def read(model):
            def call(**inputs):
                with torch.autocast(DEVICE, getattr(torch, HALF), enabled=model.dtype == torch.float32):
                    return at_real_tokens(model)(**inputs)

            return call

        fused = quietly_patched(stock, skip_padding=True)
        self.assert_model_matches(stock, tiny_inputs(name, stock), HALF, fused, read=read)

    @for_each(ModernBERT="ModernBERT", T5="T5 encoder", DINOv3="DINOv3")
    def test_compile(self, name):
        stock = tiny_model(name)
        inputs, fused = tiny_inputs(name, stock), quietly_patched(stock, skip_padding=True)
        with self.on_triton(FUSED * 2):
            found = model_results(
                fused,
                inputs,
                lambda model: at_real_tokens(torch.compile(model, fullgraph=True, backend="aot_eager")),
            )
            torch.compiler.reset()
        torch.testing.assert_close(found, model_results(stock, inputs, at_real_tokens), rtol=1e-4, atol=1e-4)

    def test_layerdrop_leaves_out_the_layers_that_stock_does(self):
        stock = tiny_model("wav2vec2", layerdrop=0.5, num_hidden_layers=6)
        models, inputs, found = (
            (quietly_patched(stock, skip_padding=True), stock),
            tiny_inputs("wav2vec2", stock),
            [],
        )
        with self.on_triton() as calls, torch.no_grad():
            for model in models:
                torch.manual_seed(0)
                found.append(at_real_tokens(model)(**inputs))
        self.assertIn(len(calls) // 2, range(1, 6))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)

    def test_drop_path_drops_whole_sequences_and_backward_follows(self):
        stock = tiny_model("BEiT", drop_path_rate=0.5)
        fused, pixels, rate = quietly_patched(stock), random_tensor(24, 3, 12, 12), 0.5
        torch.manual_seed(shifted(0))
        with self.on_triton():
            ours = model_results(fused, {"pixel_values": pixels})

        def with_kept(kept):
            """The stock model, whose second layer keeps its two branches as `kept` [2, batch] says."""
            factors = iter(kept[..., None, None] / (1 - rate))
            with mock.patch.object(stock.layers[1].drop_path, "forward", lambda x: x * next(factors)):
                return model_results(stock, {"pixel_values": pixels})

        choices = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]], device=DEVICE)
        errors = [
            abs(with_kept(pair[:, None].expand(2, 24))["output"] - ours["output"]).max((1, 2))
            for pair in choices
        ]
        kept = choices[torch.stack([torch.from_numpy(error) for error in errors]).argmin(0)].T
        self.assertTrue(all(4 <= count <= 20 for count in kept.sum(1).tolist()), kept)
        self.assertFalse(torch.equal(*kept))
        torch.testing.assert_close(ours, with_kept(kept), rtol=1e-3, atol=1e-3)

    def test_fp16_is_clamped_in_inference_and_left_to_stock_in_training(self):
        stock = tiny_model("Whisper encoder", "float16", encoder_layers=1)
        stock.layer_norm = torch.nn.Identity()
        stock.layers[0].fc2.bias.data[:2] = stock.layers[0].self_attn.out_proj.bias.data[:2] = torch.tensor(
            [5e4, -5e4]
        )
        fused, inputs = quietly_patched(stock), tiny_inputs("Whisper encoder", stock, "float16")
        with torch.no_grad(), self.on_triton(FUSED):
            found, expected = (model(**inputs)[0][..., :2] for model in (fused, stock))
        self.assertEqual(expected[0, 0].tolist(), [64512, -64512])
        self.assertTrue(torch.equal(found, expected))
        with use_backend("triton"), self.assertRaisesRegex(BackendError, "clamps its fp16 result"):
            fused(**inputs)

    def test_t5_with_its_output_weights_in_fp32_runs_the_stock_layers(self):
        stock = tiny_model("T5 encoder", "float16").eval()
        for block in stock.encoder.block:
            block.layer[1].DenseReluDense.wo.float()
        inputs = tiny_inputs("T5 encoder", stock)
        # The patched model's bias is contiguous, for which a GPU would pick another attention kernel.
        with torch.no_grad(), use_backend("triton", "portable"), sdpa_kernel(SDPBackend.MATH):
            self.assertTrue(torch.equal(quietly_patched(stock)(**inputs)[0], stock(**inputs)[0]))

    def test_an_encoder_decoder_has_its_encoder_fused_and_says_so(self):
        stock = tiny_model(
            "T5 encoder",
            head=transformers.T5ForConditionalGeneration,
            num_decoder_layers=1,
            decoder_start_token_id=2,
        )
        fused, inputs = copy.deepcopy(stock), tiny_inputs("T5 encoder", stock)
        with self.warns("fused only part of T5ForConditionalGeneration.*1 of class T5Block"):
            self.assertEqual(patch_model(fused, skip_padding=True), 2)
        self.assert_model_matches(
            stock, inputs | {"labels": inputs["input_ids"][:, :5].contiguous()}, fused=fused
        )

    def test_siglip_keeps_the_padding_that_it_pools(self):
        stock = tiny_model("SigLIP text")
        fused = copy.deepcopy(stock)
        with self.warns("skip_padding has no effect on SiglipTextModel"):
            patch_model(fused, skip_padding=True)
        read = lambda model: lambda **inputs: model(**inputs).pooler_output  # noqa: E731
        self.assert_model_matches(stock, tiny_inputs("SigLIP text", stock), fused=fused, read=read)

    @for_each(
        adapter=(
            "wav2vec2",
            "Wav2Vec2ForCTC",
            {"add_adapter": True, "output_hidden_size": 32, "num_adapter_layers": 1},
        ),
        speakers=(
            "wav2vec2",
            "Wav2Vec2ForXVector",
            {"tdnn_dim": (8,), "tdnn_kernel": (3,), "tdnn_dilation": (2,)},
        ),
        frames=("wav2vec2", "Wav2Vec2ForAudioFrameClassification", {}),
        language_model=("Qwen3", "Qwen3ForCausalLM", {}),
        summary=("ELECTRA", "ElectraForMultipleChoice", {"summary_type": "last"}),
    )
    def test_a_head_that_reads_padding_keeps_it(self, case):
        name, head, settings = case
        stock = tiny_model(name, head=getattr(transformers, head), **settings).eval()
        fused, inputs = copy.deepcopy(stock), tiny_inputs(name, stock)
        inputs = {key: value[None] for key, value in inputs.items()} if "Choice" in head else inputs
        with self.warns(f"skip_padding has no effect on {head.removesuffix('ForCTC')}"):
            patch_model(fused, skip_padding=True)
        with torch.no_grad():
            self.assert_model_matches(stock, inputs, fused=fused)

    @for_each(Qwen3="Qwen3", MPNet="MPNet", ModernBERT="ModernBert")
    def test_padding_gets_no_share_of_an_answer(self, prefix):
        name = prefix.replace("Bert", "BERT")
        stock = tiny_model(name, head=getattr(transformers, f"{prefix}ForQuestionAnswering"))
        inputs = tiny_inputs(name, stock)
        found = quietly_patched(stock, skip_padding=True)(**inputs).start_logits
        torch.testing.assert_close(
            found, stock(**inputs).start_logits.masked_fill(inputs["attention_mask"] == 0, -1e4)
        )

    def test_both_towers_of_clip(self):
        text, vision = (tiny_model(name) for name in ("CLIP text", "CLIP vision"))
        config = transformers.CLIPConfig(
            text_config=text.config.to_dict(), vision_config=vision.config.to_dict(), projection_dim=8
        )
        stock = randomized(transformers.CLIPModel(config)).to(DEVICE)
        fused, inputs = (
            copy.deepcopy(stock),
            tiny_inputs("CLIP text", text) | tiny_inputs("CLIP vision", vision),
        )
        with warnings.catch_warnings(action="error"):
            self.assertEqual(patch_model(fused, skip_padding=True), 4)
        self.assert_model_matches(stock, inputs, fused=fused, expected=FUSED * 4)

    def test_deberta_says_that_only_its_mlp_is_fused(self):
        with self.warns("fused only the MLP of DeBERTa-v2.*skip_padding has no effect"):
            patch_model(tiny_model("DeBERTa-v2"), skip_padding=True)

    @for_each(MPNet="MPNet", ModernBERT="ModernBERT")
    def test_pickling_and_unpatching(self, name):
        stock = tiny_model(name)
        fused = pickle.loads(pickle.dumps(quietly_patched(stock, skip_padding=True)))
        self.assert_skips_padding_before_any_norm(stock, fused, tiny_inputs(name, stock))
        self.assertEqual(unpatch_model(fused), 2)
        self.assertEqual(list(map(type, fused.modules())), list(map(type, stock.modules())))

    def assert_skips_padding_before_any_norm(self, stock, fused, inputs):
        self.assert_model_matches(stock, inputs, fused=fused, read=at_real_tokens)
        with torch.no_grad():
            padded = fused(**inputs)[0][inputs["attention_mask"] == 0]
        self.assertTrue(torch.equal(padded, padded[:1].expand_as(padded)))
