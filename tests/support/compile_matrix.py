"""Compiles, with no GPU, the kernels that the ops would launch on a given chip.

Run as `python -m tests.support.compile_matrix sm_90 [case ...]`, with FUSEDLAYERS_TEST_COMPILE_ONLY=1.
"""

import functools
import json
import math
import re
import sys
from typing import NamedTuple
from unittest import mock

from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.mlp import MlpBlock

from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Planner, Slot
from tests.ops.compiled_cases import OP_CASES, plan_ops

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
    "packed_few_rows": Case(batch=6, packed=True, mlp=False),
    "head_128_causal": Case(head_size=128, heads=8, causal=True, mlp=False),
    "head_256_masked": Case(head_size=256, heads=8, mask=True, mlp=False),
    "float32": Case("float32", key_mask=True),
    "float32_head_256": Case("float32", head_size=256, heads=2, mlp=False),
    **OP_CASES,
}


def placeholder(*shape, dtype):
    return Slot(1, shape, dtype, strides=tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def plan_blocks(kernels, plan, case):
    tensor = functools.partial(placeholder, dtype=case.dtype)
    batch, length, width = case.batch, case.length, case.heads * case.head_size
    options = BlockOptions(case.dtype, case.dtype, case.norm_first, 1e-5, case.dropout, case.dropout)
    x = tensor(length, batch, width) if case.sequence_first else tensor(batch, length, width)
    shared = {"seed": tensor(2, dtype="int32")}
    if case.packed:
        x = tensor(batch * length // 2, width)
        sizes = {"starts": (batch + 1,), "origins": x.shape[:1], "slots": (batch, length)}
        shared |= {name: tensor(*shape, dtype="int32") for name, shape in sizes.items()}
        index = kernels.index_tokens(plan, tensor(batch, length), -1e4)
        if not case.train:
            shared["row_count"] = index[-1]
        for packs in (True, False):
            kernels.move_tokens(plan, x, x, *index[1:3], shared.get("row_count"), packs, False)

    def inputs(projected, hidden, **more):
        vector = tensor(width)
        weights = (tensor(width, hidden), vector, tensor(projected, width), tensor(projected))
        return BlockInputs(x, vector, vector, *weights, **shared, **more)

    table = tensor(1, length, case.head_size) if case.rotary_gated else None
    blocks = [
        AttentionBlock(
            kernels,
            plan,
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
    if case.rotary_gated:
        kernels.join_parts(
            plan, [tensor(width, width)] * 3, [tensor(width), None, tensor(width)], 0, case.dtype
        )
    if case.mlp:
        mlp_options = options._replace(activation="gelu", gated=case.rotary_gated)
        blocks.append(
            MlpBlock(kernels, plan, mlp_options, inputs((8 if case.rotary_gated else 4) * width, 4 * width))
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
    from fusedlayers.backends.triton.steps import Compiled

    compiled = []

    def compile_only(host, source, spec):
        compiled.append(launch.compile_kernel(source, chip, spec))
        return Compiled(mock.Mock())

    names = {name: name for name in ("float32", "float16", "bfloat16", "int32", "int64", "bool")}
    host = mock.Mock(
        chip=chip, cublaslt=None, dtypes=names, dtype_names=names, float32="float32", int32="int32"
    )
    with mock.patch.object(launch, "load_kernel", compile_only):
        plan = Planner(host, 1, allows_tf32=False)
        if isinstance(case, Case):
            plan_blocks(kernels, plan, case)
        else:
            plan_ops(kernels, plan, placeholder, case)
    return compiled


def early_refills(code, stages):
    """Buffers of a pipelined loop that are refilled while Hopper's tensor cores may still read them.

    A product that outlasts its step needs a buffer for every stage. Triton leaves one out if the loop also
    loads that operand into registers.
    """
    found = []
    for function in code.split("tt.func ")[1:]:
        short = re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", function)
        waits = re.findall(r"warp_group_dot_wait (.*) \{pendings = [1-9]", function)
        in_flight = set(re.findall(r"%\w+", " ".join(waits)))
        for ring in (name for name, count in short if int(count) < stages):
            views = set(re.findall(rf"(%\w+) = ttg.memdesc_index {ring}\[", function))
            views |= {
                new for new, old in re.findall(r"(%\w+) = ttg.memdesc_trans (%\w+)", function) if old in views
            }
            if views & in_flight and views & set(re.findall(r"ttg.local_load (%\w+)", function)):
                found.append(ring)
    return found


if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        for kernel in compile_case(CHIPS[sys.argv[1]][0], CASES[name]):
            code = kernel.asm["ttgir"]
            open_barriers = code.count("ttng.init_barrier") - code.count("ttng.inval_barrier")
            facts = {"shared": kernel.metadata.shared, "open_barriers": open_barriers}
            facts["early_refills"] = early_refills(code, kernel.metadata.num_stages)
            print(json.dumps({"case": name, "kernel": kernel.name} | facts), flush=True)
