"""Patched PaddleNLP models run on the kernels, and give what the stock ones give."""

import pickle
import warnings
import weakref
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddlenlp.peft import LoRAConfig, LoRAModel

from fusedlayers import BackendError, use_backend
from fusedlayers_paddle import bridge, export_checkpoint, patch_model, unpatch_model
from tests.paddlenlp_models.support import (
    LAYERS,
    MLP_ON_KERNELS,
    ON_KERNELS,
    REAL,
    ModelTest,
    build,
    flattened,
    results,
    token_ids,
)
from tests.paddlepaddle.support import copied, patched
from tests.support.environment import for_each
from tests.support.seeds import shifted

for_each_padding = for_each(padded=False, skip_padding=True)


def arrays(outputs):
    return {name: x.numpy() for name, x in flattened(outputs).items()}


class ModelsTest(ModelTest):
    @for_each(ernie="ErnieModel", uie="UIE", bert="BertModel", roberta="RobertaModel")
    def test_outputs_and_gradients(self, name):
        stock = build(name)
        self.assert_as_stock(patched(stock, skip_padding=True), stock, only_real=True)

    def test_without_skip_padding_the_padded_tokens_match_too(self):
        stock = build()
        self.assert_as_stock(patched(stock), stock)

    def test_inference_is_one_plan_and_padding_is_zero(self):
        stock = build().eval()
        fused, options = patched(stock, skip_padding=True), {"attention_mask": paddle.to_tensor(REAL * 1)}
        with paddle.no_grad(), self.on_triton(), mock.patch.object(bridge, "run", wraps=bridge.run) as run:
            found, expected = (
                arrays(model(token_ids(), return_dict=True, **options)) for model in (fused, stock)
            )
        self.assertEqual(run.call_count, 1)
        states = next(iter(expected))
        expected[states] *= REAL[..., None]
        self.assert_close(found, expected)
        np.testing.assert_array_equal(found[states][~REAL], 0)

    def test_uie_finds_no_span_in_skipped_padding(self):
        stock = build("UIE")
        for head in (stock.linear_start, stock.linear_end):
            head.bias.set_value(paddle.ones([1]))
        fused = copied(patched(stock, skip_padding=True))
        with paddle.no_grad(), self.on_triton():
            found = arrays(fused(token_ids()))
        expected = arrays(stock(token_ids()))
        self.assert_close(found, {name: values * REAL for name, values in expected.items()})
        self.assertEqual(unpatch_model(fused), LAYERS)
        self.assertEqual(len(fused.linear_start._forward_post_hooks), 0)
        self.assert_close(arrays(fused(token_ids())), expected, tolerance=0)

    @for_each(uie="UIE", multilingual="UIEM")
    def test_heads_that_are_replaced_after_patching_find_no_span_in_padding(self, name):
        fused = copied(patched(build(name), skip_padding=True))
        fused.linear_end = nn.Linear(32, 1)
        lora = LoRAModel(fused, LoRAConfig(target_modules=["linear_start"], r=2, lora_alpha=4))
        with paddle.no_grad(), self.on_triton(ON_KERNELS):
            found = arrays(lora(input_ids=token_ids()))
        for shares in found.values():
            np.testing.assert_array_equal(shares > 0, REAL)
        unpatch_model(lora)
        self.assertTrue(all(shares.all() for shares in arrays(lora(input_ids=token_ids())).values()))
        self.assertFalse(any(x._forward_pre_hooks or x._forward_post_hooks for x in lora.sublayers()))

    def test_uie_pickles_with_its_guard_and_is_freed_at_once(self):
        fused = pickle.loads(pickle.dumps(patched(build("UIE"), skip_padding=True)))
        fused.linear_start = nn.Linear(32, 1)
        with paddle.no_grad(), self.on_triton(ON_KERNELS):
            np.testing.assert_array_equal(fused(token_ids())[0].numpy() > 0, REAL)
        alive = weakref.ref(fused)
        del fused
        self.assertIsNone(alive())

    def test_bert_made_of_incubate_layers(self):
        stock, fused = build("BertModel"), build("BertModel", fuse=True)
        for ours, theirs in zip(fused.encoder, stock.encoder.layers, strict=True):
            ours.fused_attn._epsilon = ours.ffn._epsilon = theirs.norm1._epsilon
            ours.set_state_dict(export_checkpoint(theirs, "paddle_incubate"))
        for part in ("embeddings", "pooler"):
            getattr(fused, part).set_state_dict(getattr(stock, part).state_dict())
        keys = list(fused.state_dict())
        self.assertEqual(patch_model(fused, skip_padding=True), LAYERS)
        self.assertEqual(list(fused.state_dict()), keys)
        with self.on_triton(ON_KERNELS):
            found = results(fused, only_real=True)
        expected = results(stock, only_real=True)
        shared = [name for name in expected if not name.startswith("encoder.")]
        self.assert_close(*({name: given[name] for name in shared} for given in (found, expected)))


