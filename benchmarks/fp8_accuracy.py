"""How far FP8 moves trained models' embeddings: `python -m benchmarks.fp8_accuracy [model ...]`.

With a GPU this runs the kernels. Without one it runs the plain reference, which rounds as they do.
The texts are paragraphs of Python's language reference, which comes with Python.
"""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.fp8_reference import bounded_in_bert, rounded_products
from benchmarks.markdown import markdown
from fusedlayers import trace, use_backend
from fusedlayers_torch import patch_model

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
)
LEAST_MEAN, LEAST_WORST = 0.997, 0.99
NEIGHBOURS, _BATCH = 10, 16


class Drift(NamedTuple):
    mean: float  # cosine
    worst: float
    changed: float  # how many of a text's nearest neighbours leave that set, on average
    same_nearest: float  # the share of texts whose nearest neighbour stays


def require_fp8(step: Callable[[], Tensor]) -> Tensor:
    with trace() as calls:
        out = step()
    if not calls or not all(call.reason.endswith("products in FP8") for call in calls):
        raise RuntimeError(f"not every block ran in FP8: {calls}")
    return out


def paragraphs() -> list[str]:
    """Prose only, sorted by length. Code and tables are indented or ruled."""
    found = [part for topic in topics.values() for part in topic.split("\n\n")]
    prose = {" ".join(part.split()) for part in found if part[:1].isalpha() and "---" not in part}
    return sorted((text for text in prose if 200 <= len(text) <= 500), key=lambda text: (len(text), text))


def embeddings(model: Any, tokenizer: Any, texts: list[str], size: int = _BATCH) -> Tensor:
    """Mean-pooled, and of length 1."""
    pooled = []
    for first in range(0, len(texts), size):
        batch = tokenizer(texts[first : first + size], padding=True, return_tensors="pt").to(model.device)
        pooled.append((model(**batch)[0].float() * batch["attention_mask"][..., None]).sum(1))
    return F.normalize(torch.cat(pooled))


def _neighbours(vectors: Tensor) -> Tensor:
    return (vectors @ vectors.T).fill_diagonal_(-1).topk(NEIGHBOURS).indices


def drift(found: Tensor, exact: Tensor) -> Drift:
    cosines, ours, theirs = (found * exact).sum(1), _neighbours(found), _neighbours(exact)
    kept = (ours[:, :, None] == theirs[:, None, :]).sum((1, 2)).float().mean()
    same_nearest = (ours[:, 0] == theirs[:, 0]).float().mean()
    return Drift(*map(float, (cosines.mean(), cosines.min(), NEIGHBOURS - kept, same_nearest)))


@torch.no_grad()
def measure(name: str, texts: list[str], on_kernels: bool) -> Drift:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    model.to("cuda" if on_kernels else "cpu", torch.float32).eval()
    exact = embeddings(model, tokenizer, texts)
    if not on_kernels:
        with rounded_products(model.encoder.layer, bounded_in_bert(model.encoder.layer)):
            return drift(embeddings(model, tokenizer, texts), exact)
    patch_model(model.half(), skip_padding=True, fp8=True)
    with use_backend("triton"):  # in one batch, since a small one would run in 16 bits
        return drift(require_fp8(lambda: embeddings(model, tokenizer, texts, len(texts))), exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="BERT, RoBERTa or MPNet: names or folders")
    parser.add_argument("--reference", action="store_true", help="run the reference even if there is a GPU")
    arguments, texts, rows = parser.parse_args(), paragraphs(), []
    on_kernels = torch.cuda.is_available() and not arguments.reference
    for name in arguments.models:
        mean, worst, changed, same = measure(name, texts, on_kernels)
        rows.append([name.rpartition("/")[2], f"{mean:.4f}", f"{worst:.4f}", f"{changed:.2f}", f"{same:.1%}"])
    print(f"{len(texts)} paragraphs, through {'the kernels' if on_kernels else 'the reference'}\n")
    print(markdown(["model", "mean cosine", "worst", "top-10 neighbours changed", "same nearest"], rows))


if __name__ == "__main__":
    main()
