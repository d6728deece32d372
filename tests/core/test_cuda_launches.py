"""Runs of launches and their graphs, against a stand-in for the CUDA driver."""

import os
import unittest
from unittest import mock

from fusedlayers.runtime.cuda import launch
from fusedlayers.runtime.cuda.launch import Address, Float, Integer, KernelLaunch, LaunchRun, TensorMap, Term
from tests.core.stand_in_driver import MAP, OUT_OF_MEMORY, EncodedMap, Ran, stand_in_driver
from tests.support.environment import require, run_python
from tests.support.shapes_only import STREAM

# A call's values are a zero, the grid, the rows, and the addresses of a matrix and a vector.
SLOTS = [Term(-2, 0, 0), None, Term(-1, 2, 64)]
SIZES = [Term(0, 1, 0), Term(0, 2, 0), Term(0, 0, 256), Term(0, 0, -5), Term(0, 2, 2**40)]
WITH_MAP = [TensorMap(0, 1, 2, "bfloat16", (128, 64), 3), Integer(3, 4), Float(0.5)]
WITH_VECTOR = [Address(2), Integer(4, 8)]
SMALL_MAP_FLAGS = ~(1 << 21)
COMPILE_LAUNCHER = launch.compiled_launcher.__wrapped__


class LaunchTest(unittest.TestCase):
    def setUp(self):
        self.driver = self.enterContext(stand_in_driver())
        self.driver.parameters = {1: [MAP, "i", "f"], 2: "Qq"}
        self.launches = self.new_run(2)

    def new_run(self, pairs):
        kernels = KernelLaunch(0, 1, 128, 1024, WITH_MAP), KernelLaunch(0, 2, 256, 0, WITH_VECTOR)
        return LaunchRun([(kernel, SLOTS, SIZES) for kernel in kernels * pairs])

    def assert_runs(self, programs=7, rows=512, matrix=2**40, vector=2**41, pairs=2):
        self.driver.ran.clear()
        self.launches([], [0, programs, rows, matrix, vector], STREAM)
        tiles = EncodedMap(matrix, SMALL_MAP_FLAGS if rows < 256 else -1, 9, 256, rows, 512, 64, 128, 3)
        expected = [
            Ran(1, programs, 128, 1024, (tiles, -5, 0.5)),
            Ran(2, programs, 256, 0, (vector + rows + 64, rows + 2**40)),
        ]
        self.assertEqual(self.driver.ran, expected * pairs)
        self.assertEqual(self.driver.capture_mode, 0)

    def test_one_graph_serves_every_size_and_address_from_the_second_call_on(self):
        for step in range(1, 13):
            self.assert_runs(step, 100 * step, 2**40 + 256 * step, 2**41 - 256 * step)
        self.assertEqual(self.driver.graph_launches, 11)
        self.assertEqual(len(self.driver.graphs), 1 + launch.MOST_EXECUTABLES)

    def test_sizes_that_come_again_need_no_update_until_they_are_the_oldest(self):
        sizes = [100 * step for step in range(1, 1 + launch.MOST_EXECUTABLES)]
        for rows in (100, *sizes):
            self.assert_runs(rows=rows)
        self.driver.updated.clear()
        for rows in (*reversed(sizes), 5000, 6000, *sizes[:-1]):
            self.assert_runs(rows=rows)
        self.assertEqual(self.driver.updated, [0, 1, 2, 3] * 2)  # the new sizes share an executable
        self.assert_runs(rows=sizes[-1])
        self.assertEqual(len(self.driver.updated), 12)

    def test_only_nodes_whose_arguments_changed_are_updated(self):
        for _ in range(3):
            self.assert_runs()
        self.assertEqual(self.driver.updated, [])
        self.assert_runs(vector=4096)
        self.assert_runs(vector=4096, matrix=8192)
        self.assertEqual(self.driver.updated, [1, 3, 0, 2])

    def test_a_captured_stream_gets_single_launches_and_the_graph_catches_up(self):
        for self.driver.capturing, rows in ((0, 8), (1, 8), (0, 8), (1, 300), (0, 300)):
            self.assert_runs(rows=rows)
        self.assertEqual(self.driver.graph_launches, 2)

    def test_a_thread_gets_the_kernels_context_and_then_its_own_back(self):
        for context in (0, 0, 4096):
            self.driver.contexts = [context]
            self.assert_runs()
            self.assertEqual(self.driver.contexts, [context])

    def test_a_short_run_gets_no_graph(self):
        self.launches = self.new_run(1)
        for _ in range(3):
            self.assert_runs(pairs=1)
        self.assertEqual(self.driver.graphs, {})

    def test_graphs_can_be_turned_off(self):
        with mock.patch.object(launch, "USES_GRAPHS", False):
            self.launches = self.new_run(2)
        for _ in range(3):
            self.assert_runs()
        self.assertEqual(self.driver.graphs, {})

    def test_a_graph_that_cannot_be_built_is_done_without(self):
        for self.driver.graph_status in (OUT_OF_MEMORY, OUT_OF_MEMORY, 0):
            self.assert_runs()
        self.assertEqual(self.driver.graphs, {})

    def test_a_graph_goes_with_its_run(self):
        for _ in range(2):
            self.assert_runs()
        self.assertTrue(self.driver.graphs)
        del self.launches
        self.assertEqual(self.driver.graphs, {})

    def test_a_failure_raises_and_leaves_the_run_usable(self):
        message = "a kernel launch failed with CUDA error 1: invalid argument"
        with self.assertRaisesRegex(RuntimeError, message):
            self.assert_runs(programs=2**31)
        self.assert_runs()
        for _ in range(2):  # the second call's values are those that the first left bound
            with self.assertRaisesRegex(RuntimeError, message):
                self.assert_runs(rows=64, matrix=2**40 + 2)
        self.assert_runs(rows=64)

    def test_a_compiler_that_fails_is_named(self):
        with mock.patch.dict(os.environ, CC="false"), self.assertRaisesRegex(OSError, "false failed"):
            COMPILE_LAUNCHER()


class CompiledPlanTest(unittest.TestCase):
    def test_kernels_get_the_parameters_that_their_ptx_declares(self):
        require("triton")
        if "sm_90" in os.environ.get("FUSEDLAYERS_TEST_SKIP_CHIPS", "").split(","):
            self.skipTest("FUSEDLAYERS_TEST_SKIP_CHIPS lists sm_90")
        result = run_python("-m", "tests.core.packed_arguments", FUSEDLAYERS_TEST_COMPILE_ONLY="1")
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])
        self.assertRegex(result.stdout, r"^[1-9]\d+ launches, [1-9]\d* tensor maps, [1-9]\d* graph launches")
