"""`DataParallel` on two CPU ranks, with the kernels in the interpreter, gives one process's gradients."""

import pickle
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from tests.paddlepaddle.ranks import RANKS, SET_UPS, backward, batch_of, gradients
from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    layer_inputs,
    patched,
    randomized,
    results,
    stock_layer,
)
from tests.support.accuracy import assert_accurate, with_alphas_joined
from tests.support.environment import for_each, run_python


def free_addresses():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]


def run_rank(rank, addresses, folder):
    return run_python(
        *("-m", "tests.paddlepaddle.ranks", folder),
        TRITON_INTERPRET="1",
        GLOO_SOCKET_IFNAME="lo",
        PADDLE_DISTRI_BACKEND="gloo",
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(RANKS),
        PADDLE_MASTER=addresses[0],
        PADDLE_CURRENT_ENDPOINT=addresses[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(addresses),
    )


def in_one_process(set_up, dtype):
    model, batch = set_up.build().to(dtype=dtype), batch_of(set_up, dtype=dtype)
    backward(model, *batch)
    return gradients(model, batch[0])


class DataParallelTest(PaddleTest):
    @classmethod
    def setUpClass(cls):
        addresses = free_addresses()
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(RANKS) as pool:
            ended = list(pool.map(lambda rank: run_rank(rank, addresses, folder), range(RANKS)))
            assert not any(rank.returncode for rank in ended), "\n".join(rank.stderr for rank in ended)
            cls.ranks = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(RANKS)]

    @for_each(**{name: name for name in SET_UPS})
    def test_gradients_are_those_of_one_process(self, name):
        (first, second), backends = zip(*(rank[name] for rank in self.ranks), strict=True)
        self.assertEqual(backends, ({"triton"}, {"triton"}))
        ours = {"src": np.concatenate([first.pop("src"), second.pop("src")])}
        np.testing.assert_equal(first, second)  # or the ranks would drift apart
        ours |= {name: RANKS * mean for name, mean in first.items()}
        stock, exact = (in_one_process(SET_UPS[name], dtype) for dtype in ("float32", "float64"))
        assert_accurate(*map(with_alphas_joined, (ours, stock, exact)), "float32")


class Recomputed(nn.LayerList):
    def forward(self, src, src_mask):
        return recompute(self[0], src, src_mask, use_reentrant=False)


class WrappedLayerTest(PaddleTest):
    def test_a_stack_of_wrapped_layers_keeps_skip_padding(self):
        stock = randomized(nn.TransformerEncoder(stock_layer(), 1, nn.LayerNorm(SMALL.width)))
        fused, inputs = patched(stock, skip_padding=True), layer_inputs(SMALL._replace(padding="right"))
        with self.on_triton():
            expected = results(fused, inputs)
            fused.layers[0] = Recomputed([fused.layers[0]])
            found = results(fused, inputs)
        self.assert_close(dict(zip(expected, found.values(), strict=True)), expected)
