"""One of the two CPU ranks of `test_distributed`: `torchrun ... -m tests.pytorch.ranks FOLDER`.

It runs each set-up on its half of a batch, and saves the gradients and the trace for the test to judge.
Then it runs the example, which spares starting another pair of ranks.
To cover another model, add a `SetUp` to `SET_UPS`.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from fusedlayers import trace, use_backend
from fusedlayers.runtime.plan import Plan
from fusedlayers_torch import patch_model
from fusedlayers_torch.functional import (
    AdaLayerNormZero,
    FusedLinearCrossEntropyLoss,
    HyperConnection,
    expand_streams,
    reduce_streams,
)
from tests.pytorch.support import SMALL, random_tensor, randomized, stock_encoder
from tests.support.environment import ROOT, installed
from tests.support.thorough import if_thorough

RANKS = 2
CASE = SMALL._replace(heads=1, head_size=32, ffn=24)
LENGTHS = (11, 11, 7, 3)  # only the second rank has padding, so the ranks build different graphs


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = stock_encoder(CASE)

    def forward(self, src, padding, upstream):
        out = self.encoder(src, src_key_padding_mask=padding)
        return (out.masked_fill(padding[..., None], 0) * upstream).sum()


class Bert(nn.Module):
    def __init__(self):
        from tests.huggingface.support import stock_model

        super().__init__()
        self.bert = stock_model(num_attention_heads=1, intermediate_size=CASE.ffn)
        self.bert.pooler = None
        self.bert.embeddings.word_embeddings.requires_grad_(False)  # DDP refuses unused parameters

    def forward(self, src, padding, upstream):
        out = self.bert(inputs_embeds=src, attention_mask=~padding).last_hidden_state
        return (out.masked_fill(padding[..., None], 0) * upstream).sum()


class EveryOp(nn.Module):
    """AdaLN-Zero and a hyper-connection under a trainable output head."""

    def __init__(self):
        super().__init__()
        self.norm = AdaLayerNormZero(CASE.width)
        self.block = HyperConnection(nn.Linear(CASE.width, CASE.width), CASE.width, 2, sinkhorn_repeat=2)
        self.head = FusedLinearCrossEntropyLoss(CASE.width, 27, bias=True, reduction="sum")
        randomized(self)

    def forward(self, src, padding, upstream):
        hidden = reduce_streams(self.block(expand_streams(self.norm(src, upstream[:, 0]), 2)))
        return self.head(hidden, upstream[..., :27].argmax(-1).masked_fill(padding, -100))


def token_batch(lengths=LENGTHS, length=CASE.length):
    shape = (len(lengths), length, CASE.width)
    src, upstream = (random_tensor(*shape, dtype="float16", seed=seed).float() for seed in (2, 3))
    padding = torch.arange(length) >= torch.tensor(lengths)[:, None]
    return {"src": src.requires_grad_(), "padding": padding, "upstream": upstream}


def ddp(**options):
    return functools.partial(nn.parallel.DistributedDataParallel, **options)


def fsdp(*paths, wrap=None, **options):
    """Shards each submodule of `paths` on its own, after `wrap` has replaced it, and then the rest."""

    def shard(model):
        for path in paths:
            if wrap:
                model.set_submodule(path, wrap(model.get_submodule(path)))
            fully_shard(model.get_submodule(path), **options)
        return fully_shard(model, **options)

    return shard


class SetUp(NamedTuple):
    engine: Callable
    build: Callable = Encoder  # the stock model, which returns a loss that is a sum over sequences
    fuse: Callable = functools.partial(patch_model, skip_padding=True)  # in place
    batch: Callable = token_batch  # the model's keyword arguments, each with an even number of rows
    backends: tuple = ("triton",) * 4  # one step's trace
    dtype: str = "float32"  # that the engine computes in
    steps: int = 1  # both engines rearrange their buffers after the first


LAYERS = ("encoder.layers.0", "encoder.layers.1")
TWO_BLOCKS_UNFUSED = ("portable", "triton", "triton", "portable")
FLOAT16 = MixedPrecisionPolicy(param_dtype=torch.float16, reduce_dtype=torch.float32)
SET_UPS = {
    "ddp": SetUp(ddp(gradient_as_bucket_view=True), steps=2),
    "fsdp": SetUp(fsdp(*LAYERS), fuse=patch_model, steps=2),
    "fsdp_checkpointed": SetUp(fsdp(*LAYERS, wrap=checkpoint_wrapper), backends=("triton",) * 8),
    "fsdp_children_on_their_own": SetUp(
        fsdp("encoder.layers.0.self_attn", "encoder.layers.1.linear2", *LAYERS), backends=TWO_BLOCKS_UNFUSED
    ),
    "ddp_ops": SetUp(ddp(), EveryOp, id),
    "fsdp_ops": SetUp(fsdp("norm", "block", "head"), EveryOp, id),
    "fsdp_ops_head_weight_on_its_own": SetUp(
        fsdp("head.linear"), EveryOp, id, backends=("triton", "triton", "triton", "portable", "triton")
    ),
} | if_thorough(
    ddp_a_rank_with_only_padding=SetUp(
        ddp(find_unused_parameters=True), batch=lambda: token_batch((11, 5, 0, 0))
    ),
    fsdp_whole_stack=SetUp(fsdp("encoder")),
    fsdp_mixed_precision=SetUp(fsdp(*LAYERS, mp_policy=FLOAT16), dtype="float16"),
)
if installed("transformers"):
    BERT_LAYERS = ("bert.encoder.layer.0", "bert.encoder.layer.1")
    BERT_CHILDREN = ("bert.encoder.layer.0.attention", "bert.encoder.layer.1.output.dense")
    SET_UPS |= {"fsdp_bert": SetUp(fsdp(*BERT_LAYERS), Bert)} | if_thorough(
        ddp_bert=SetUp(ddp(gradient_as_bucket_view=True), Bert),
        fsdp_bert_children_on_their_own=SetUp(
            fsdp(*BERT_CHILDREN, *BERT_LAYERS), Bert, backends=TWO_BLOCKS_UNFUSED
        ),
    )


def gradients(model, batch):
    """Of the batch and of the parameters, as whole float64 arrays."""

    def whole(grad):
        return (grad.full_tensor() if isinstance(grad, DTensor) else grad).double().numpy()

    def found(leaves):
        return {
            name.replace("_checkpoint_wrapped_module.", ""): whole(leaf.grad)
            for name, leaf in leaves
            if leaf.grad is not None
        }

    return found(batch.items()), found(model.named_parameters())


@contextlib.contextmanager
def only_whole_tensors():
    """Fails before a kernel is given a shard, or a gathered weight whose memory FSDP has freed."""
    run_plan = Plan.run

    def checked(plan, inputs, *arguments):
        for tensor in inputs:
            assert not isinstance(tensor, DTensor), "a kernel was given a shard"
            assert tensor.untyped_storage().nbytes() or not tensor.numel(), "freed memory"
        return run_plan(plan, inputs, *arguments)

    with mock.patch.object(Plan, "run", autospec=True, side_effect=checked) as spy:
        yield
    assert spy.called


def run(set_up, rank):
    model = set_up.build()
    set_up.fuse(model)
    parallel = set_up.engine(model)
    for _ in range(set_up.steps):
        model.zero_grad()
        batch = {
            name: whole.detach().chunk(RANKS)[rank].requires_grad_(whole.requires_grad)
            for name, whole in set_up.batch().items()
        }
        with use_backend("triton"), trace() as calls, only_whole_tensors():
            parallel(**batch).backward()
    return *gradients(model, batch), tuple(call.backend for call in calls)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # a rank must not wait for the other for ever
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    # Through a file, because torchrun's own store can serve only one default group: the example's.
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    found = {name: run(set_up, rank) for name, set_up in SET_UPS.items()}
    (folder / str(rank)).write_bytes(pickle.dumps(found))
    distributed.destroy_process_group()

    sys.argv[1:] = "--engine=fsdp", "--steps=2"
    runpy.run_path(str(ROOT / "examples/distributed_training.py"), run_name="__main__")
