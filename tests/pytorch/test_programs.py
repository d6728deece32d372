"""The main job, the docs' snippets and the benchmark's own logic."""

import contextlib
import io
import json
import tempfile
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks import chart, measure, op_workloads, publish, report, sweep, timing, workloads
from benchmarks.plain_layer import PlainLayer
from fusedlayers import dispatch
from fusedlayers.adapter.self_check import Size
from fusedlayers.runtime.host import Chip
from fusedlayers_torch.__main__ import TorchSelfCheck
from tests.support.environment import ON_GPU, ROOT, for_each, installed, run_python, snippets

_TOPICS = "pytorch", "padding", "backends", "cross_entropy", "ada_norm", "mhc", "serving", "own_layers", "fp8"
PAGES = {"readme": "README.md", **{name: f"docs/{name}.md" for name in _TOPICS}}


class ProgramTest(unittest.TestCase):
    def test_the_main_job(self):
        result = run_python("-m", "fusedlayers_torch")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn("attention on triton, mlp on triton", result.stdout)
        self.assertEqual("No GPU found" in result.stdout, not torch.cuda.is_available())
        self.assertRegex(
            result.stdout, r"Versions: fusedlayers \d.*torch \d.*Triton \d.*\nChip: .*\nKernels: .*\n$"
        )

    def test_the_main_job_on_a_gpu_without_kernels_or_bf16(self):
        turing = SimpleNamespace(chip=Chip("cuda", 75, 40))
        self.addCleanup(dispatch.choose.cache_clear)
        dispatch.choose.cache_clear()
        with (
            mock.patch("fusedlayers_torch.__main__.host_for", return_value=turing),
            mock.patch("fusedlayers.adapter.self_check.Size", return_value=Size(2, 24, 32, 2, 64, steps=2)),
            mock.patch("fusedlayers.backends.triton.backend.refusal", return_value="this GPU is sm_75"),
            mock.patch("torch.cuda.synchronize"),
            mock.patch("sys.argv", ["fusedlayers_torch"]),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            self.assertEqual(TorchSelfCheck().main(), 0)
        self.assertRegex(printed.getvalue(), r"(?s)\nfloat16 .*mlp on portable\n.*this GPU is sm_75")

    @for_each(**PAGES)
    def test_snippets_run(self, page):
        self.assertTrue(snippets(page, "torch"))
        for snippet in snippets(page, "torch"):
            exec(snippet, {"__name__": "__main__"})


class BenchmarkTest(unittest.TestCase):
    def test_a_wrong_variant_is_never_timed(self):
        tiny = mock.patch.dict(workloads.SHAPES, small=workloads.Shape(4, 32, 64, 4, 128))
        with tiny, mock.patch("torch.compile", lambda model, **_: model):
            workload = workloads.Workload(workloads.Cell("small", True, True), "cuda" if ON_GPU else "cpu")
        measure._check(workload)
        workload.variants[workloads.OURS].upstream = 2 * workload.upstream
        self.assertRaisesRegex(RuntimeError, "fusedlayers has", measure._check, workload)

    def test_an_expert_cell_is_checked_and_reported(self):
        """FlashAttention-4 needs a GPU, so torch's attention stands in for it."""
        cell = workloads.Cell("base", training=True, padded=False, against_expert=True)
        times = {workloads.OURS: 20, workloads.EXPERT: 30}
        with (
            mock.patch.dict(workloads.SHAPES, base=workloads.Shape(2, 8, 32, 2, 64)),
            mock.patch.object(workloads, "expert", PlainLayer),
        ):
            workload = workloads.Workload(cell, "cuda" if ON_GPU else "cpu")
        measure._check(workload)
        with (
            mock.patch.object(measure, "_check_kernels"),
            mock.patch.object(timing, "gpu_times", return_value=times),
        ):
            result = measure._measure_encoder(workload, timing.Limits(1e12, 1e9))
        self.assertRegex(report.tables({"cells": [result]}), r"base .* 30 / 20 = 1.50")

    @for_each(
        ada_norm=(0, (9, 32)), loss=(4, (9, 27)), linear_loss=(8, (40, 16, 27, 0.5)), mhc=(9, (5, 4, 16))
    )
    def test_the_peers_agree_and_the_fastest_decides_for(self, choice):
        cell = op_workloads.OP_CELLS[choice[0]]._replace(sizes=choice[1])
        with (
            mock.patch("torch.compile", lambda form, **_: form),
            mock.patch("importlib.util.find_spec", return_value=None),  # no optional library
        ):
            workload = op_workloads.OpWorkload(cell, "cuda" if ON_GPU else "cpu")
        measure._check(workload)

        workload.variants["uncaptured"] = workload.variants["eager"]
        gpu = {workloads.OURS: 10, "eager": 40, "compiled": 30}
        times = {
            "gpu": gpu,
            "wall": dict.fromkeys(workload.variants, 90) | {workloads.OURS: 20, "uncaptured": 50},
        }
        with (
            mock.patch.object(measure, "_times", return_value=times),
            mock.patch.object(workloads.Variant, "peak_bytes", return_value=2**20),
        ):
            result = measure._measure_op(workload, timing.Limits(1e12, 1e9))
        self.assertEqual(
            (result["fastest_peer"], result["clock"], result["ratio"]), ("uncaptured", "wall", 2.5)
        )
        self.assertIn(cell.name, report.tables({"cells": [result]}))

    @for_each(causal=("causal", True), float_mask=("float-mask", False), autocast=("autocast", True))
    def test_the_sweep_checks_and_reports(self, choice):
        cell = sweep.SweepCell(*choice)
        tiny = sweep.SETTINGS[cell.label]._replace(batch=2, length=9, width=64)
        self.addCleanup(setattr, torch.backends.cuda.matmul, "fp32_precision", "none")
        with (
            mock.patch.dict(sweep.SETTINGS, {cell.label: tiny}),
            mock.patch.object(timing, "wall_times", return_value={workloads.OURS: 20, "eager": 50}),
        ):
            result = measure._measure_sweep(sweep.SweepWorkload(cell, "cuda" if ON_GPU else "cpu"), None)
        self.assertEqual(result["back_ends"], ["triton" if ON_GPU else "portable"])
        self.assertRegex(report.tables({"cells": [result]}), rf"{cell.label} .* 20 / 50 +\| 2.50")

    def test_the_docs_show_the_recorded_results(self):
        results = json.loads((ROOT / "benchmarks/results/results.json").read_text())
        for page, blocks in publish.blocks(results).items():
            for block in blocks:
                self.assertIn(block, (ROOT / page).read_text())
        if installed("matplotlib"):
            with tempfile.TemporaryDirectory() as folder:
                chart.draw_chart(results, Path(folder, "chart.png"))
                self.assertGreater(Path(folder, "chart.png").stat().st_size, 0)
