"""DDP and FSDP2 on two CPU ranks, with the kernels in the interpreter, give one process's gradients."""

import pickle
import re
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.pytorch.ranks import RANKS, SET_UPS, gradients
from tests.pytorch.support import TorchTest
from tests.support.accuracy import assert_accurate, with_alphas_joined
from tests.support.environment import for_each, run_python


def torchrun(*arguments):
    result = run_python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1", *arguments),
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def in_one_process(set_up, dtype):
    dtype = getattr(torch, dtype)
    model = set_up.build().to("cpu", dtype)
    batch = {}
    for name, value in set_up.batch().items():
        moved = value.detach().to("cpu", dtype if value.is_floating_point() else None)
        batch[name] = moved.requires_grad_(value.requires_grad)
    model(**batch).backward()
    of_batch, of_parameters = gradients(model, batch)
    return of_batch | of_parameters


class DistributedTest(TorchTest):
    @classmethod
    def setUpClass(cls):
        with tempfile.TemporaryDirectory() as folder:
            cls.printed = torchrun("-m", "tests.pytorch.ranks", folder)
            cls.ranks = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(RANKS)]

    @for_each(**{name: name for name in SET_UPS})
    def test_gradients_are_those_of_one_process(self, name):
        set_up = SET_UPS[name]
        halves, means, backends = zip(*(rank[name] for rank in self.ranks), strict=True)
        self.assertEqual(backends, (set_up.backends,) * RANKS)
        np.testing.assert_equal(*means)  # or the ranks would drift apart
        ours = {name: np.concatenate([half[name] for half in halves]) for name in halves[0]}
        ours |= {name: RANKS * mean for name, mean in means[0].items()}
        stock, exact = (in_one_process(set_up, dtype) for dtype in (set_up.dtype, "float64"))
        assert_accurate(*map(with_alphas_joined, (ours, stock, exact)), set_up.dtype)

    def test_the_example_trains_on_the_kernels(self):
        first, last = map(float, re.findall(r"loss ([\d.]+), 4 blocks on triton", self.printed))
        self.assertLess(last, 0.8 * first)
