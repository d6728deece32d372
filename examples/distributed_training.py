"""Trains a fused encoder on padded batches with DDP or FSDP2, one process for each device.

    torchrun --nproc-per-node 2 examples/distributed_training.py --engine fsdp

With no GPU the ranks use the CPU, and the kernels run in Triton's interpreter.
"""

import argparse
import os
from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn

import fusedlayers
from fusedlayers_torch import patch_model

VOCABULARY, WIDTH, TAGS, IGNORED = 16, 32, 4, -100


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, TAGS)

    def forward(self, ids: Tensor, padding: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=padding))


def parallelize(model: Tagger, engine: str, device: torch.device) -> nn.Module:
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard  # here, because it imports Triton

    mesh = distributed.device_mesh.init_device_mesh(device.type, (distributed.get_world_size(),))
    for layer in model.encoder.layers:  # whole layers: a sharded submodule would unfuse its block
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def random_batch(device: torch.device, batch: int = 2, length: int = 24) -> tuple[Tensor, Tensor, Tensor]:
    """Token ids, where they are padded, and the tags to learn."""
    ids = torch.randint(VOCABULARY, (batch, length), device=device)
    lengths = torch.randint(length // 2, length + 1, (batch, 1), device=device)
    padding = torch.arange(length, device=device) >= lengths
    return ids, padding, (ids % TAGS).masked_fill(padding, IGNORED)


def train(engine: str, steps: int, device: torch.device) -> None:
    torch.manual_seed(0)  # FSDP expects the same initial weights on each rank
    tagger = Tagger().to(device)
    patch_model(tagger, skip_padding=True)  # before wrapping
    model = parallelize(tagger, engine, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    torch.manual_seed(1 + distributed.get_rank())  # its own data and dropout
    for step in range(steps):
        ids, padding, tags = random_batch(device)
        with fusedlayers.use_backend("triton"), fusedlayers.trace() as calls:
            loss = nn.functional.cross_entropy(model(ids, padding).flatten(0, 1), tags.flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / distributed.get_world_size()
        distributed.all_reduce(mean)
        if distributed.get_rank() == 0:
            backends = ", ".join({call.backend for call in calls})
            print(f"{engine} step {step}: loss {mean:.3f}, {len(calls)} blocks on {backends}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engine", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(arguments)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        os.environ["TRITON_INTERPRET"] = "1"
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.engine, options.steps, device)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
