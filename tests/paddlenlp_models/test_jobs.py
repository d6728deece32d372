"""Training with PaddleNLP's Trainer, and the ways to save the result."""

import tempfile
from pathlib import Path

import paddle
from paddle.static import InputSpec
from paddlenlp.trainer import Trainer, TrainingArguments

from fusedlayers_paddle import FusedTransformerEncoder
from tests.paddlenlp_models.support import ON_KERNELS, REAL, ModelTest, build, token_ids
from tests.paddlepaddle.support import patched
from tests.support.environment import ON_GPU, for_each

CLASSIFIER = "ErnieForSequenceClassification"


def weights(model):
    return {name: value.numpy() for name, value in model.state_dict().items()}


class JobsTest(ModelTest):
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())

    def train(self, model):
        """Two steps and an evaluation. Adam would magnify the rounding in gradients that are zero."""
        rows = [{"input_ids": ids, "labels": label} for label, ids in enumerate(token_ids().numpy())]
        arguments = TrainingArguments(
            self.folder,
            device="gpu" if ON_GPU else "cpu",
            max_steps=2,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            recompute=True,
            report_to=["none"],
            disable_tqdm=True,
        )
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        schedule = paddle.optimizer.lr.LambdaDecay(0.1, lambda _: 1.0)
        data = paddle.io.Subset(rows, range(len(rows)))
        trainer = Trainer(
            model, args=arguments, train_dataset=data, eval_dataset=data, optimizers=(optimizer, schedule)
        )
        trainer.train()
        return weights(model) | {"loss": trainer.evaluate()["eval_loss"]}

    def test_the_trainer_reaches_the_stock_weights_with_recompute(self):
        stock = build(CLASSIFIER)
        before = weights(stock)
        with self.on_triton(ON_KERNELS * 5):
            found = self.train(patched(stock, skip_padding=True))
        self.assert_close(found, self.train(stock))
        name = "ernie.encoder.layers.0.linear1.weight"
        self.assertGreater(abs(found[name] - before[name]).max(), 1e-3)

    def test_save_pretrained_writes_the_stock_checkpoint(self):
        stock = build(CLASSIFIER)
        stock.save_pretrained(f"{self.folder}/stock")
        fused = patched(stock, skip_padding=True)
        with self.on_triton(), paddle.no_grad():
            fused(token_ids())
        fused.save_pretrained(f"{self.folder}/fused")
        loaded = type(stock).from_pretrained(f"{self.folder}/fused")
        self.assertNotIsInstance(loaded.ernie.encoder, FusedTransformerEncoder)
        self.assert_close(weights(loaded), weights(stock), tolerance=0)
        self.assertEqual(*(Path(self.folder, name, "config.json").read_text() for name in ("stock", "fused")))

    @for_each(padded=False, skip_padding=True)
    def test_jit_save_with_open_sizes(self, skips):
        stock = build("UIE").eval()
        fused = patched(stock, skip_padding=skips)
        paddle.jit.save(fused, f"{self.folder}/uie", [InputSpec([None, None], "int64")])
        kept = REAL if skips else 1
        expected = {index: x.numpy() * kept for index, x in enumerate(stock(token_ids()))}
        loaded = paddle.jit.load(f"{self.folder}/uie")
        self.assert_close({index: x.numpy() for index, x in enumerate(loaded(token_ids()))}, expected)
        with self.on_triton(ON_KERNELS), paddle.no_grad():
            self.assert_close({index: x.numpy() for index, x in enumerate(fused(token_ids()))}, expected)

    def test_to_static_keeps_the_kernels(self):
        stock = build(CLASSIFIER).eval()
        fused = paddle.jit.to_static(patched(stock, skip_padding=True), backend=None)
        with self.on_triton(ON_KERNELS), paddle.no_grad():
            found = fused(token_ids()).numpy()
        self.assert_close({"logits": found}, {"logits": stock(token_ids()).numpy()})
