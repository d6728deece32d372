"""Times the portable path on a CPU against the stock layer. Run `python -m benchmarks.cpu`."""

import copy
import statistics
import time

import torch
from torch import nn

from benchmarks.workloads import SHAPES, Variant
from fusedlayers_torch import patch_model

BATCH = 4  # a CPU is saturated long before the GPU cell's 32


def _ratio(training: bool, padded: bool) -> float:
    _, length, width, heads, ffn, _ = SHAPES["base"]
    lengths = torch.linspace(length // 8 if padded else length, length, BATCH).long()
    padding = torch.arange(length) >= lengths[:, None] if padded else None
    stock = nn.TransformerEncoderLayer(width, heads, ffn, 0.1, "gelu", batch_first=True).train(training)
    fused = copy.deepcopy(stock)
    patch_model(fused, skip_padding=True)
    x = torch.randn(BATCH, length, width, requires_grad=training)

    def seconds(layer: nn.Module) -> float:
        step = Variant(
            layer, lambda src: layer(src, None, padding), x, x.detach() if training else None, False
        )
        start = time.process_time()
        step()
        return time.process_time() - start

    return statistics.median(seconds(stock) / seconds(fused) for _ in range(7))


def main() -> None:
    torch.set_num_threads(1)
    print("Speed relative to the stock layer: fp32, one thread, one layer of BERT-base's shape")
    for batch in ("padded", "dense"):
        for mode in ("training", "inference"):
            print(f"{batch} {mode}: {_ratio(mode == 'training', batch == 'padded'):.2f}x")


if __name__ == "__main__":
    main()
