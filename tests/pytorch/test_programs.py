"""The main job, the docs' snippets and the benchmark's own logic."""

import json
import re
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch

from benchmarks import measure, report, workloads
from tests.environment import ON_GPU, ROOT, for_each, installed, run_python

PAGES = {"readme": "README.md", **{name: f"docs/{name}.md" for name in ("pytorch", "padding", "backends")}}


class ProgramTest(unittest.TestCase):
    def test_the_main_job(self):
        result = run_python("-m", "fusedlayers_torch")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn("attention on triton, mlp on triton", result.stdout)
        self.assertEqual("No GPU found" in result.stdout, not torch.cuda.is_available())

    @for_each(**PAGES)
    def test_snippets_run(self, page):
        snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        self.assertTrue(snippets)
        for snippet in snippets:
            exec(snippet, {})


class BenchmarkTest(unittest.TestCase):
    def test_a_wrong_variant_is_never_timed(self):
        tiny = mock.patch.dict(workloads.SHAPES, small=workloads.Shape(4, 32, 64, 4, 128))
        with tiny, mock.patch("torch.compile", lambda model, **_: model):
            workload = workloads.Workload(workloads.Cell("small", True, True), "cuda" if ON_GPU else "cpu")
        measure._check(workload)
        workload.variants[workloads.OURS].upstream = 2 * workload.upstream
        self.assertRaisesRegex(RuntimeError, "fusedlayers has", measure._check, workload)

    def test_the_docs_show_the_recorded_results(self):
        results = json.loads((ROOT / "benchmarks/results/results.json").read_text())
        self.assertIn(report.tables(results), (ROOT / "docs/benchmarks.md").read_text())
        if installed("matplotlib"):
            with tempfile.TemporaryDirectory() as folder:
                report.draw_chart(results, Path(folder, "chart.png"))
                self.assertGreater(Path(folder, "chart.png").stat().st_size, 0)
