"""Times FP8 against 16 bits on either side of its size limits: `python -m benchmarks.fp8_limits`, on a GPU.

Each cell is six dense post-norm layers at length 128, with the limits lifted, replayed as a CUDA graph.
"""

import copy
import functools
import sys
from unittest import mock

import torch
from torch import nn

from benchmarks import timing
from benchmarks.fp8_accuracy import require_fp8
from benchmarks.markdown import markdown
from benchmarks.workloads import DTYPE
from fusedlayers.ops.encoder import segment
from fusedlayers_torch import patch_model

LENGTH, WIDTHS, TOKENS = 128, (384, 768), (1024, 2048, 4096, 8192, 16384, 65536)


def _ratios(width: int) -> list[float]:
    layer = nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, "gelu", batch_first=True)
    plain = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).to("cuda", DTYPE).eval()
    rounded = copy.deepcopy(plain)
    patch_model(plain)
    patch_model(rounded, fp8=True)
    ratios = []
    for tokens in TOKENS:
        x = torch.randn(tokens // LENGTH, LENGTH, width, device="cuda", dtype=DTYPE)
        steps = {"16-bit": functools.partial(plain, x), "FP8": functools.partial(rounded, x)}
        require_fp8(steps["FP8"])
        times = timing.gpu_times(steps)
        ratios.append(times["16-bit"] / times["FP8"])
    return ratios


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    with torch.no_grad(), mock.patch.object(segment, "least_rows", lambda width: 0):
        rows = [[f"width {width}", *(f"{ratio:.2f}" for ratio in _ratios(width))] for width in WIDTHS]
    print(markdown(["tokens", *map(str, TOKENS)], rows))
    print(f"\n{torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
