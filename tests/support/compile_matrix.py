"""Plans ops for a chip that need not be there, and compiles the kernels that they would launch.

Run as `python -m tests.support.compile_matrix sm_90 [case ...]`, with FUSEDLAYERS_TEST_COMPILE_ONLY=1.
With FUSEDLAYERS_TEST_THOROUGH=1 there are more cases, and each prepares every size class.
"""

import json
import re
import sys
from unittest import mock

from fusedlayers.ops import program as programs
from fusedlayers.ops.recording import Recording
from fusedlayers.runtime.cuda import driver
from fusedlayers.runtime.cuda.launch import KernelLaunch
from fusedlayers.runtime.host import Chip
from tests.ops.compiled_cases import OP_CASES, op_calls
from tests.support.segments import SegmentCase, segment_calls
from tests.support.shapes_only import ShapesOnlyHost
from tests.support.thorough import THOROUGH, if_thorough

# The chip, and the most shared memory that one program may use on it.
CHIPS = {
    "sm_80": (Chip("cuda", 80, 108), 163 * 1024),
    "sm_89": (Chip("cuda", 89, 128), 99 * 1024),
    "sm_90": (Chip("cuda", 90, 132), 227 * 1024),
    "sm_100": (Chip("cuda", 100, 148), 227 * 1024),
    "gfx942": (Chip("hip", "gfx942", 304), 64 * 1024),
}

BERT = SegmentCase(embeddings=True, separate_qkv=True)
INFERENCE = {"dropout": 0.0, "train": False}
FP8 = {"fp8": True, **INFERENCE}
CASES = {
    "training": SegmentCase(),
    "small_masked": SegmentCase(
        "float16", 2, 37, 32, 4, key_mask=True, mask=True, norm_first=True, sequence_first=True
    ),
    "packed_inference": SegmentCase(packed="device", key_mask=True, **INFERENCE),
    "packed_bert_autocast": BERT._replace(packed="host", autocast=True),
    "packed_rotary_gated": SegmentCase(packed="device", rotary_gated=True),
    "head_128_causal": SegmentCase(head_size=128, heads=8, key_heads=2, window=128, causal=True, mlp=False),
    "head_256_masked": SegmentCase(head_size=256, heads=3, mask=True, mlp=False),
    "packed_extras": SegmentCase("float16", packed="host", norm_first=True, extras=True),
    "packed_lora": SegmentCase(packed="host", autocast=True, lora_rank=16, mlp=False),
    "packed_fp8": SegmentCase(packed="device", norm_first=True, **FP8),
    "float32": SegmentCase("float32", key_mask=True),
    "float32_head_256": SegmentCase("float32", head_size=256, heads=3, mlp=False),
    **OP_CASES,
    **if_thorough(
        inference=SegmentCase(**INFERENCE),
        bert_autocast=BERT._replace(key_mask=True, autocast=True),
        bert_inference=BERT._replace(key_mask=True, **INFERENCE),
        captured_bert=BERT._replace(packed="device"),
        packed_minilm=BERT._replace(dtype="float16", head_size=32, packed="device", **INFERENCE),
        packed_float32=BERT._replace(dtype="float32", packed="host"),
        packed_float32_inference=BERT._replace(dtype="float32", packed="device", **INFERENCE),
        packed_pre_norm_autocast=SegmentCase(packed="host", norm_first=True, autocast=True),
        paddle_weights=SegmentCase(out_first=False, separate_qkv=True, packed="host"),
        extras_head_256=SegmentCase(
            packed="device",
            head_size=256,
            heads=3,
            key_heads=1,
            norm_first=True,
            extras=True,
            rotary_gated=True,
        ),
        extras_float32=SegmentCase("float32", packed="host", norm_first=True, extras=True, lora_rank=64),
        extras_head_128=SegmentCase(
            "float16", head_size=128, heads=8, packed="host", norm_first=True, extras=True, lora_rank=3
        ),
        fp8_post_norm=SegmentCase(packed="device", layers=2, **FP8),
        fp8_gated=SegmentCase("float16", norm_first=True, rotary_gated=True, extras=True, **FP8),
        fp8_paddle_weights=BERT._replace(out_first=False, autocast=True, layers=2, **FP8),
        odd_width=SegmentCase(head_size=45, heads=17, packed="host"),
    ),
}
EVERY_SIZE_CLASS = set(CASES) if THOROUGH else {"packed_inference"}


def cases_for(chip):
    from fusedlayers.backends.triton.fp8.linear import fp8_refusal

    has_fp8 = not fp8_refusal(CHIPS[chip][0])
    return [name for name, case in CASES.items() if has_fp8 or not getattr(case, "fp8", False)]


def compile_case(chip, name):
    """Each compiled kernel, and whether the CUDA driver would be given its arguments directly."""
    from fusedlayers.backends.triton import launch, steps

    host, case, recordings, compiled = ShapesOnlyHost(chip), CASES[name], [], {}

    def record(*arguments):
        recordings.append(Recording(*arguments))
        return recordings[-1]

    def note_step(kernel, *arguments):
        with mock.patch.object(type(kernel), "run", None):  # Triton's own launcher needs a GPU
            is_direct = isinstance(steps.compiled_step(kernel, *arguments), KernelLaunch)
        compiled[kernel] = is_direct and compiled.get(kernel, True)
        return print

    with (
        mock.patch.multiple(programs, Recording=record, LOOKS_AHEAD=name in EVERY_SIZE_CLASS),
        mock.patch.object(launch, "compiled_step", note_step),
        mock.patch.object(driver, "load_kernel"),
    ):
        for call in (segment_calls if isinstance(case, SegmentCase) else op_calls)(host.tensor, case):
            recordings.clear()
            program, arguments = call.arguments(host)
            program.bind(*arguments)
            for recording in recordings:
                for direction in ("forward", "backward") if call.wanted else ("forward",):
                    recording.plan(direction)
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
    for name in sys.argv[2:] or cases_for(sys.argv[1]):
        for kernel, is_direct in compile_case(CHIPS[sys.argv[1]][0], name).items():
            code = kernel.asm["ttgir"]
            open_barriers = code.count("ttng.init_barrier") - code.count("ttng.inval_barrier")
            facts = {"shared": kernel.metadata.shared, "open_barriers": open_barriers, "direct": is_direct}
            facts["early_refills"] = early_refills(code, kernel.metadata.num_stages)
            print(json.dumps({"case": name, "kernel": kernel.name} | facts), flush=True)
