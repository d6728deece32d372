"""The core without torch, through the launch code that Paddle uses on a GPU."""

import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np

from fusedlayers.runtime.host import Chip
from tests.core.array_host import CASES
from tests.support.accuracy import assert_accurate
from tests.support.environment import ROOT, for_each, installed, run_python

needs_triton = unittest.skipUnless(installed("triton"), "needs Triton")


def named(*names):
    return for_each(**{name: name for name in names})


@needs_triton
class LayerOnArrays(unittest.TestCase):
    def check_layer(self, library, name, **variables):
        with tempfile.TemporaryDirectory() as folder:
            script, path = Path(__file__).with_name("array_host.py"), Path(folder, "results.npz")
            search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
            process = run_python(script, library, name, path, PYTHONPATH=search_path, **variables)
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


@needs_triton
class ActiveDriverTest(unittest.TestCase):
    """What loading leaves as Triton's process-wide driver, with CUDA itself mocked."""

    def setUp(self):
        from fusedlayers.backends.triton import cuda_driver

        self.config, self.tritons_own = cuda_driver.driver, mock.Mock()
        self.enterContext(mock.patch.multiple(self.config, _active=None, _default=self.tritons_own))
        self.enterContext(mock.patch.multiple(cuda_driver, _utilities=mock.Mock(), _primary_context=str))
        self.cuda = self.enterContext(mock.patch.object(cuda_driver, "call_cuda"))
        self.loading = cuda_driver.loading_on(3, Chip("cuda", 90, 132))

    def test_the_device_is_ours_only_while_loading(self):
        with self.loading:
            self.assertEqual(self.config.active.get_current_device(), 3)
            self.assertEqual(self.config.active.get_current_target().arch, 90)
            utilities = self.config.active.utils
        self.assertIs(self.config.active.utils, utilities)
        self.assertIs(self.config.active.get_current_device, self.tritons_own.get_current_device)
        self.assertIs(self.config.active.get_current_stream, self.tritons_own.get_current_stream)

    def test_an_active_driver_and_context_come_back_after_a_failure(self):
        self.config.set_active(self.tritons_own)
        with self.assertRaises(MemoryError), self.loading:
            raise MemoryError
        self.assertIs(self.config.active, self.tritons_own)
        functions = [call.args[0] for call in self.cuda.call_args_list]
        self.assertEqual(functions, ["cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"])
