"""Builds small models from the real transformers classes, and compares them under the accuracy rule."""

import copy
import os
import re
import unittest

import numpy as np
import torch
import transformers

from tests.pytorch.support import (
    DEVICE,
    TorchTest,
    in_float64,
    patched,
    poisoned_buffers,
    random_tensor,
    randomized,
    results,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import hidden_keys
from tests.support.environment import ON_GPU
from tests.support.seeds import rng

MINILM = os.environ.get("FUSEDLAYERS_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
FAMILIES = ("Bert", "Roberta", "XLMRoberta", "DistilBert", "ViT", "Gte")  # the classes' prefixes
WIDTH, VOCABULARY = 32, 50
FUSED, ORIGINAL_ATTENTION = ["triton", "triton"], ["portable", "triton"]  # one layer's trace

_QKV_BIAS = re.compile(r"\b(query|key|value|[qkv]_lin|[qkv]_proj)(\.base_layer)?\.bias$")


def config_class(family):
    if not hasattr(transformers, f"{family}Config"):
        raise unittest.SkipTest(f"transformers {transformers.__version__} has no {family}Config")
    return getattr(transformers, f"{family}Config")


def stock_model(family="Bert", head="Model", dtype="float32", layers=2, dropout=0.0, **settings):
    """In training mode, with distinct random values in every parameter."""
    if family == "DistilBert":
        sizes = {"dim": WIDTH, "n_heads": 2, "n_layers": layers, "hidden_dim": 72}
        sizes |= {"dropout": dropout, "attention_dropout": dropout, "seq_classif_dropout": 0.0}
    else:
        sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": layers}
        sizes |= {"intermediate_size": 72}
        sizes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    if family == "ViT":
        sizes |= {"image_size": 12, "patch_size": 4}
    else:
        sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 128}
    config = config_class(family)(**sizes | settings)
    return randomized(getattr(transformers, family + head)(config)).to(DEVICE, getattr(torch, dtype))


def model_inputs(family="Bert", padding="right", dtype="float32", batch=3, length=13):
    generator = rng(4)
    if family == "ViT":
        inputs, length = {"pixel_values": random_tensor(batch, 3, 12, 12, dtype=dtype)}, 10
    else:
        inputs = {"input_ids": torch.from_numpy(generator.integers(3, VOCABULARY, (batch, length)))}
    if padding:
        inputs["attention_mask"] = torch.from_numpy(~hidden_keys(padding, batch, length, generator)).long()
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def first_output(model):
    return lambda **inputs: model(**inputs)[0]


def zeroed_at_padding(model):
    return lambda **inputs: model(**inputs)[0] * inputs["attention_mask"][..., None]


def model_results(model, inputs, read=first_output):
    """The output and every gradient, with each layer's Q, K and V biases as one vector.

    Softmax ignores the key bias, so on its own that gradient is rounding noise around zero, with no scale.
    """
    joined = {}
    for name, values in results(model, inputs, read(model)).items():
        name = _QKV_BIAS.sub("qkv.bias", name)
        joined[name] = np.concatenate([joined[name], values]) if name in joined else values
    return joined


def with_other_tokens(inputs, count=8 if ON_GPU else 1):
    """`inputs` and further batches of its shape; the interpreter has time for only the first.

    Through several layers, one small batch's largest error is mostly luck: there, transformers' own eager
    attention can break the accuracy rule against its SDPA. The largest over several batches is steady.
    """
    ids = inputs.get("input_ids")
    return [inputs] if ids is None else [inputs | {"input_ids": ids.roll(shift)} for shift in range(count)]


def stacked_results(model, batches, read=first_output):
    each = [model_results(model, inputs, read) for inputs in batches]
    return {name: np.stack([found[name] for found in each]) for name in each[0]}


def assert_matches(ours, stock, batches, dtype, read):
    exact = stacked_results(copy.deepcopy(stock).double(), list(map(in_float64, batches)), read)
    assert_accurate(ours, stacked_results(stock, batches, read), exact, dtype)


class HuggingFaceTest(TorchTest):
    def assert_model_matches(
        self,
        stock,
        inputs,
        dtype="float32",
        fused=None,
        expected=FUSED * 2,
        read=first_output,
        read_stock=None,
    ):
        """`inputs` is one batch or a list of them. Returns the trace."""
        fused, read_stock = patched(stock) if fused is None else fused, read_stock or read
        batches = inputs if isinstance(inputs, list) else with_other_tokens(inputs)
        with self.on_triton(expected * len(batches)) as calls, poisoned_buffers():
            ours = stacked_results(fused, batches, read)
        assert_matches(ours, stock, batches, dtype, read_stock)
        return calls[: len(expected)]

    def assert_skips_padding(self, stock, inputs, dtype="float32", fused=None, expected=FUSED * 2):
        fused = patched(stock, skip_padding=True) if fused is None else fused
        return self.assert_model_matches(stock, inputs, dtype, fused, expected, read_stock=zeroed_at_padding)
