"""Batches from `DataCollatorWithFlattening`, and models that were loaded with flash or flex attention."""

import copy
from unittest import mock

import torch
import transformers

from fusedlayers import use_backend
from fusedlayers.ops.encoder.segment import SegmentOp
from tests.huggingface.support import FUSED, HuggingFaceTest, assert_matches, model_results
from tests.huggingface.tiny_models import at_real_tokens, quietly_patched, tiny_inputs, tiny_model
from tests.pytorch.support import DEVICE, poisoned_buffers
from tests.support.bounds import checked_addresses
from tests.support.environment import for_each
from tests.support.seeds import rng

TEXTS = [rng(seed).integers(4, 50, length).tolist() for seed, length in enumerate((9, 1, 14))]
each_family = for_each(BERT="BERT", ModernBERT="ModernBERT", Qwen3="Qwen3", EuroBERT="EuroBERT")


def collated(with_bounds):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_bounds)
    batch = collator([{"input_ids": text} for text in TEXTS])
    return {
        name: value.to(DEVICE) if torch.is_tensor(value) else value
        for name, value in batch.items()
        if name != "labels"
    }


def one_by_one(model):
    return lambda **_: torch.cat(
        [model(input_ids=torch.tensor([text], device=DEVICE))[0] for text in TEXTS], 1
    )


def as_if_loaded_with(model, implementation):
    """Loading would check for a GPU and the package, and the fused model calls neither."""
    vars(model.config)["_attn_implementation_internal"] = implementation
    return model


class FlattenedTest(HuggingFaceTest):
    def segment_inputs(self):
        """Collects the names of each planned segment's inputs."""
        names, check = set(), SegmentOp.check
        self.enterContext(
            mock.patch.object(SegmentOp, "check", lambda op: (names.update(op.inputs), check(op)))
        )
        return names

    @each_family
    def test_given_bounds_always_keep_sequences_apart(self, name):
        stock, names = tiny_model(name), self.segment_inputs()
        self.assert_model_matches(stock, collated(True), read_stock=one_by_one)
        self.assertIn("cu_seqlens", names)
        self.assertNotIn("mask", names)

    @each_family
    def test_positions_keep_them_apart_where_stock_does(self, name):
        stock, inputs, names = tiny_model(name), collated(False), self.segment_inputs()
        self.assert_model_matches(stock, inputs)
        with torch.no_grad():
            are_apart = torch.allclose(stock(**inputs)[0], one_by_one(stock)(), atol=1e-4)
        self.assertEqual("cu_seqlens" in names, are_apart)
        self.assertTrue(are_apart or name != "Qwen3")

    @each_family
    def test_layers_that_run_one_by_one_keep_them_apart_too(self, name):
        stock, inputs = tiny_model(name), collated(True) | {"output_hidden_states": True}
        self.assert_model_matches(stock, inputs, read_stock=one_by_one)
        assert_matches(model_results(quietly_patched(stock), inputs), stock, inputs, "float32", one_by_one)

    def test_a_stack_that_cannot_run_as_one_gets_the_stock_masks_after_all(self):
        stock = tiny_model("ModernBERT")
        fused = quietly_patched(stock)
        fused.rotary_emb.register_forward_hook(
            lambda _, __, tables: [table.clone().requires_grad_() for table in tables]
        )
        expected = ["portable", "triton"] * 2
        self.assert_model_matches(
            stock, collated(True), fused=fused, expected=expected, read_stock=one_by_one
        )

    @for_each(
        with_a_cache=("Qwen3", {"use_cache": True}, 1),
        MPNet=("MPNet", {}, 1),
        T5=("T5 encoder", {}, 1),
        two_rows=("BERT", {}, 2),
    )
    def test_a_change_to_one_sequence_reaches_no_other(self, case):
        name, settings, rows = case
        fused, ids = quietly_patched(tiny_model(name, **settings)), collated(True)["input_ids"].view(rows, -1)
        bounds, changed = torch.tensor([0, 7, 12, 24], device=DEVICE), ids.clone()
        changed[0, :7] = 5
        with use_backend("triton", "portable"), torch.no_grad():
            before, after = (
                fused(input_ids=x, cu_seq_lens_q=bounds)[0].flatten(0, 1) for x in (ids, changed)
            )
        torch.testing.assert_close(before[7:], after[7:], rtol=0, atol=0)
        self.assertFalse(torch.allclose(before[:7], after[:7]))

    @for_each(with_the_longest=True, without_it=False)
    def test_compile(self, has_longest):
        stock, inputs = (
            tiny_model("Qwen3", num_hidden_layers=1, layer_types=["full_attention"]),
            collated(True),
        )
        inputs["max_length_q"] = inputs["max_length_q"] if has_longest else None
        self.addCleanup(torch.compiler.reset)
        compiled = torch.compile(quietly_patched(stock), fullgraph=True, backend="aot_eager")
        with self.on_triton(FUSED), torch.no_grad():
            torch.testing.assert_close(compiled(**inputs)[0], one_by_one(stock)(), rtol=1e-4, atol=1e-4)

    def test_inference(self):
        with torch.no_grad():
            self.assert_model_matches(tiny_model("ModernBERT").eval(), collated(True), read_stock=one_by_one)

    def test_bad_bounds_are_named_or_stay_inside_the_rows(self):
        fused, inputs = quietly_patched(tiny_model("BERT")), collated(True)
        with self.assertRaisesRegex(ValueError, "max_length_q=3 cannot hold 24 tokens"):
            fused(**inputs | {"max_length_q": 3})
        with self.assertRaisesRegex(ValueError, "cu_seq_lens_q must be a 1-D integer tensor"):
            fused(**inputs | {"cu_seq_lens_q": [0, 24]})
        wild = torch.tensor([0, 900, 5, 700], dtype=torch.int32, device=DEVICE)
        with self.on_triton(), poisoned_buffers(), checked_addresses():
            self.assertTrue(fused(**inputs | {"cu_seq_lens_q": wild})[0].isfinite().all())

    @for_each(
        flash_bert=("BERT", "flash_attention_2"),
        flash_modernbert=("ModernBERT", "flash_attention_3"),
        flash_qwen=("Qwen3", "flash_attention_2"),
        flex_modernbert=("ModernBERT", "flex_attention"),
    )
    def test_other_implementations_keep_the_kernels_and_skip_padding(self, case):
        (name, implementation), names = case, self.segment_inputs()
        stock = tiny_model(name)
        fused = quietly_patched(as_if_loaded_with(copy.deepcopy(stock), implementation), skip_padding=True)
        self.assert_model_matches(stock, tiny_inputs(name, stock), fused=fused, read=at_real_tokens)
        self.assertIn("cu_seqlens", names)
        self.assert_model_matches(stock, collated(True), fused=fused, read_stock=one_by_one)

    def test_flash_finds_sequences_in_the_positions(self):
        stock = tiny_model("Qwen3")
        fused = quietly_patched(as_if_loaded_with(copy.deepcopy(stock), "flash_attention_2"))
        self.assert_model_matches(stock, collated(False), fused=fused, read_stock=one_by_one)

    def test_flash_layers_that_run_one_by_one(self):
        stock = tiny_model("CLIP text")
        fused = quietly_patched(
            as_if_loaded_with(copy.deepcopy(stock), "flash_attention_2"), skip_padding=True
        )
        inputs = tiny_inputs("CLIP text", stock) | {"output_hidden_states": True}
        self.assert_model_matches(stock, inputs, fused=fused, expected=FUSED * 2, read=at_real_tokens)
