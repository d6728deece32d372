"""Fine-tunes a trained model twice, stock and patched, and prints each one's loss, speed and memory.

    python examples/fine_tune.py [--job lora | masked-lm] [--model NAME] [--steps N] [--batch N]

The texts are made up here, and each batch is padded to its longest. The kernels need a GPU; on a CPU the
patched model only skips the padding.
"""

import argparse
import random
import time
from typing import Any

import peft
import torch
import transformers

from fusedlayers_torch import patch_model

MODELS = {"lora": "sentence-transformers/all-MiniLM-L6-v2", "masked-lm": "distilbert/distilbert-base-uncased"}
TOPICS = (
    [
        "The ferry left late.",
        "Gulls circled the harbour.",
        "A storm drove the boats ashore.",
        "The tide turned.",
    ],
    ["Knead the dough well.", "The soup needs more salt.", "Roast the onions until soft.", "Whisk two eggs."],
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP = 2  # steps that are not timed, since the first compiles the kernels


def batches(options: argparse.Namespace) -> list[Any]:
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(options.model), random.Random(0)
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, seed=1)
    found = []
    for _ in range(WARM_UP + options.steps):
        topics = draw.choices((0, 1), k=options.batch)
        texts = [
            " ".join(draw.choices(TOPICS[topic], k=draw.randint(1, options.sentences))) for topic in topics
        ]
        if options.job == "lora":
            batch = dict(
                tokenizer(texts, padding=True, truncation=True, return_tensors="pt"),
                labels=torch.tensor(topics),
            )
        else:
            batch = masking([tokenizer(text, truncation=True) for text in texts])
        found.append({name: values.to(DEVICE) for name, values in batch.items()})
    return found


def load(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    if options.job == "masked-lm":
        return transformers.AutoModelForMaskedLM.from_pretrained(options.model, dtype=torch.float32)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, dtype=torch.float32
    )
    config = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05, task_type="SEQ_CLS")
    return peft.get_peft_model(model, config)


def train(model: Any, data: list[Any], rate: float) -> str:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, rate, fused=True), list[torch.Tensor]()
    for step, batch in enumerate(data):
        if step == WARM_UP:
            first, start = losses[0].item(), time.perf_counter()  # `item` waits for the GPU's work so far
            if DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    last, seconds = losses[-1].item(), time.perf_counter() - start
    memory = f"{torch.cuda.max_memory_allocated() / 2**20:.0f}" if DEVICE == "cuda" else "-"
    return f"{first:>12.3f}{last:>12.3f}{1e3 * seconds / (len(data) - WARM_UP):>16.1f}{memory:>12}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--job", choices=MODELS, default="lora")
    parser.add_argument("--model", help="a model's name or folder")
    parser.add_argument("--steps", type=int, default=50 if DEVICE == "cuda" else 8)
    parser.add_argument("--batch", type=int, default=32 if DEVICE == "cuda" else 8)
    parser.add_argument(
        "--sentences", type=int, default=40 if DEVICE == "cuda" else 8, help="the most in a text"
    )
    options = parser.parse_args()
    if min(options.steps, options.batch, options.sentences) < 1:
        parser.error("--steps, --batch and --sentences must be at least 1")
    options.model = options.model or MODELS[options.job]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    data, rate = batches(options), 1e-3 if options.job == "lora" else 5e-5
    print(f"{options.model} on {DEVICE}")
    print(f"{'':<8}{'first loss':>12}{'last loss':>12}{'ms for a step':>16}{'peak MiB':>12}")
    for name in ("stock", "patched"):
        model = load(options).to(DEVICE).train()
        if name == "patched":
            patch_model(model, skip_padding=True, fused_loss=options.job == "masked-lm")
        print(f"{name:<8}{train(model, data, rate)}")
        del model


if __name__ == "__main__":
    main()
