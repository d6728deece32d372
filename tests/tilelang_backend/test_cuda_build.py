"""Builds every kernel for a GPU, with none present. FUSEDLAYERS_TEST_ARCH=80 names another than sm_90a."""

import ctypes.util
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import tilelang
import torch
from tilelang.contrib.nvcc import get_nvcc_compiler
from tilelang.env import CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

from fusedlayers import use_backend
from fusedlayers.backends.tilelang import backend, launch
from fusedlayers.runtime.host import Chip
from fusedlayers_torch import framework, functional
from fusedlayers_torch.host import TorchHost
from tests.tilelang_backend.test_pytorch import residual_norm

CHIP = Chip("cuda", int(os.environ.get("FUSEDLAYERS_TEST_ARCH", "90")), 132)
SHARED_MEMORY_LIMIT = 99 * 1024  # the least of any GPU from sm_80 on


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def on_the_chip(function, *arguments):
    """Plans forward and backward for `CHIP`, although the tensors are on the CPU."""
    host = TorchHost(torch.device("cpu"))
    host.chip = CHIP
    with mock.patch.object(framework, "host_for", lambda device: host), use_backend("tilelang"):
        results = function(*arguments)
        results = results if isinstance(results, tuple) else [results]
        torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def planned_kernels():
    found = {}

    def note(kernel, plan, programs, spec, tensors, scalars):
        found[kernel, spec, launch.dtype_names(plan, tensors)] = None

    def small(*shape):
        return empty(*shape, dtype=torch.float32)

    with mock.patch.object(launch.Kernel, "launch", note):
        on_the_chip(functional.ada_layer_norm_zero, empty(2, 9, 4096), *[empty(2, 4096)] * 3)
        on_the_chip(residual_norm, *[empty(9, 3000)] * 2, *[empty(3000)] * 3, 0.1)
        alphas = [small(1), 0.5, 0.5]
        on_the_chip(functional.mhc_pre, empty(9, 4, 2560), small(10240, 24), small(24), *alphas)
        on_the_chip(functional.mhc_post, empty(9, 2560), small(9, 4), empty(9, 4, 2560))
    return list(found)


@unittest.skipUnless(backend.has_nvcc(), "needs nvcc")
class CudaBuildTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def lowered(self, index, kernel, spec, dtypes):
        function = kernel.prim_func(CHIP, spec, dtypes).with_attr("global_symbol", f"{kernel.name}_{index}")
        target = tilelang.tvm.target.Target(launch.target(CHIP))
        with tilelang.transform.PassContext(opt_level=3, config=launch.PASS_CONFIGS), target:
            artifact = tilelang.lower(function, target=target)
        (lowered,) = artifact.device_mod.functions.values()
        self.assertLessEqual(int(lowered.attrs.get("dyn_shared_memory_buf", 0)), SHARED_MEMORY_LIMIT)
        return artifact.kernel_source

    def test_every_kernel_compiles_without_spills_and_moves_16_bytes_at_a_time(self):
        planned = planned_kernels()
        modules = [module for name, module in sys.modules.items() if name.startswith(backend.__package__)]
        values = [value for module in modules for value in vars(module).values()]
        self.assertEqual({row[0] for row in planned}, {v for v in values if isinstance(v, launch.Kernel)})

        # One file, since nvcc takes longer over the headers than over any kernel.
        source = self.folder / "kernels.cu"
        source.write_text("\n".join(self.lowered(index, *row) for index, row in enumerate(planned)))
        options = [f"-arch={launch.target(CHIP)['arch']}", "-std=c++20", "-w", *launch.NVCC_FLAGS]
        includes = [f"-I{TILELANG_TEMPLATE_PATH}", f"-I{CUTLASS_INCLUDE_DIR}"]
        command = [get_nvcc_compiler(), *options, *includes, "--cubin", "--keep", "-Xptxas=-v", source]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(result.returncode, 0, result.stderr)
        frames = dict(re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame", result.stderr))
        self.assertEqual(list(frames.values()), ["0"] * len(planned), frames)

        entries = (self.folder / "kernels.ptx").read_text().split(".entry ")[1:]
        self.assertEqual(len(entries), len(planned))
        for entry in entries:
            name = entry.partition("(")[0]
            with self.subTest(name):
                self.assertNotRegex(entry, r"\b(atom|red)\.")
                if CHIP.arch >= 90:
                    self.assertNotRegex(entry.partition("griddepcontrol.wait")[0], r"(ld|st)\.global")
                if not re.match(
                    r"sum_parts|arrange_factors|mixing_weights_(backward|\d)", name
                ):  # small arrays
                    self.assertRegex(entry, r"ld\.global\S*\.v4\.[bu]32")
                    self.assertNotRegex(entry, r"(ld|st)\.global\S*\.[bu]16")

    @unittest.skipIf(ctypes.util.find_library("cuda"), "the launch would reach a GPU")
    def test_a_launch_with_no_driver_raises_cudas_error(self):
        (self.folder / "libcuda.a").write_text("!<arch>\n")  # TileLang links the driver, but calls none of it
        with (
            mock.patch.dict(os.environ, LIBRARY_PATH=str(self.folder)),
            self.assertRaisesRegex(RuntimeError, "^add_to_streams did not launch: .*(driver|device)"),
        ):
            on_the_chip(functional.mhc_post, empty(9, 2560), empty(9, 4), empty(9, 4, 2560))