class PaddingReadersTest(ModelTest):
    @for_each(
        gru="SkepCrfForTokenClassification",
        word_tags="ErnieCtmWordtagModel",
        causal="RobertaForCausalLM",
        answers="ErnieForQuestionAnswering",
    )
    def test_the_padding_is_kept_for(self, name):
        stock, ids = build(name).eval(), token_ids()
        given = {
            "SkepCrfForTokenClassification": {"seq_lens": paddle.to_tensor(REAL.sum(1)), "labels": ids % 2},
            "ErnieCtmWordtagModel": {"tag_labels": ids % 2},
            "RobertaForCausalLM": {"labels": ids},
            "ErnieForQuestionAnswering": {"start_positions": ids[:, 0] % 4, "end_positions": ids[:, 1] % 4},
        }[name]
        with self.assertWarnsRegex(UserWarning, f"skip_padding has no effect on {name}") as warned:
            fused = patched(stock, skip_padding=True)
        self.assertIn("tests", warned.filename)
        first_mlp = "portable" if name == "ErnieCtmWordtagModel" else "triton"  # its activation is replaced
        with paddle.no_grad(), self.on_triton(["triton", first_mlp, "triton", "triton"]):
            found = arrays(fused(ids, **given))
        self.assert_close(found, arrays(stock(ids, **given)))

    def test_only_the_layers_under_such_a_head_keep_it(self):
        models = nn.LayerList([build("ErnieForQuestionAnswering"), build("ErnieForTokenClassification")])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "skip_padding")
            self.assertRaises(UserWarning, patch_model, models, skip_padding=True)
            self.assertEqual(patch_model(models), 2 * LAYERS)
        self.assertWarns(UserWarning, patch_model, models, skip_padding=True)
        self.assertEqual([model.ernie.encoder.skip_padding for model in models], [False, True])


class OptionsTest(ModelTest):
    @for_each_padding
    def test_hidden_states(self, skips):
        stock = build()
        fused = patched(stock, skip_padding=skips)
        self.assert_as_stock(fused, stock, only_real=skips, output_hidden_states=True, return_dict=skips)

    @for_each_padding
    def test_attentions_unfuse_only_attention_and_only_for_that_call(self, skips):
        stock = build()
        fused = patched(stock, skip_padding=skips)
        options = {"output_attentions": True, "output_hidden_states": True, "return_dict": not skips}
        calls = self.assert_as_stock(fused, stock, MLP_ON_KERNELS, skips, **options)
        self.assertIn("attention weights", calls[0].reason)
        with paddle.no_grad(), self.on_triton(ON_KERNELS):
            fused(token_ids())
        with use_backend("triton"), self.assertRaisesRegex(BackendError, "attention weights"):
            fused(token_ids(), output_attentions=True)

    def test_a_cache_is_made_and_used(self):
        stock = build()
        fused = patched(stock, skip_padding=True)
        self.assert_as_stock(fused, stock, MLP_ON_KERNELS, use_cache=True, return_dict=True)
        past = stock(token_ids(), use_cache=True, return_dict=True).past_key_values
        options = {"past_key_values": past, "use_cache": True, "output_attentions": True}
        with use_backend("triton", "portable"):
            found = arrays(fused(token_ids()[:, :3], **options))
        self.assert_close(found, arrays(stock(token_ids()[:, :3], **options)))
        with paddle.no_grad(), self.on_triton(ON_KERNELS):
            fused(token_ids())

    @for_each_padding
    def test_recompute_runs_each_layer_again(self, skips):
        stock = build()
        stock.encoder.enable_recompute = True
        self.assert_as_stock(patched(stock, skip_padding=skips), stock, ON_KERNELS * 2, skips)

    def test_recompute_repeats_the_dropout_masks(self):
        fused, found = patched(build(dropout=0.2), skip_padding=True), []
        for recomputes in (False, True):
            fused.encoder.enable_recompute = recomputes
            paddle.seed(shifted(0))
            with self.on_triton(ON_KERNELS * (1 + recomputes)):
                found.append(results(fused, output_hidden_states=True))
        self.assert_close(*found)

    def test_a_hooked_layer_gets_the_padded_batch(self):
        stock = build()
        stock.encoder.layers[0].register_forward_post_hook(lambda _, __, out: out + out.mean(-1, True))
        self.assert_as_stock(patched(stock, skip_padding=True), stock, only_real=True)

    def test_a_further_replacement_of_the_stock_forward_is_called(self):
        stock, forward = build(), nn.TransformerEncoderLayer.forward

        def doubled(self, src, src_mask=None, cache=None, output_attentions=False):
            return forward(self, 2 * src, src_mask, cache, output_attentions)

        with mock.patch.object(nn.TransformerEncoderLayer, "forward", doubled):
            self.assert_as_stock(patched(stock), stock, ["portable"] * 2 * LAYERS, output_attentions=True)
