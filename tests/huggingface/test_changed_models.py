"""Loops, hooks and replaced code in a transformers model get what they would get in the stock one."""

from unittest import mock

import torch
import transformers
from transformers.models.bert import modeling_bert

from fusedlayers import use_backend
from tests.huggingface.support import FUSED, ORIGINAL_ATTENTION, HuggingFaceTest, model_inputs, stock_model
from tests.pytorch.support import DEVICE, patched
from tests.support.environment import for_each, require

ORIGINAL_MLP = ["triton", "portable"]


def with_loop(loop):
    class Encoder(modeling_bert.BertEncoder):
        def forward(self, hidden, attention_mask=None, **kwargs):
            hidden = loop(lambda index, *given: self.layer[index](*given, **kwargs), hidden, attention_mask)
            return transformers.modeling_outputs.BaseModelOutputWithPastAndCrossAttentions(hidden)

    model = stock_model(layers=3)
    model.encoder.__class__ = Encoder
    return model


class LoopTest(HuggingFaceTest):
    @for_each(
        exits_early=(lambda run, x, mask: run(1, run(0, x, mask), mask), slice(None)),
        runs_backwards=(lambda run, x, mask: run(0, run(2, x, mask), mask), slice(None)),
        mixes_positions=(lambda run, x, mask: run(1, run(0, x, mask).cumsum(1), mask), slice(None)),
        drops_sequences=(lambda run, x, mask: run(1, run(0, x, mask)[1:], mask[1:]), slice(1, None)),
    )
    def test_a_loop_that(self, variant):
        loop, kept = variant
        stock, inputs = with_loop(loop), model_inputs()
        real = inputs["attention_mask"][kept].bool()
        with self.on_triton(FUSED * 2):
            out = patched(stock, skip_padding=True)(**inputs)[0]
        torch.testing.assert_close(out[real], stock(**inputs)[0][real], atol=1e-4, rtol=0)

    def test_a_loop_that_drops_sequences_but_not_their_masks_raises(self):
        fused = patched(with_loop(lambda run, x, mask: run(1, run(0, x, mask)[1:], mask)), skip_padding=True)
        with self.on_triton(FUSED), self.assertRaisesRegex(ValueError, "attention_mask must have shape"):
            fused(**model_inputs())

    def test_one_layer_in_two_places(self):
        stock = stock_model()
        stock.encoder.layer[1] = stock.encoder.layer[0]
        self.assert_skips_padding(stock, model_inputs())


class ChangeTest(HuggingFaceTest):
    @for_each(
        an_mlp=("encoder.layer.0.intermediate", ORIGINAL_MLP + FUSED),
        the_embeddings=("embeddings", FUSED * 2),
        a_table=("embeddings.word_embeddings", FUSED * 2),
        their_norm=("embeddings.LayerNorm", FUSED * 2),
    )
    def test_a_hook_added_after_a_call_sees_the_padded_batch_in(self, variant):
        path, expected = variant
        stock, inputs = stock_model(), model_inputs()
        fused, factors = (
            patched(stock, skip_padding=True),
            torch.arange(39, device=DEVICE).view(3, 13, 1) / 39,
        )
        with self.on_triton(), torch.no_grad():
            fused(**inputs)
        for model in (stock, fused):
            model.get_submodule(path).register_forward_hook(lambda _, __, out: out * (1 + factors))
        self.assert_skips_padding(stock, inputs, fused=fused, expected=expected)

    def test_a_replaced_function_inside_an_activation(self):
        stock = stock_model(layers=1)
        stock.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.tanh
        with use_backend("triton", "portable"):
            out = patched(stock)(**model_inputs())[0]
        torch.testing.assert_close(out, stock(**model_inputs())[0], atol=2e-5, rtol=0)

    @for_each(
        output=(modeling_bert.BertSelfOutput, ORIGINAL_ATTENTION),
        intermediate=(modeling_bert.BertIntermediate, ORIGINAL_MLP),
        layer=(modeling_bert.BertLayer, ["portable"] * 2),
        embeddings=(modeling_bert.BertEmbeddings, FUSED),
    )
    def test_a_forward_replaced_on_the_class_of_the(self, variant):
        owner, expected = variant
        stock, inputs, original = stock_model(layers=1), model_inputs(), owner.forward
        fused = patched(stock, skip_padding=True)
        with self.on_triton():
            fused(**inputs)
        with mock.patch.object(owner, "forward", lambda *given, **named: original(*given, **named).tanh()):
            self.assert_skips_padding(stock, inputs, fused=fused, expected=expected)

    def test_adapters_chosen_for_each_sequence(self):
        require("peft")
        import peft

        config = peft.LoraConfig(r=2, target_modules=["intermediate.dense"], init_lora_weights=False)
        stock = peft.get_peft_model(stock_model(layers=1), config).eval()
        inputs = model_inputs() | {"adapter_names": ["default", "__base__", "default"]}
        with self.on_triton(ORIGINAL_MLP), torch.no_grad():
            out = patched(stock, skip_padding=True)(**inputs)[0]
        expected = stock(**inputs)[0] * inputs["attention_mask"][..., None]
        torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)


class AnswerTest(HuggingFaceTest):
    @for_each(Bert="Bert", Roberta="Roberta", DistilBert="DistilBert")
    def test_padding_gets_no_share_of_an_answer(self, family):
        stock, inputs = stock_model(family, "ForQuestionAnswering", layers=1).eval(), model_inputs()
        targets = torch.tensor([2, 1, 99], device=DEVICE)  # the last lies beyond the text
        with self.on_triton(FUSED):
            out = patched(stock, skip_padding=True)(**inputs, start_positions=targets, end_positions=targets)
        padding, expected = inputs["attention_mask"] == 0, stock(**inputs)
        losses = []
        for name in ("start_logits", "end_logits"):
            logits = expected[name].masked_fill(padding, -torch.inf)
            torch.testing.assert_close(out[name].softmax(1), logits.softmax(1))
            losses.append(torch.nn.functional.cross_entropy(logits[:2], targets[:2]))
        torch.testing.assert_close(out.loss, sum(losses) / 2)
