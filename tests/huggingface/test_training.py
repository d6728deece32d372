"""Fine-tuning: loss curves, gradient checkpointing, Trainer and LoRA."""

import tempfile

import numpy as np
import torch
import transformers

from fusedlayers_torch import patch_model
from tests.huggingface.support import (
    FUSED,
    ORIGINAL_ATTENTION,
    WIDTH,
    HuggingFaceTest,
    model_inputs,
    model_results,
    stock_model,
)
from tests.pytorch.loss_curves import assert_follows_stock, tagging_batches
from tests.pytorch.support import patched, random_tensor, randomized
from tests.support.environment import ON_GPU, for_each, needs_gpu, require
from tests.support.seeds import shifted


def tagger(family="Bert", layers=1):
    return stock_model(family, "ForTokenClassification", layers=layers, num_labels=4)


class LossCurveTest(HuggingFaceTest):
    def test_fp32(self):
        assert_follows_stock(self, tagger(), 1, 30, autocast=False)

    @for_each(Bert="Bert", Gte="Gte")
    @needs_gpu
    def test_bf16_autocast(self, family):
        assert_follows_stock(self, tagger(family, layers=2), 2, 100, autocast=True)


class TrainingToolTest(HuggingFaceTest):
    @for_each(reentrant=True, not_reentrant=False)
    def test_checkpointing_replays_dropout(self, reentrant):
        # Given ids, a model without checkpoints would run its embeddings, and draw their mask, in the plan.
        inputs = model_inputs() | {"input_ids": None, "inputs_embeds": random_tensor(3, 13, WIDTH)}

        def gradients(checkpointed, expected):
            model = patched(stock_model(dropout=0.2), skip_padding=True)
            if checkpointed:
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            torch.manual_seed(shifted(0))
            with self.on_triton(expected):
                model(**inputs).last_hidden_state.sin().sum().backward()
            return {name: parameter.grad for name, parameter in model.encoder.named_parameters()}

        # A reentrant checkpoint first runs as inference, whose products sum in another order.
        tolerance = 1e-4 if reentrant else 0
        replayed, plain = gradients(True, FUSED * 4), gradients(False, FUSED * 2)
        torch.testing.assert_close(replayed, plain, atol=tolerance, rtol=0)

    def test_trainer(self):
        require("accelerate")
        (columns,) = tagging_batches(1, batch=6)
        rows = [{name: values[row] for name, values in columns.items()} | {"text": "a"} for row in range(6)]

        def train(model):
            with tempfile.TemporaryDirectory() as folder:
                arguments = transformers.TrainingArguments(
                    folder,
                    per_device_train_batch_size=3,
                    num_train_epochs=1,
                    learning_rate=0.1,
                    optim="sgd",
                    gradient_checkpointing=True,
                    use_cpu=not ON_GPU,
                    report_to=[],
                    disable_tqdm=True,
                )
                trainer = transformers.Trainer(model, arguments, train_dataset=rows)
                trainer.train()
                return trainer.evaluate(rows)["eval_loss"], model.state_dict()

        stock = tagger()
        fused, before = patched(stock, skip_padding=True), stock.classifier.weight.clone()
        with self.on_triton(FUSED * 5):  # two steps, each run twice, and one evaluation
            ours = train(fused)
        torch.testing.assert_close(ours, train(stock))
        self.assertFalse(torch.equal(stock.classifier.weight, before))

    @for_each(
        attention=(["query", "value"], ORIGINAL_ATTENTION),
        mlp=(["intermediate.dense"], ["triton", "portable"]),
    )
    def test_lora(self, case):
        require("peft")
        import peft

        targets, backends = case

        def with_lora(model):
            return randomized(peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets)))

        stock, inputs = with_lora(stock_model()), model_inputs()
        patched_first = stock_model()
        patch_model(patched_first, skip_padding=True)
        calls = self.assert_skips_padding(
            stock, inputs, fused=with_lora(patched_first), expected=backends * 2
        )
        self.assertIn("peft", calls[backends.index("portable")].reason)

        fused = patched(stock.eval(), skip_padding=True)
        with torch.no_grad():
            self.assert_skips_padding(stock, inputs, fused=fused, expected=backends * 2)
            adapted = model_results(stock, inputs)["output"]
            with stock.disable_adapter():
                self.assertGreater(np.abs(model_results(stock, inputs)["output"] - adapted).max(), 0.1)
            self.assert_skips_padding(stock.merge_and_unload(), inputs, fused=fused.merge_and_unload())
