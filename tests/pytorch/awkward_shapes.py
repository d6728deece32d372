"""Runs every kernel on sizes that fill no tile, for a memory checker to watch.

Run as `python -m tests.pytorch.awkward_shapes`.
"""

import torch

from fusedlayers import use_backend
from tests.ops.harness import OpSuite
from tests.pytorch.models import RotaryGatedLayer
from tests.pytorch.op_calls import CALLS
from tests.pytorch.op_support import TorchOps
from tests.pytorch.support import layer_inputs, patched, results, stock_layer
from tests.pytorch.test_attention_kernels import LONG_CASES, Problem
from tests.support.cases import LayerCase, kernel_route, separate_buffers
from tests.support.environment import ON_GPU

DTYPE = "bfloat16" if ON_GPU else "float16"
ODD = LayerCase(3, 67 if ON_GPU else 5, 3 if ON_GPU else 1, 6, 31, padding="empty_sequence")


def learned_masks():
    case = ODD._replace(head_size=5, padding="bias", mask="float_per_head", batch_first=False)
    return [results(patched(stock_layer(case, DTYPE, 0.1)), layer_inputs(case, DTYPE))]


def tma_products():
    case = ODD._replace(head_size=24, ffn=136, padding="holes", norm_first=True)
    fused = patched(stock_layer(case, DTYPE, 0.1), skip_padding=True)
    with kernel_route("hopper"):
        return [results(fused, layer_inputs(case, DTYPE))]


def packed_rotary_gated():
    fused = RotaryGatedLayer.of(ODD, DTYPE, 0.1, skip_padding=True)
    trained = results(fused, layer_inputs(ODD, DTYPE))
    with torch.no_grad():
        return [trained, results(fused.eval(), layer_inputs(ODD, DTYPE))]


def long_heads():
    """These reach the Gluon attention kernels, and the products that add the residual or apply the norm."""
    long = ODD._replace(length=2 * ODD.length - 1, head_size=16, ffn=40)
    cases = [(long, True)]
    if ON_GPU:
        masked = long._replace(heads=4, head_size=64, mask="float_per_head")
        cases = [(long._replace(head_size=size), size != 64) for size in (32, 64, 72)]
        cases += [(masked, True), (masked._replace(length=136), False)]
    with kernel_route("hopper"):
        found = [
            results(patched(stock_layer(case, DTYPE), skip_padding=skip_padding), layer_inputs(case, DTYPE))
            for case, skip_padding in cases
        ]
    return found + ([Problem(LONG_CASES["packed_causal_groups"], DTYPE).launch()] if ON_GPU else [])


def stand_alone_ops():
    class Runner(OpSuite, TorchOps):
        pass

    runner = Runner()
    with kernel_route("hopper"):
        found = [runner.results(call.fused, call.arguments(ODD.length, DTYPE)) for call in CALLS.values()]
    return list(map(runner.arrays, found))


RUNS = {
    run.__name__: run
    for run in (learned_masks, tma_products, packed_rotary_gated, long_heads, stand_alone_ops)
}

if __name__ == "__main__":
    with use_backend("triton"), separate_buffers():
        for name, run in RUNS.items():
            run()  # it copies its results to the host, so its kernels have ended
            print("ran", name)
