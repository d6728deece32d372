"""Tiny PaddleNLP models with random weights, and their outputs and gradients as arrays."""

import numpy as np
import paddle
from paddlenlp import transformers

from fusedlayers import trace, use_backend
from tests.paddlepaddle.support import PaddleTest, copied, poisoned_buffers, random_tensor, randomized, tensor
from tests.support.accuracy import assert_accurate, with_qkv_biases_joined
from tests.support.seeds import rng

LAYERS, LENGTHS = 2, (9, 4)
REAL = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]  # [batch, length]
ON_KERNELS = ["triton"] * 2 * LAYERS
MLP_ON_KERNELS = ["portable", "triton"] * LAYERS


def build(name="ErnieModel", dropout=0.0, **settings):
    kind = getattr(transformers, name)
    config = kind.config_class(
        vocab_size=30,
        hidden_size=32,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=20,
        type_vocab_size=2,
        pad_token_id=0,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        **settings,
    )
    model = randomized(kind(config))
    # Otherwise the token type would dominate, all tokens would be alike, and attention would do little.
    words = model.base_model.embeddings.word_embeddings.weight
    words.set_value(random_tensor(*words.shape, seed=4) * 3)
    return model


def token_ids():
    return paddle.to_tensor(rng(1).integers(1, 30, REAL.shape) * REAL)


def flattened(value, name="output"):
    """The tensors of any nest of tuples and PaddleNLP's records, under names that show its structure."""
    if isinstance(value, paddle.Tensor):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    prefix = f"{name}:{type(value).__name__}"
    return {path: x for key, item in items for path, x in flattened(item, f"{prefix}.{key}").items()}


def at_real_tokens(x):
    """Zero at padded tokens, or for attention weights at padded queries."""
    if x.ndim == 4:
        return x * tensor(REAL[:, None, :, None], x.dtype)
    if tuple(x.shape[:2]) == REAL.shape:
        return x * tensor(REAL.reshape(REAL.shape + (1,) * (x.ndim - 2)), x.dtype)
    return x


def results(model, only_real=False, **options):
    """Every output, and every gradient of a loss that uses them all."""
    found = flattened(model(token_ids(), **options))
    found = {name: at_real_tokens(x) if only_real else x for name, x in found.items()}
    model.clear_gradients(False)
    weighted = [
        x * random_tensor(*x.shape, seed=seed).astype(x.dtype) for seed, x in enumerate(found.values())
    ]
    sum(x.sum() for x in weighted).backward()
    found |= {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return with_qkv_biases_joined({name: x.astype("float64").numpy() for name, x in found.items()})


class ModelTest(PaddleTest):
    def assert_as_stock(self, fused, stock, expected=ON_KERNELS, only_real=False, **options):
        """Applies the accuracy rule. `expected` is the back end of each op that runs forward."""
        backends = ("triton", "portable") if "portable" in expected else ("triton",)
        with use_backend(*backends), trace() as calls, poisoned_buffers():
            ours = results(fused, only_real, **options)
        self.assertEqual([call.backend for call in calls], expected)
        exact = results(copied(stock).to(dtype="float64"), only_real, **options)
        assert_accurate(ours, results(stock, only_real, **options), exact, "float32")
        return calls
