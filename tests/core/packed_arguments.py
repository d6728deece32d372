"""Replays plans for sm_90 at several sizes, and reads each launch as the kernel's PTX declares it.

What it reads must be what the launchers ask for when they are planned afresh at that size.
Run as `python -m tests.core.packed_arguments`, with FUSEDLAYERS_TEST_COMPILE_ONLY=1.
"""

import math
import re
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from fusedlayers.backends.triton import steps
from fusedlayers.backends.triton.launch import Kernel
from fusedlayers.ops import program as programs
from fusedlayers.runtime.host import ITEM_SIZES
from fusedlayers.runtime.sizes import example_of
from tests.core.stand_in_driver import MAP, EncodedMap, stand_in_driver
from tests.support.compile_matrix import CASES, CHIPS
from tests.support.segments import segment_calls
from tests.support.shapes_only import ShapesOnlyHost

CHIP = CHIPS["sm_90"][0]
NAMES = "packed_bert_autocast", "packed_fp8"  # the compile matrix leaves their kernels in Triton's cache
GRIDS = ((32, 512), (31, 500), (37, 403))  # of one size class
_CODES = {"u32": "I", "u64": "Q", "f32": "f", "b8": MAP}
_MAP_DTYPES = {"float8_e4m3fn": 0, "float16": 6, "float32": 7, "bfloat16": 9}  # CUtensorMapDataType


class Asked(NamedTuple):
    programs: int
    tensors: Any
    scalars: Any
    spec: Any
    tilings: Any = ()


def asked_launches(case):
    asked, host = [], ShapesOnlyHost(CHIP)
    program, arguments = segment_calls(host.tensor, case)[-1].arguments(host)
    with mock.patch.object(Kernel, "launch", lambda kernel, plan, *rest: asked.append(Asked(*rest))):
        program.bind(*arguments)
    return [launch for launch in asked if example_of(launch.programs)]


def check_launch(host, asked, ran):
    assert ran.programs == example_of(asked.programs), (asked, ran)
    found = list(ran.arguments)
    for index, slot in enumerate(asked.tensors):
        if slot is None:
            continue
        address = found.pop(0)
        if index < len(asked.tilings):
            (rows, columns), block = map(example_of, asked.tilings[index].shape), asked.tilings[index].block
            tiles, address = address, address.address
            assert tiles[2:6] == (_MAP_DTYPES[slot.dtype], columns, rows, columns * ITEM_SIZES[slot.dtype])
            # A box is as wide as its swizzle, and the kernel fetches a wider block in several.
            assert tiles.box_rows == block[0] and block[1] % tiles.box_columns == 0, (tiles, block)
            assert tiles.box_columns * ITEM_SIZES[slot.dtype] == 16 << tiles.swizzle, tiles
            assert [found.pop(0) for _ in range(4)] == [rows, columns, columns, 1], (asked, ran)
        end = address + math.prod(map(example_of, slot.shape)) * ITEM_SIZES[slot.dtype]
        assert any(whole.address <= address and end <= whole.end for whole in host.allocated), (slot, ran)
        assert not (slot.aligned and address % 16), (slot, ran)
    scalars = [
        float(np.float32(value)) if type(value) is float else example_of(value) for value in asked.scalars
    ]
    wrapped = [value % 2**32 if type(value) is int and value < 0 else value for value in scalars]
    assert found == [*wrapped, 0, 0], (asked, ran)  # Triton adds two scratch buffers


def main(driver, name):
    threads = {}

    def load(kernel, gpu):
        declared = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1].split(",")
        driver.parameters[id(kernel)] = [_CODES[re.search(r"\.([buf]\d+) ", line)[1]] for line in declared]
        threads[id(kernel)] = int(re.search(r"\.(?:req|max)ntid (\d+)", kernel.asm["ptx"])[1])
        return id(kernel)

    host, recordings, launches, maps = ShapesOnlyHost(CHIP), set(), 0, 0
    for batch, length in GRIDS:
        case = CASES[name]._replace(batch=batch, length=length)
        host.allocated[:] = host.allocated[-1:]  # so that an address from the call before is out of bounds
        driver.ran.clear()
        program, arguments = segment_calls(host.tensor, case)[-1].arguments(host)
        with mock.patch.object(steps, "_loaded", load):
            (out, *bundle), tape = program.forward(*arguments)
            if case.train:
                kept = [arguments[1][index] for index in tape.recording.kept]
                programs.run_backward(tape, [*kept, *bundle, host.tensor(*out.shape, dtype=out.dtype)])
        recordings.add(tape.recording)
        for asked, ran in zip(asked_launches(case), driver.ran, strict=True):
            check_launch(host, asked, ran)
            assert ran.threads == threads[ran.function], ran
            launches, maps = (
                launches + 1,
                maps + sum(isinstance(value, EncodedMap) for value in ran.arguments),
            )
    assert len(recordings) == 1, "the sizes must share a plan"
    print(f"{launches} launches, {maps} tensor maps, {driver.graph_launches} graph launches")


if __name__ == "__main__":
    with stand_in_driver() as stand_in, mock.patch.object(programs, "LOOKS_AHEAD", False):
        for name in NAMES:
            main(stand_in, name)
