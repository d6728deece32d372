"""`fused_loss=True`, for every family that has a masked language model."""

import importlib
import re
import unittest
from unittest import mock

import torch
import transformers

from fusedlayers import trace, use_backend
from fusedlayers_torch import patch_model, unpatch_model
from tests.huggingface.support import HuggingFaceTest, model_results, stock_model
from tests.huggingface.tiny_models import BY_NAME, VOCABULARY, quietly_patched, tiny_inputs, tiny_model
from tests.support.environment import DTYPES, for_each


def head_class(name):
    try:
        module = importlib.import_module(BY_NAME[name].module)
    except ModuleNotFoundError:
        return None
    heads = [kind for key, kind in vars(module).items() if key.endswith("ForMaskedLM")]
    return heads[0] if heads and "input_ids" in heads[0].main_input_name else None


HEADS = {name: kind for name in BY_NAME if (kind := head_class(name))}


def labelled(name, model):
    inputs = tiny_inputs(name, model)
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, ::3], labels[1, 2:4] = 7, torch.tensor([VOCABULARY - 1, 0])
    return inputs | {"labels": labels}


def loss_of(model):
    return lambda **inputs: model(**inputs).loss


class MaskedLmTest(HuggingFaceTest):
    def build(self, name="BERT", dtype="float32", **settings):
        if name not in HEADS:
            raise unittest.SkipTest(f"transformers {transformers.__version__} has no {name}")
        stock = tiny_model(name, dtype, HEADS[name], **settings)
        return stock, quietly_patched(stock, skip_padding=True, fused_loss=True), labelled(name, stock)

    def check(self, stock, fused, inputs, dtype="float32", backend="triton"):
        """The encoder is checked elsewhere, so only the loss has to be on the kernels."""
        layers = ["portable" if "Deberta" in type(stock).__name__ else "triton", "triton"] * 2
        calls = self.assert_model_matches(stock, inputs, dtype, fused, [*layers, backend], loss_of)
        self.assertEqual(calls[-1].op, "linear_cross_entropy")
        return calls[-1]

    @for_each(**{re.sub(r"\W", "_", name): name for name in HEADS})
    def test_loss_and_gradients(self, name):
        stock, fused, inputs = self.build(name)
        self.check(
            stock,
            fused,
            inputs | {"num_items_in_batch": torch.tensor(20)} if "DeBERTa" not in name else inputs,
        )

    def test_sixteen_bits(self):
        self.check(*self.build(dtype=DTYPES[-1]), DTYPES[-1])

    def test_the_loss_gets_the_keywords_that_stock_gives_it(self):
        stock, fused, inputs = self.build("ModernBERT")
        self.check(stock, fused, inputs | {"labels": inputs["input_ids"], "ignore_index": 1})

    def test_untied_weights(self):
        self.check(*self.build(tie_word_embeddings=False))

    def test_debertas_newer_head(self):
        self.check(*self.build("DeBERTa-v2", legacy=False))

    def test_the_head_sees_labelled_rows_only_and_returns_no_logits(self):
        _, fused, inputs = self.build()
        with (
            mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear,
            self.on_triton(),
        ):
            out = fused(**inputs)
        self.assertEqual([tuple(call.args[0].shape) for call in linear.call_args_list], [(7, 32)])
        self.assertEqual(list(out), ["loss"])
        self.assertEqual(fused(**inputs, return_dict=False)[0].shape, ())

    def test_evaluation_and_calls_without_labels_return_logits(self):
        stock, fused, inputs = self.build()
        real, unlabelled = inputs["attention_mask"].bool(), inputs | {"labels": None}
        torch.testing.assert_close(fused(**unlabelled).logits[real], stock(**unlabelled).logits[real])
        found, expected = (model.eval()(**inputs) for model in (fused, stock))
        torch.testing.assert_close((found.loss, found.logits[real]), (expected.loss, expected.logits[real]))

    def test_no_label_gives_nan_as_in_stock(self):
        stock, fused, inputs = self.build()
        inputs["labels"].fill_(-100)
        with self.on_triton():
            found = model_results(fused, inputs, loss_of)
        torch.testing.assert_close(found, model_results(stock, inputs, loss_of), equal_nan=True)

    def test_a_hook_on_the_head_gets_the_whole_batch(self):
        stock, fused, inputs = self.build()
        for model in (stock, fused):
            model.cls.predictions.transform.dense.register_forward_hook(lambda _, __, out: out + out[:, :1])
        self.assertIn("has a hook", self.check(stock, fused, inputs, backend="portable").reason)

    def test_a_loss_that_is_chosen_by_its_type(self):
        stock, fused, inputs = self.build("ModernBERT")
        stock.loss_type = fused.loss_type = "ForCausalLM"
        self.assertIn("loss function", self.check(stock, fused, inputs, backend="portable").reason)

    def test_it_can_be_turned_off_again(self):
        stock, fused, inputs = self.build()
        patch_model(fused, skip_padding=True)
        self.assertIn("logits", fused(**inputs))
        unpatch_model(fused)
        self.assertIs(type(fused), type(stock))

    def test_bad_arguments(self):
        _, fused, inputs = self.build()
        with self.assertRaisesRegex(ValueError, "labels must have one entry for each"):
            fused(**inputs | {"labels": inputs["labels"][:1]})
        with self.assertRaisesRegex(TypeError, "fused_loss must be a bool"):
            patch_model(fused, fused_loss="yes")
        with self.warns("fused_loss has no effect on BertModel"):
            patch_model(stock_model(), fused_loss=True)

    def test_compile(self):
        stock, fused, inputs = self.build()
        self.addCleanup(torch.compiler.reset)
        with use_backend("triton"), trace() as calls:
            found = model_results(
                fused,
                inputs,
                lambda model: loss_of(torch.compile(model, fullgraph=True, backend="aot_eager")),
            )
        self.assertEqual(calls[-1][:2], ("linear_cross_entropy", "triton"))
        torch.testing.assert_close(found, model_results(stock, inputs, loss_of), rtol=1e-4, atol=1e-4)
