"""Fine-tuning: loss curves, gradient checkpointing, Trainer and LoRA."""

import copy
import tempfile

import numpy as np
import torch
import transformers

from fusedlayers_torch import patch_model
from tests.environment import ON_GPU, for_each, needs_gpu, require
from tests.huggingface.support import (
    FUSED,
    ORIGINAL_ATTENTION,
    HuggingFaceTest,
    model_inputs,
    model_results,
    stock_model,
)
from tests.pytorch.support import DEVICE, patched, randomized


def tagging_batches(steps, batch=4, length=13):
    """Each token's tag is its id modulo 4, but one tag in ten is noise, so the loss cannot reach zero."""
    generator = np.random.default_rng(5)
    for _ in range(steps):
        ids = generator.integers(3, 15, (batch, length))
        visible = np.arange(length) < generator.integers(4, length + 1, (batch, 1))
        tags = np.where(generator.random(ids.shape) < 0.1, generator.integers(0, 4, ids.shape), ids % 4)
        columns = {"input_ids": ids, "attention_mask": visible * 1, "labels": np.where(visible, tags, -100)}
        yield {name: torch.from_numpy(values) for name, values in columns.items()}


def loss_curve(model, steps, autocast):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for batch in tagging_batches(steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return np.array(losses)


def tagger(family="Bert", layers=1):
    return stock_model(family, "ForTokenClassification", layers=layers, num_labels=4)


class LossCurveTest(HuggingFaceTest):
    def assert_follows_stock(self, stock, steps, autocast):
        with self.on_triton(FUSED * stock.config.num_hidden_layers * steps):
            ours = loss_curve(patched(stock, skip_padding=True), steps, autocast)
        theirs, in_fp32 = (loss_curve(copy.deepcopy(stock), steps, setting) for setting in (autocast, False))
        end, stock_end, fp32_end = (curve[-steps // 10 :].mean() for curve in (ours, theirs, in_fp32))
        self.assertLess(stock_end, theirs[0] / 2)
        self.assertLessEqual(abs(end - stock_end), max(0.02 * stock_end, abs(stock_end - fp32_end)))

    def test_fp32(self):
        self.assert_follows_stock(tagger(), 30, autocast=False)

    @for_each(Bert="Bert", Gte="Gte")
    @needs_gpu
    def test_bf16_autocast(self, family):
        self.assert_follows_stock(tagger(family, layers=2), 100, autocast=True)


class TrainingToolTest(HuggingFaceTest):
    @for_each(reentrant=True, not_reentrant=False)
    def test_checkpointing_replays_dropout(self, reentrant):
        def gradients(checkpointed, expected):
            model = patched(stock_model(dropout=0.2), skip_padding=True)
            if checkpointed:
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            torch.manual_seed(0)
            with self.on_triton(expected):
                model(**model_inputs()).last_hidden_state.sin().sum().backward()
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
