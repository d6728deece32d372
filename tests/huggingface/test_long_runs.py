"""Thousands of steps on batches that change shape, and one rank of DDP and FSDP2 over NCCL."""

import copy
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from fusedlayers.ops import program
from fusedlayers_torch import warm_up
from tests.huggingface.support import (
    VOCABULARY,
    HuggingFaceTest,
    model_inputs,
    stock_model,
    zeroed_at_padding,
)
from tests.pytorch.support import DEVICE, patched
from tests.support.cases import fresh_plans
from tests.support.environment import ON_GPU, for_each, needs_gpu
from tests.support.seeds import rng

STEPS = 2000 if ON_GPU else 3


def changing_batches(steps):
    generator = rng(6)
    for _ in range(steps):
        batch, length = generator.integers((1, 2), (33, 129) if ON_GPU else (4, 20))
        real = torch.arange(length) < torch.from_numpy(generator.integers(2, length + 1, (batch, 1)))
        ids = torch.from_numpy(generator.integers(3, VOCABULARY, (batch, length)))
        yield {"input_ids": ids.to(DEVICE), "attention_mask": real.long().to(DEVICE)}


def output_and_gradient(model, batch):
    out = zeroed_at_padding(model)(**batch)
    learned = [parameter for name, parameter in model.named_parameters() if "pooler" not in name]
    return out.detach(), torch.cat([grad.flatten() for grad in torch.autograd.grad(out.sin().sum(), learned)])


class LongRunTest(HuggingFaceTest):
    def test_changing_shapes_give_the_stock_results_with_no_new_plan_or_memory(self):
        stock = stock_model()
        fused, worst, held = patched(stock, skip_padding=True), torch.zeros(2, device=DEVICE), []
        with self.on_triton(), mock.patch.object(program, "LOOKS_AHEAD", True), fresh_plans():
            warm_up(fused, **model_inputs())
            with mock.patch.object(program, "Recording") as recording:
                for batch in changing_batches(STEPS):
                    pairs = zip(*(output_and_gradient(model, batch) for model in (fused, stock)), strict=True)
                    errors = [(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]
                    worst = worst.maximum(torch.stack(errors))
                    held.append(torch.cuda.memory_allocated())
        recording.assert_not_called()
        self.assertLess(worst.max().item(), 1e-4)  # rounding gives 1e-6, and a stale argument about 1
        half = STEPS // 2
        self.assertLessEqual(min(held[half:]), min(held[:half]))

    def test_each_step_draws_new_masks(self):
        fused, batch = patched(stock_model(dropout=0.1), skip_padding=True), model_inputs()
        with self.on_triton():
            found = [output_and_gradient(fused, batch)[0] for _ in range(STEPS)]
        self.assertEqual(len(torch.stack(found).flatten(1).unique(dim=0)), STEPS)


def sharded(model):
    for layer in model.encoder.layer:
        fully_shard(layer)
    return fully_shard(model)


@needs_gpu
class OneRankTest(HuggingFaceTest):
    def setUp(self):
        store = Path(self.enterContext(tempfile.TemporaryDirectory()), "store").as_uri()
        self.enterContext(mock.patch.dict("os.environ", NCCL_SOCKET_IFNAME="lo"))
        distributed.init_process_group("nccl", store, rank=0, world_size=1)
        self.addCleanup(distributed.destroy_process_group)

    @for_each(ddp=nn.parallel.DistributedDataParallel, fsdp=sharded, fsdp_as_a_whole=fully_shard)
    def test_the_stock_gradients_under(self, engine):
        stock = stock_model()
        stock.pooler = None
        fused = patched(copy.deepcopy(stock), skip_padding=True)
        parallel = engine(fused)
        for batch in changing_batches(5):
            for model in (parallel, stock):
                model.zero_grad()
            with self.on_triton():
                zeroed_at_padding(parallel)(**batch).sin().sum().backward()
            zeroed_at_padding(stock)(**batch).sin().sum().backward()
            for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
                grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
                torch.testing.assert_close(grad, theirs.grad, atol=1e-3, rtol=1e-4)
