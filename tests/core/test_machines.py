"""A machine that cannot run the kernels gets the portable path, and one warning with cause and cure."""

import os
import unittest
import warnings
from types import SimpleNamespace
from unittest import mock

from fusedlayers import BackendError, dispatch
from fusedlayers.runtime.cuda import driver, launch
from fusedlayers.runtime.host import Chip
from tests.core.stand_in_driver import stand_in_driver
from tests.support.environment import require

require("triton")

from fusedlayers.backends.triton import interpreter, machine  # noqa: E402

HOPPER, MI300 = Chip("cuda", 90, 132), Chip("hip", "gfx942", 304)


class MachineTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(mock.patch.object(interpreter, "ENABLED", False))
        self.build_launcher = launch.compiled_launcher.__wrapped__
        self.driver = self.enterContext(stand_in_driver())
        for cached in (dispatch.choose, dispatch._warn_once, machine.shortcoming):
            cached.cache_clear()
            self.addCleanup(cached.cache_clear)

    def choices(self, chip):
        with warnings.catch_warnings(record=True, action="always") as caught:
            calls = [
                dispatch.choose(op, ("auto",), chip, dtype, None)
                for op, dtype in (("attention", "float16"), ("mlp", "float32"))
            ]
        return {call.backend for call in calls}, [str(warning.message) for warning in caught]

    def assert_falls_back(self, chip, cause_and_cure):
        backends, (message,) = self.choices(chip)
        self.assertEqual(backends, {"portable"})
        self.assertRegex(message, cause_and_cure)
        with self.assertRaisesRegex(BackendError, cause_and_cure):
            dispatch.choose("mlp", ("triton",), chip, "float16", None)

    def test_a_sound_machine_gets_the_kernels_in_silence(self):
        self.assertEqual(self.choices(HOPPER), ({"triton"}, []))

    def test_a_t4(self):
        self.assert_falls_back(Chip("cuda", 75, 40), "Ampere or a newer GPU.*sm_75")

    def test_no_c_compiler(self):
        with (
            mock.patch.dict(os.environ, CC="no-such-compiler"),
            mock.patch.object(launch, "compiled_launcher", self.build_launcher),
        ):
            self.assert_falls_back(HOPPER, "no C compiler works.*no-such-compiler.*gcc")

    def test_windows(self):
        with mock.patch.object(driver, "library", side_effect=FileNotFoundError("libcuda.so.1")):
            self.assert_falls_back(HOPPER, "only on Linux, or in WSL")

    def test_a_driver_that_is_older_than_tritons_assembler(self):
        self.driver.version = 12060
        with mock.patch.object(machine, "_assembler_version", return_value=13):
            self.assert_falls_back(HOPPER, "CUDA 13.*CUDA 12 driver.*driver 580 or later, or an older Triton")

    def test_a_driver_loads_the_later_minor_versions(self):
        self.driver.version = 1000 * machine._assembler_version(90)
        self.assertGreaterEqual(self.driver.version, 12000)
        self.assertEqual(self.choices(HOPPER), ({"triton"}, []))

    def test_amd_without_pythons_headers(self):
        active = mock.Mock(**{"get_current_target.side_effect": RuntimeError("Python.h is missing")})
        with mock.patch.object(machine.triton.runtime, "driver", SimpleNamespace(active=active)):
            self.assert_falls_back(MI300, "Python.h is missing.*Python's headers")

    def test_a_call_that_no_kernel_covers_is_not_blamed_on_the_machine(self):
        with warnings.catch_warnings(action="error"):
            self.assertEqual(
                dispatch.choose("mlp", ("auto",), HOPPER, "float16", "too wide").reason, "too wide"
            )
