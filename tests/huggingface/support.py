"""Builds small models from the real transformers classes, and compares them under the accuracy rule."""

import copy
import os
import unittest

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
from tests.support.accuracy import assert_accurate, with_qkv_biases_joined
from tests.support.cases import hidden_keys
from tests.support.seeds import rng

MINILM = os.environ.get("FUSEDLAYERS_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
FAMILIES = ("Bert", "Roberta", "XLMRoberta", "DistilBert", "ViT", "Gte")  # the classes' prefixes
WIDTH, VOCABULARY = 32, 50
FUSED, ORIGINAL_ATTENTION = ["triton", "triton"], ["portable", "triton"]  # one layer's trace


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
    """The output and every gradient."""
    return with_qkv_biases_joined(results(model, inputs, read(model)))


def assert_matches(ours, stock, inputs, dtype, read):
    exact = model_results(copy.deepcopy(stock).double(), in_float64(inputs), read)
    assert_accurate(ours, model_results(stock, inputs, read), exact, dtype)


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
        """Returns the trace."""
        fused, read_stock = patched(stock) if fused is None else fused, read_stock or read
        with self.on_triton(expected) as calls, poisoned_buffers():
            ours = model_results(fused, inputs, read)
        assert_matches(ours, stock, inputs, dtype, read_stock)
        return calls

    def assert_skips_padding(self, stock, inputs, dtype="float32", fused=None, expected=FUSED * 2):
        fused = patched(stock, skip_padding=True) if fused is None else fused
        return self.assert_model_matches(stock, inputs, dtype, fused, expected, read_stock=zeroed_at_padding)
