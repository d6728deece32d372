"""The FP8 benchmarks: their checks, their peer's layer and their figures."""

import unittest

import torch
import torch.nn.functional as F

from benchmarks import fp8, fp8_accuracy
from benchmarks.plain_layer import PlainLayer
from benchmarks.workloads import Shape
from fusedlayers import use_backend


class Fp8BenchmarkTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(torch.no_grad())
        self.cell = fp8.LayerCell(Shape(2, 16, 32, 2, 64), padded=False, device="cpu")

    def test_a_wrong_result_is_refused(self):
        out = self.cell.stock(self.cell.x)
        self.cell.check(out)
        self.assertRaisesRegex(RuntimeError, "times the allowed error", self.cell.check, 1.05 * out)

    def test_a_layer_that_runs_without_fp8_is_refused(self):
        with use_backend("portable"), self.assertWarnsRegex(UserWarning, "fp8=True has no effect"):
            self.assertRaisesRegex(RuntimeError, "not every block ran in FP8", self.cell.step, fp8.FP8)

    def test_the_peer_computes_the_stock_layer(self):
        stock, x = self.cell.stock.float(), self.cell.x.float()
        torch.testing.assert_close(PlainLayer(stock, self.cell.real)(x), stock(x))

    def test_the_mean_leaves_out_the_job(self):
        times = {"base": (100, 150), "long": (100, 110), fp8.JOB.title: (100, 900)}
        rows = {name: {fp8.FP8: ours, fp8.SIXTEEN_BIT: other} for name, (ours, other) in times.items()}
        self.assertRegex(fp8.table(rows), r"mean of the layers[ |]+1\.30")

    def test_drift_counts_the_neighbours_that_leave(self):
        exact = torch.tensor([[1.0, 0.0]] * 11 + [[0.0, 1.0]] * 11)
        exact = F.normalize(exact + torch.linspace(0, 0.1, 22)[:, None])
        swapped = exact[[21, *range(1, 21), 0]]  # two texts lose all ten, and the others one each
        self.assertAlmostEqual(fp8_accuracy.drift(swapped, exact).changed, (2 * 10 + 20) / 22, places=5)
        self.assertEqual(fp8_accuracy.drift(exact, exact)[2:], (0, 1))
