"""Compiles, with no GPU, the kernels that the blocks would launch on a given chip.

Run as `python -m tests.compile_matrix sm_90 [case ...]`, with FUSEDLAYERS_TEST_COMPILE_ONLY=1.
"""

import json
import sys
from typing import NamedTuple
from unittest import mock

from fusedlayers.host import Chip, Host
from fusedlayers.ops import AttentionBlock, MlpBlock
from fusedlayers.ops.block_types import BlockInputs, BlockOptions

# The chip, and the most shared memory that one program may use on it.
CHIPS = {
    "sm_80": (Chip("cuda", 80, 108), 163 * 1024),
    "sm_89": (Chip("cuda", 89, 128), 99 * 1024),
    "sm_90": (Chip("cuda", 90, 132), 227 * 1024),
    "sm_100": (Chip("cuda", 100, 148), 227 * 1024),
    "gfx942": (Chip("hip", "gfx942", 304), 64 * 1024),
}


class Case(NamedTuple):
    dtype: str = "bfloat16"
    batch: int = 32
    length: int = 512
    head_size: int = 64
    heads: int = 12
    dropout: float = 0.1
    train: bool = True
    key_mask: bool = False
    mask: bool = False
    causal: bool = False
    norm_first: bool = False
    sequence_first: bool = False
    packed: bool = False
    rotary_gated: bool = False
    mlp: bool = True


CASES = {
    "training": Case(),
    "small_masked": Case(
        "float16", 2, 37, 32, 4, key_mask=True, mask=True, norm_first=True, sequence_first=True
    ),
    "packed_inference": Case(dropout=0.0, train=False, packed=True, key_mask=True),
    "packed_rotary_gated": Case(packed=True, rotary_gated=True),
    "head_128_causal": Case(head_size=128, heads=8, causal=True, mlp=False),
    "head_256_masked": Case(head_size=256, heads=8, mask=True, mlp=False),
    "float32": Case("float32", key_mask=True),
    "float32_head_256": Case("float32", head_size=256, heads=2, mlp=False),
}


class Shaped(NamedTuple):
    """Stands for an aligned, contiguous tensor."""

    shape: tuple
    dtype: str

    def data_ptr(self):
        return 256


class DryHost(Host):
    def __init__(self, chip):
        super().__init__(chip, {name: name for name in ("float32", "float16", "bfloat16", "int32", "bool")})

    def empty(self, shape, dtype):
        return Shaped(tuple(shape), dtype)

    zeros = empty

    def cast(self, tensor, dtype):
        return Shaped(tensor.shape, dtype)

    def concat(self, tensors, axis):
        raise NotImplementedError("every case has packed weights")

    split = concat

    def strides(self, tensor):
        strides = [1]
        for size in tensor.shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return strides

    def matmul(self, x, weight, transpose, bias):
        return Shaped((x.shape[0], weight.shape[0 if transpose else 1]), x.dtype)

    def matmul_add(self, total, x, weight, transpose):
        return total

    def matmul_over_rows(self, left, right):
        return Shaped((left.shape[-1], right.shape[-1]), left.dtype)

    def stream(self):
        return 0

    def allows_tf32(self):
        return False


def run_blocks(kernels, host, case):
    def tensor(*shape, dtype=case.dtype):
        return Shaped(shape, dtype)

    batch, length, width = case.batch, case.length, case.heads * case.head_size
    options = BlockOptions(case.dtype, case.dtype, case.norm_first, 1e-5, case.dropout, case.dropout)
    x = tensor(length, batch, width) if case.sequence_first else tensor(batch, length, width)
    shared = {"seed": tensor(2, dtype="int32")}
    if case.packed:
        x = tensor(batch * length // 2, width)
        sizes = {"starts": (batch + 1,), "origins": x.shape[:1], "slots": (batch, length)}
        shared |= {name: tensor(*shape, dtype="int32") for name, shape in sizes.items()}

    def inputs(projected, hidden, **more):
        vector = tensor(width)
        weights = (tensor(width, hidden), vector, tensor(projected, width), tensor(projected))
        return BlockInputs(x, vector, vector, *weights, **shared, **more)

    table = tensor(1, length, case.head_size) if case.rotary_gated else None
    blocks = [
        AttentionBlock(
            kernels,
            host,
            options._replace(heads=case.heads, causal=case.causal, sequence_first=case.sequence_first),
            inputs(
                3 * width,
                width,
                key_mask=tensor(batch, length, dtype="bool") if case.key_mask else None,
                mask=tensor(1, 1, length, length) if case.mask else None,
                cos=table,
                sin=table,
            ),
        )
    ]
    if case.mlp:
        mlp_options = options._replace(activation="gelu", gated=case.rotary_gated)
        blocks.append(
            MlpBlock(kernels, host, mlp_options, inputs((8 if case.rotary_gated else 4) * width, 4 * width))
        )
    for block in blocks:
        block.check()
        out, saved = block.forward(case.train)
        if case.train:
            wanted = [name for name in (*BlockInputs._fields[:7], "mask") if getattr(block.inputs, name)]
            block.backward(out, saved, wanted)


def compile_case(chip, case):
    """The compiled kernels of one case."""
    from fusedlayers.backends.triton import backend as kernels
    from fusedlayers.backends.triton import launch

    compiled = []

    def compile_only(kernel, host, tensors, spec, tilings):
        compiled.append(launch.compile_kernel(kernel.source(host, tensors, spec, tilings), chip, spec))
        return lambda *arguments: None, None, None, None

    with mock.patch.object(launch.Kernel, "_load", compile_only):
        run_blocks(kernels, DryHost(chip), case)
    return compiled


if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        for kernel in compile_case(CHIPS[sys.argv[1]][0], CASES[name]):
            print(
                json.dumps({"case": name, "kernel": kernel.name, "shared": kernel.metadata.shared}),
                flush=True,
            )
