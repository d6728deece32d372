"""Times `Trainer` and `SentenceTransformer.encode` from texts to results, stock or patched."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from benchmarks import job_runs, texts, timing
from benchmarks.job_variants import FUSED, Options
from benchmarks.jobs import MINILM, SHORT, Job, stock_model
from benchmarks.workers import Figures
from fusedlayers_torch import patch_model


def _quiet() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _train(job: Job, variant: str, options: Options) -> Iterator[Figures]:
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    _quiet()
    run, figures = job_runs.prepared(job, variant, options)
    del run.optimizer
    warm_up, timed = 4 * job.steps, 6 * job.steps
    tokenizer, marks = texts.tokenizer(job), []
    examples = texts.texts(job, (warm_up + timed) * job.batch, seed=0)

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        tokens = tokenizer([row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt")
        return {**tokens, "labels": torch.tensor([row["label"] for row in rows])}

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step in (warm_up, warm_up + timed):
                timing.synchronize()
                marks.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=job.batch,
            max_steps=warm_up + timed,
            learning_rate=2e-5,
            bf16=True,
            optim="adamw_torch_fused",
            use_cpu=options.device == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        if arguments.n_gpu > 1:
            raise RuntimeError("Trainer would use several GPUs: choose one with CUDA_VISIBLE_DEVICES")
        dataset: Any = [{"text": text, "label": index % 2} for index, text in enumerate(examples)]
        trainer = Trainer(run.model, arguments, collate, train_dataset=dataset, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        yield figures

        add_microseconds = timing.add_microseconds(options.device)
        loss = trainer.train().training_loss
        if not (math.isfinite(loss) and loss > 0):  # Trainer counts a step's NaN as the mean so far
            raise RuntimeError(f"the training loss is {loss}")
        yield {"ms": 1e3 * (marks[1] - marks[0]) / timed, "loss": loss, "add_microseconds": add_microseconds}


def _encode(job: Job, variant: str, options: Options) -> Iterator[Figures]:
    from sentence_transformers import SentenceTransformer

    _quiet()
    torch.set_num_threads(1)
    if variant != FUSED:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a plan for each new shape
    with tempfile.TemporaryDirectory() as folder:
        stock: Any = stock_model(job, "cpu")
        stock.save_pretrained(folder)
        texts.tokenizer(job).save_pretrained(folder)
        model: Any = SentenceTransformer(folder, device=options.device, local_files_only=True)  # mean pooling
    model.max_seq_length = job.cap

    def encode(some: list[str]) -> torch.Tensor:
        return torch.as_tensor(model.encode(some, batch_size=job.batch, show_progress_bar=False))

    first = texts.texts(job, job.steps * job.batch, seed=0)
    warm_up, timed = (texts.texts(job, 4 * len(first), seed) for seed in (1, 2))
    model.float()
    expected = encode(first)
    model.half()
    allowed = 2 * (encode(first) - expected).norm() + 2e-3 * expected.norm()
    if variant == FUSED:
        patch_model(model, skip_padding=True)
    if not (encode(first) - expected).norm() <= allowed:
        raise RuntimeError("the embeddings are further from those of fp32 than stock's are")
    torch.cuda.empty_cache()
    yield {}

    add_microseconds = timing.add_microseconds(options.device)
    encode(warm_up)
    start = time.perf_counter()
    encode(timed)  # its result is on the host, so it has waited for the GPU
    seconds = time.perf_counter() - start
    yield {"ms": 1e3 * seconds * job.batch / len(timed), "add_microseconds": add_microseconds}


class App(NamedTuple):
    name: str
    title: str
    job: Job
    measure: Callable[[Job, str, Options], Iterator[Figures]]


APPS = [
    App("Trainer", "`Trainer`, BERT-base, short texts", SHORT, _train),
    App("encode", "`SentenceTransformer.encode`, MiniLM-L6", MINILM, _encode),
]
