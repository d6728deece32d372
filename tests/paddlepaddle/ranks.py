"""One of the two CPU ranks of `test_distributed`: `python -m tests.paddlepaddle.ranks FOLDER`.

It runs each set-up on its half of a batch, and saves the gradients and the trace for the test to judge.
"""

import faulthandler
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle import distributed, nn
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from fusedlayers import trace, use_backend
from fusedlayers_paddle import functional
from tests.paddlepaddle.support import SMALL, patched, random_tensor, randomized, stock_layer, tensor

RANKS = 2
CASE = SMALL._replace(heads=1, ffn=24)


class Model(nn.Layer):
    def __init__(self, tied=False, recomputed=False):
        super().__init__()
        self.encoder, self.recomputed = nn.TransformerEncoder(stock_layer(CASE), 2), recomputed
        if tied:
            self.encoder.layers[1] = self.encoder.layers[0]
            self.encoder.layers[0].self_attn.k_proj = self.encoder.layers[0].self_attn.q_proj
        randomized(self)

    def forward(self, src, keep, upstream):
        mask = keep[:, None, None]
        if self.recomputed:
            out = recompute(self.encoder, src, mask, use_reentrant=self.recomputed == "reentrant")
        else:
            out = self.encoder(src, mask)
        return (out * upstream * keep[..., None].astype(out.dtype)).sum()


class OpsUnderAHead(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = functional.AdaLayerNormZero(CASE.width)
        self.block = functional.HyperConnection(
            nn.Linear(CASE.width, CASE.width), CASE.width, 2, sinkhorn_repeat=2
        )
        self.head = functional.FusedLinearCrossEntropyLoss(CASE.width, 27, bias=True, reduction="sum")
        randomized(self)

    def forward(self, src, keep, upstream):
        hidden = self.block(functional.expand_streams(self.norm(src, upstream[:, 0]), 2))
        labels = upstream[..., :27].argmax(-1).masked_fill(~keep, -100)
        return self.head(functional.reduce_streams(hidden), labels)


def with_spare_layer():
    model = Model()
    model.spare = randomized(stock_layer(CASE))
    return model


def with_frozen_attention():
    model = Model()
    for parameter in model.encoder.layers[1].self_attn.parameters():
        parameter.stop_gradient = True
    return model


def backward(model, src, keep, upstream):
    model(src, keep, upstream).backward()


def accumulate(model, *batch):
    with model.no_sync():
        backward(model, *(part[:1] for part in batch))
    backward(model, *(part[1:] for part in batch))


def reduce_by_hand(model, *batch):
    with model.no_sync():
        backward(model, *batch)
    fused_allreduce_gradients(model.parameters(), None)


class SetUp(NamedTuple):
    build: Callable = Model
    step: Callable = backward
    skip_padding: bool = True
    find_unused_parameters: bool = False
    steps: int = 1  # a reducer that the first step left unfinished shows only in the second
    lengths: tuple = (11, 11, 7, 3)  # only the second rank has padding, so the ranks build different graphs


SET_UPS = {
    "padded": SetUp(skip_padding=False),
    "packed": SetUp(steps=2),
    "a_rank_with_only_padding": SetUp(lengths=(11, 5, 0, 0)),
    "tied_parameters": SetUp(lambda: Model(tied=True)),
    "frozen_parameters": SetUp(with_frozen_attention),
    "unused_parameters": SetUp(with_spare_layer, find_unused_parameters=True, steps=2),
    "stand_alone_ops": SetUp(OpsUnderAHead),
    "accumulation": SetUp(step=accumulate),
    "recompute": SetUp(lambda: Model(recomputed="not_reentrant")),
    # It hides the parameters from the reducer, which then raises, with stock layers too.
    "reentrant_recompute": SetUp(lambda: Model(recomputed="reentrant"), reduce_by_hand),
}


def batch_of(set_up, rows=slice(None), dtype="float32"):
    shape = (len(set_up.lengths), CASE.length, CASE.width)
    src, upstream = (random_tensor(*shape, seed=seed)[rows] for seed in (2, 3))
    keep = np.arange(CASE.length) < np.array(set_up.lengths)[rows, None]
    return tensor(src, dtype, trainable=True), paddle.to_tensor(keep), tensor(upstream, dtype)


def gradients(model, src):
    leaves = {"src": src, **dict(model.named_parameters())}
    return {
        name: leaf.grad.astype("float64").numpy() for name, leaf in leaves.items() if leaf.grad is not None
    }


def run(set_up, rank):
    model = patched(set_up.build(), skip_padding=set_up.skip_padding)
    parallel = paddle.DataParallel(model, find_unused_parameters=set_up.find_unused_parameters)
    with use_backend("triton"), trace() as calls:
        for _ in range(set_up.steps):
            model.clear_gradients()
            batch = batch_of(set_up, slice(2 * rank, 2 * rank + 2))
            set_up.step(parallel, *batch)
    return gradients(model, batch[0]), {call.backend for call in calls}


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # a rank must not wait for the other for ever
    distributed.init_parallel_env()
    rank = distributed.get_rank()
    found = {name: run(set_up, rank) for name, set_up in SET_UPS.items()}
    Path(sys.argv[1], str(rank)).write_bytes(pickle.dumps(found))
    distributed.barrier()
