"""Fine-tuning: loss curves, gradient checkpointing and Trainer."""

import tempfile

import torch
import transformers

from tests.huggingface.support import (
    FUSED,
    WIDTH,
    HuggingFaceTest,
    model_inputs,
    stock_model,
)
from tests.huggingface.tiny_models import tiny_model
from tests.pytorch.loss_curves import assert_follows_stock, tagging_batches
from tests.pytorch.support import patched, random_tensor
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

    def loss_curve(self, model, rows):
        """Of three steps, each of two batches."""
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                max_steps=3,
                learning_rate=0.3,
                optim="sgd",
                logging_steps=1,
                save_strategy="no",
                use_cpu=not ON_GPU,
                report_to=[],
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(model, arguments, train_dataset=rows)
            trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    def assert_trains_as_stock(self, stock, **options):
        require("accelerate")
        (columns,) = tagging_batches(1, batch=4)
        rows = [{name: values[row] for name, values in columns.items()} for row in range(4)]
        fused = patched(stock, skip_padding=True, **options)
        with self.on_triton() as calls:
            ours = self.loss_curve(fused, rows)
        torch.testing.assert_close(ours, self.loss_curve(stock, rows), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
        self.assertLess(ours[-1], ours[0])
        return {call.op for call in calls}

    def test_trainer_with_lora(self):
        require("peft")
        import peft

        config = peft.LoraConfig(
            r=4, target_modules=["query", "key", "value", "dense"], task_type="TOKEN_CLS"
        )
        self.assert_trains_as_stock(peft.get_peft_model(tagger(), config))

    @for_each(bert="BERT", modernbert="ModernBERT")
    def test_trainer_with_the_fused_loss(self, name):
        head = transformers.BertForMaskedLM if name == "BERT" else transformers.ModernBertForMaskedLM
        ops = self.assert_trains_as_stock(tiny_model(name, head=head), fused_loss=True)
        self.assertIn("linear_cross_entropy", ops)
