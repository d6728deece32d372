"""A WordPiece tokenizer and texts for it, which need no download."""

import itertools
import random
from typing import Any

import torch

from benchmarks.jobs import VOCABULARY, Job, draw_lengths

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_ENDINGS = ["s", "ed", "ing", "ly"]
_SYLLABLES = ["".join(pair) for pair in itertools.product("bdklmnpt", "aeio")]
_WORDS = ["".join(word) for word in itertools.product(_SYLLABLES, repeat=3)]


def _vocabulary() -> list[str]:
    return [*_SPECIAL, *(f"##{ending}" for ending in _ENDINGS), *_WORDS][:VOCABULARY]


def tokenizer(job: Job) -> Any:
    from transformers import BertTokenizer

    vocabulary = {token: index for index, token in enumerate(_vocabulary())}
    return BertTokenizer(vocab=vocabulary, model_max_length=job.cap)


def texts(job: Job, count: int, seed: int) -> list[str]:
    """With the job's lengths once tokenised. One token in eight is a word's ending."""
    words, choose, found = _vocabulary()[len(_SPECIAL) + len(_ENDINGS) :], random.Random(seed), []
    for length in draw_lengths(job, count, torch.Generator().manual_seed(seed)).tolist():
        tokens = length - 2  # beside [CLS] and [SEP]
        text = choose.choices(words, k=tokens - tokens // 8)
        for place in choose.sample(range(len(text)), tokens // 8):
            text[place] += choose.choice(_ENDINGS)
        found.append(" ".join(text))
    return found
