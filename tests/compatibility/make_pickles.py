"""Pickles small modules of the `fusedlayers` that it imports, so it uses nothing else of the tests:

    PYTHONPATH=<checkout of the release> python tests/compatibility/make_pickles.py torch transformers

or `paddle`. The stored files come from torch 2.11, transformers 5.17 and Paddle 3.3.1. Each holds a module
that has run once on the kernels, its inputs, and its output in fp32 and float64 on the framework's own ops.
"""

import copy
import gzip
import os
import pickle
import sys
from pathlib import Path

import numpy as np

from fusedlayers import use_backend

RELEASED = Path(__file__).parent / "released"
WIDTH, CLASSES = 8, 11
PADDING = np.arange(5) >= np.array([[5], [3]])
LABELS = np.array([3, -100, 0, 10])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def parameter_values(parameters):
    generator = np.random.default_rng(0)
    for parameter in parameters:
        yield parameter, generator.normal(0, 0.5, tuple(parameter.shape)).astype("float32")


def first(output):
    return output if hasattr(output, "shape") else output[0]


def stand_alone_ops(library, linear):
    x = normal(4, WIDTH)
    return {
        "loss": (library.FusedCrossEntropyLoss(reduction="sum"), [normal(4, CLASSES), LABELS]),
        "linear_loss": (library.FusedLinearCrossEntropyLoss(WIDTH, CLASSES, bias=True), [x, LABELS]),
        "ada_norm": (library.AdaLayerNormZero(WIDTH), [normal(4, 3, WIDTH), x]),
        "mhc": (library.HyperConnection(linear, WIDTH, 2, sinkhorn_repeat=2), [normal(4, 2, WIDTH)]),
    }


def patched(library, model, **options):
    model = copy.deepcopy(model)
    library.patch_model(model, **options)
    return model


def torch_modules():
    from torch import nn

    import fusedlayers_torch as library

    layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, 0.0, "gelu", batch_first=True)
    stock, inputs = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH)), [normal(2, 5, WIDTH), None, PADDING]
    served = patched(library, stock, skip_padding=True).eval()
    return stand_alone_ops(library, nn.Linear(WIDTH, WIDTH)) | {
        "encoder": (library.FusedTransformerEncoder(layer, 2), inputs),
        "patched_encoder": (patched(library, stock, skip_padding=True), inputs),
        "graphed_encoder": (library.GraphedEncoder(served, lengths=(8, 16), max_batch=3), inputs),
    }


def transformers_modules():
    from transformers import BertConfig, BertModel

    import fusedlayers_torch as library

    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
    stock = BertModel(BertConfig(vocab_size=CLASSES, max_position_embeddings=8, **sizes)).eval()
    inputs = [np.arange(1, 11).reshape(2, 5), 1 * ~PADDING]
    return {
        "bert": (patched(library, stock), inputs),
        "bert_skip_padding": (patched(library, stock, skip_padding=True), inputs),
    }


def paddle_modules():
    from paddle import nn

    import fusedlayers_paddle as library

    layer, x = library.FusedTransformerEncoderLayer(WIDTH, 2, 12, 0.0, "gelu"), normal(2, 5, WIDTH)
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 12, 0.0, "gelu"), 2)
    inputs = [x, ~PADDING[:, None, None]]
    return stand_alone_ops(library, nn.Linear(WIDTH, WIDTH)) | {
        "encoder": (library.FusedTransformerEncoder(layer, 2), inputs),
        "patched_encoder": (patched(library, stock, skip_padding=True), inputs),
        "incubate_attention": (library.FusedMultiHeadAttention(WIDTH, 2, 0.0, 0.0), inputs[:1]),
        "incubate_feed_forward": (library.FusedFeedForward(WIDTH, 12, 0.0, activation="gelu"), [x]),
        "incubate_norm": (library.FusedBiasDropoutResidualLayerNorm(WIDTH, 0.0), [x, x[::-1].copy()]),
    }


def write(group):
    if group == "paddle":
        from paddle import to_tensor
    else:
        from torch import as_tensor as to_tensor

    def output(module, inputs, backend, dtype):
        arrays = [x.astype(dtype) if x is not None and x.dtype.kind == "f" else x for x in inputs]
        with use_backend(backend):
            return first(module(*[x if x is None else to_tensor(x) for x in arrays])).tolist()

    modules = {"torch": torch_modules, "transformers": transformers_modules, "paddle": paddle_modules}
    for name, (module, inputs) in modules[group]().items():
        for parameter, values in parameter_values(module.parameters()):
            (parameter.set_value if group == "paddle" else parameter.data.copy_)(to_tensor(values))
        wide = copy.deepcopy(module)
        wide = wide.to(dtype="float64") if group == "paddle" else wide.double()
        output(module, inputs, "triton", "float32")
        record = {
            "module": pickle.dumps(module),
            "inputs": [x if x is None else x.tolist() for x in inputs],
            "stock": output(module, inputs, "portable", "float32"),
            "exact": output(wide, inputs, "portable", "float64"),
        }
        (RELEASED / f"{group}_{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(record), mtime=0))


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    for group in sys.argv[1:]:
        write(group)
