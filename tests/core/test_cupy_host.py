"""The core without torch, through the launch code that Paddle uses on a GPU."""

import os
import tempfile
import unittest
from pathlib import Path

import numpy as np

from tests.core.array_host import CASES
from tests.support.accuracy import assert_accurate
from tests.support.environment import ROOT, for_each, installed, run_python
from tests.support.seeds import shifted

needs_triton = unittest.skipUnless(installed("triton"), "needs Triton")


def named(*names):
    return for_each(**{name: name for name in names})


@needs_triton
class LayerOnArrays(unittest.TestCase):
    def check_layer(self, library, name, **variables):
        with tempfile.TemporaryDirectory() as folder:
            script, path = Path(__file__).with_name("array_host.py"), Path(folder, "results.npz")
            search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
            arguments = library, name, str(shifted(0)), path
            process = run_python(script, *arguments, PYTHONPATH=search_path, **variables)
            self.assertEqual(process.returncode, 0, process.stderr)
            with np.load(path) as saved:
                results = dict(saved)
        self.assertEqual(list(results["backends"]), ["triton", "triton"])
        self.assertEqual(results["descriptors"] > 0, CASES[name].tma and results["hopper"])
        ours, stock, exact = (
            {key.removeprefix(group): values for key, values in results.items() if key.startswith(group)}
            for group in ("ours/", "stock/", "exact/")
        )
        self.assertEqual(len(exact), 18)  # the output, and the gradients of the input and 16 parameters
        assert_accurate(ours, stock, exact, CASES[name].dtype)
        return results


class NumpyHostTest(LayerOnArrays):
    @named("float32", "float16_pre_norm", "small_tma")
    def test_in_the_interpreter(self, name):
        self.check_layer("numpy", name, TRITON_INTERPRET="1")


class CupyHostTest(LayerOnArrays):
    @classmethod
    def setUpClass(cls):
        if not installed("cupy") or run_python("-c", "import cupy; cupy.cuda.Device().attributes").returncode:
            raise unittest.SkipTest("needs CuPy and a GPU")

    @named("float32", "float16_pre_norm", "large_tma")
    def test_on_its_own_stream(self, name):
        self.assertNotEqual(self.check_layer("cupy", name)["stream"], 0)

    @unittest.skipUnless(installed("torch"), "needs torch")
    def test_torch_can_use_triton_between_two_runs(self):
        self.check_layer("cupy", "then_torch")
