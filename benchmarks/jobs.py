"""The whole jobs: their models, and their batches."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]
VOCABULARY = 30522
_SIGMA = 0.6  # of a length's logarithm
_SHORTEST = 4
_LABELLED, IGNORED = 0.15, -100  # the share of a masked LM's tokens that have a label, and the others' label


class Job(NamedTuple):
    label: str
    title: str
    training: bool
    batch: int
    median: int  # length in tokens; 0 for images
    cap: int
    steps: int  # in a round, which is a fair sample of the lengths
    config: tuple[tuple[str, int], ...] = ()  # what differs from the default
    model: str = ""  # a class of transformers, if it is not BERT's or ViT's usual one
    lora_rank: int = 0

    @property
    def name(self) -> str:
        return f"{self.label} {'tuning' if self.training else 'embedding'}"

    @property
    def is_text(self) -> bool:
        return self.cap > 0

    @property
    def is_masked_lm(self) -> bool:
        return self.model.endswith("ForMaskedLM")

    def tiny(self) -> "Job":
        config = _sizes(layers=1, width=64, heads=2) + (() if self.is_text else (("image_size", 32),))
        config += (("num_key_value_heads", 1),) if "num_key_value_heads" in dict(self.config) else ()
        return self._replace(batch=12, median=self.median and 10, cap=self.cap and 24, steps=3, config=config)


def _sizes(layers: int, width: int, heads: int) -> tuple[tuple[str, int], ...]:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    return tuple(zip(names, (layers, width, heads, 4 * width), strict=True))


SHORT = Job("BERT-short", "BERT-base tuning, short texts", True, 32, 40, 128, 16)
MINILM = Job("MiniLM", "MiniLM-L6 embedding", False, 32, 60, 256, 64, _sizes(layers=6, width=384, heads=12))
LONG = Job("BERT-long", "BERT-base tuning, long texts", True, 32, 200, 512, 16)
_QWEN3_SIZES = (
    *_sizes(layers=28, width=1024, heads=16)[:3],
    ("intermediate_size", 3072),
    ("num_key_value_heads", 8),
)
JOBS = [
    SHORT,
    LONG,
    MINILM,
    Job("BERT-base", "BERT-base embedding", False, 64, 150, 512, 64),
    Job("ViT", "ViT-B/16 tuning", True, 64, 0, 0, 8),
    Job(
        "ModernBERT",
        "ModernBERT-base tuning",
        True,
        16,
        300,
        1024,
        16,
        model="ModernBertForSequenceClassification",
    ),
    LONG._replace(label="LoRA", title="BERT-base with LoRA, long texts", lora_rank=16),
    LONG._replace(label="masked-LM", title="BERT-base masked LM, long texts", model="BertForMaskedLM"),
    Job("MPNet", "MPNet-base embedding", False, 64, 150, 384, 64, model="MPNetModel"),
    Job("Qwen3", "Qwen3 embedding, 28 layers of 1024", False, 32, 150, 512, 16, _QWEN3_SIZES, "Qwen3Model"),
    Job("CLIP", "CLIP ViT-B/32 embedding", False, 256, 0, 0, 8, model="CLIPVisionModel"),
    Job("DINOv2", "DINOv2-base embedding", False, 64, 0, 0, 8, model="Dinov2Model"),
]


def stock_model(job: Job, device: str) -> nn.Module:
    """With the same random weights at each call: fp32 for tuning, and fp16 for embedding."""
    import transformers

    torch.manual_seed(0)
    sizes: dict[str, Any] = dict(job.config)
    model: nn.Module
    with torch.device(device):
        if job.model:
            kind = getattr(transformers, job.model)
            model = kind(kind.config_class(**sizes, use_cache=False))
        elif not job.is_text:
            model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
        elif job.training:
            model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
        else:
            model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
        if job.lora_rank:
            import peft

            options = {"target_modules": "all-linear", "lora_dropout": 0.05, "task_type": "SEQ_CLS"}
            model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora_rank, **options))  # type: ignore[arg-type]
    return model.to(device, torch.float32 if job.training else torch.float16).train(job.training)


def draw_lengths(job: Job, count: int, generator: torch.Generator) -> Tensor:
    """Log-normal, with one from each of `count` equally likely ranges, so that all draws hold equal work."""
    quantiles = (torch.randperm(count, generator=generator) + torch.rand(count, generator=generator)) / count
    lengths = job.median * torch.exp(_SIGMA * torch.special.ndtri(quantiles))
    return lengths.round().clamp(_SHORTEST, job.cap).long()


class Batches:
    """A job's batches, on the device. None comes twice."""

    def __init__(self, job: Job, device: str, *, to_cap: bool = False) -> None:
        self.job, self.device, self.to_cap = job, device, to_cap
        self._generator = torch.Generator()

    def for_checking(self) -> Batch:
        """Of mixed lengths and one label, so that the gradients add up and stand out from dropout's noise."""
        job = self.job
        self._generator.manual_seed(0)
        # The compiler sees this batch first, and could take a round length for a constant.
        batch = self._batch(draw_lengths(job, job.batch, self._generator).clamp(max=job.cap - 3))
        if job.training:
            batch["labels"].clamp_(max=0)
        return batch

    def rounds(self, first: int) -> Iterator[list[Batch]]:
        """The rounds numbered from `first`. A number gives the same texts to every variant."""
        job = self.job
        for number in itertools.count(first):
            self._generator.manual_seed(1 + number)
            lengths = draw_lengths(job, job.steps * job.batch, self._generator)
            by_batch = (lengths if job.training else lengths.sort().values).view(job.steps, job.batch)
            order = torch.randperm(job.steps, generator=self._generator)
            yield [self._batch(row) for row in by_batch[order]]

    def _batch(self, lengths: Tensor) -> Batch:
        job = self.job
        if job.is_text:
            mask = (torch.arange(job.cap if self.to_cap else int(lengths.max())) < lengths[:, None]).long()
            ids = torch.randint(1, VOCABULARY, (job.batch, job.cap), generator=self._generator)
            batch = {"input_ids": ids[:, : mask.shape[1]] * mask, "attention_mask": mask}
        else:
            side = dict(job.config).get("image_size", 224)
            batch = {"pixel_values": torch.randn(job.batch, 3, side, side, device=self.device)}
        if job.is_masked_lm:
            chosen = torch.rand(job.batch, job.cap, generator=self._generator)[:, : mask.shape[1]] < _LABELLED
            batch["labels"] = batch["input_ids"].where(chosen & mask.bool(), IGNORED)
        elif job.training:
            batch["labels"] = torch.randint(2, (job.batch,), generator=self._generator)
        return {name: tensor.to(self.device) for name, tensor in batch.items()}
