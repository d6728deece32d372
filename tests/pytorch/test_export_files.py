"""Exported programs and ONNX files take other shapes, and run without this library."""

import tempfile
import warnings
from pathlib import Path

import torch

from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import SMALL, TorchTest, layer_inputs, patched, stock_encoder
from tests.support.environment import require, run_python
from tests.support.thorough import thorough

AXES = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
DYNAMIC = {"src": AXES, "src_key_padding_mask": AXES}
RUN_WITHOUT_THE_LIBRARY = """
import sys
sys.modules.update(fusedlayers=None, fusedlayers_torch=None)
import torch
program, inputs, out = sys.argv[1:]
torch.save(torch.export.load(program).module()(**torch.load(inputs)), out)
"""


def example(batch, length, padding):
    inputs = layer_inputs(SMALL._replace(batch=batch, length=length, padding=padding))
    return {name: value.detach().cpu() for name, value in inputs.items()}


class ExportedFileTest(TorchTest):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(warnings.catch_warnings(action="ignore"))
        stock = stock_encoder().cpu()
        self.fused = patched(stock, skip_padding=True).eval()
        self.example, self.other = example(2, 11, "right"), example(3, 7, "holes")
        self.expected = zeroing_padding(stock)(**self.other).detach()

    @thorough
    def test_a_saved_program_loads_without_the_library(self):
        program, inputs, out = (str(self.folder / name) for name in ("program.pt2", "inputs", "out"))
        with self.on_triton(["portable"] * 4), torch.no_grad():
            exported = torch.export.export(self.fused, (), self.example, dynamic_shapes=DYNAMIC)
        torch.export.save(exported, program)
        torch.save(self.other, inputs)
        result = run_python("-c", RUN_WITHOUT_THE_LIBRARY, program, inputs, out)
        self.assertEqual(result.returncode, 0, result.stderr)
        torch.testing.assert_close(torch.load(out), self.expected)

    def test_onnx_runtime_under_no_grad(self):
        require("onnxscript")
        require("onnxruntime")
        import onnxruntime

        path = self.folder / "model.onnx"
        with self.on_triton(["portable"] * 4), torch.no_grad():
            exported = torch.onnx.export(
                self.fused, (), path, kwargs=self.example, dynamic_shapes=DYNAMIC, verbose=False
            )
        self.assertEqual({node.domain for node in exported.model.graph}, {""})
        runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (out,) = runtime.run(None, {name: value.numpy() for name, value in self.other.items()})
        torch.testing.assert_close(torch.from_numpy(out), self.expected)
