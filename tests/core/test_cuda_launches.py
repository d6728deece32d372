"""Direct launches and their graphs, against a stand-in for the CUDA driver that notes what would run."""

import ctypes
import struct
import unittest
from ctypes import c_void_p
from unittest import mock

from fusedlayers.runtime.cuda import driver, graphs
from fusedlayers.runtime.cuda.launch import Address, KernelLaunch, LoadedKernel, Scalar, TensorMap
from fusedlayers.runtime.plan import PlanStage, with_launch_runs

CONTEXT, STREAM = 0x7000_0000_1000, 0x7000_0000_2000
ARGUMENTS = [
    Address(2),
    TensorMap(1, "bfloat16", (512, 256), (128, 64), 3),
    Scalar("i", -5),
    Scalar("f", 0.5),
]
CODES = "QQif"  # the stand-in keeps a tensor map's address in its first bytes


class Driver:
    def __init__(self):
        self.ran, self.graphs, self.graph_launches = [], {}, 0
        self.context, self.capturing = CONTEXT, 0

    def _decode(self, function, programs, arguments):
        locations = (c_void_p * len(CODES)).from_address(arguments)
        assert locations[1] % 64 == 0
        pairs = zip(CODES, locations, strict=True)
        values = [struct.unpack_from(code, ctypes.string_at(location, 8))[0] for code, location in pairs]
        return function, programs, *values

    def _new_graph(self, handle, nodes):
        handle._obj.value = 1 + max(self.graphs, default=0)
        self.graphs[handle._obj.value] = nodes

    def cuLaunchKernel(self, function, programs, *rest):
        if not self.context:
            return 201
        assert rest[6].value == STREAM
        self.ran.append(self._decode(function.value, programs, ctypes.addressof(rest[7])))
        return 0 if programs < 2**31 else 1

    def cuTensorMapReplaceAddress(self, location, address):
        ctypes.c_uint64.from_address(location.value).value = address.value

    def cuTensorMapEncodeTiled(self, location, dtype, rank, address, sizes, strides, box, *options):
        assert (dtype, [*sizes], [*strides], [*box]) == (9, [256, 512], [512], [64, 128])
        self.cuTensorMapReplaceAddress(location, address)

    def cuGraphCreate(self, handle, flags):
        self._new_graph(handle, [])

    def cuGraphAddKernelNode(self, handle, graph, after, count, node):
        nodes, node = self.graphs[graph.value], node._obj
        assert (after._obj.value if count.value else 0) == len(nodes), "each node must follow the one before"
        nodes.append(self._decode(node.function, node.sizes[0], node.arguments))
        handle._obj.value = len(nodes)

    def cuGraphInstantiateWithFlags(self, handle, graph, flags):
        self._new_graph(handle, list(self.graphs[graph.value]))

    def cuGraphLaunch(self, graph, stream):
        assert stream.value == STREAM
        self.ran += self.graphs[graph.value]
        self.graph_launches += 1

    def cuGraphDestroy(self, graph):
        del self.graphs[graph.value]

    cuGraphExecDestroy = cuGraphDestroy

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.context

    def cuCtxSetCurrent(self, context):
        self.context = context.value

    def cuStreamIsCapturing(self, stream, status):
        status._obj.value = self.capturing

    def cuThreadExchangeStreamCaptureMode(self, mode):
        pass

    def cuGetErrorString(self, status, name):
        name._obj.value = b"invalid argument"


def launch(function, programs=7):
    return KernelLaunch(LoadedKernel(c_void_p(function), c_void_p(CONTEXT), 128, 0), programs, ARGUMENTS)


class LaunchTest(unittest.TestCase):
    def setUp(self):
        self.driver = Driver()
        self.enterContext(mock.patch.object(driver, "library", lambda: self.driver))
        self.enterContext(mock.patch.object(graphs, "ENABLED", True))
        graphs.graphs_of.cache_clear()
        self.addCleanup(graphs.graphs_of.cache_clear)
        self.run_of_two = graphs.LaunchRun([launch(1), launch(2)])

    def assert_runs(self, matrix, vector):
        self.driver.ran.clear()
        self.run_of_two([], [None, matrix, vector], STREAM)
        self.assertEqual(self.driver.ran, [(function, 7, vector, matrix, -5, 0.5) for function in (1, 2)])

    def test_only_addresses_that_recur_get_a_graph_and_each_keeps_its_own(self):
        for step in range(5):
            self.assert_runs(2**40, 2**41)
            self.assert_runs(2**40 + 256, 2**41)
            self.assert_runs(2**40, 2**42 + 256 * step)
        self.assertEqual((len(self.driver.graphs), self.driver.graph_launches), (2, 6))

    def test_a_stream_that_is_being_captured_gets_single_launches(self):
        for self.driver.capturing in (0, 0, 0, 1, 1):
            self.assert_runs(256, 512)
        self.assertEqual(self.driver.graph_launches, 1)

    def test_a_thread_without_a_context_is_given_the_kernels(self):
        for _ in range(4):
            self.driver.context = None
            self.assert_runs(256, 512)
            self.assertEqual(self.driver.context, CONTEXT)

    def test_the_oldest_graph_makes_room(self):
        with mock.patch.object(graphs, "MAX_GRAPHS", 2):
            for address in sorted([256, 512, 768] * 3) + [256] * 3:
                self.assert_runs(address, 4096)
                self.assertLessEqual(len(self.driver.graphs), 2)
        self.assertEqual(self.driver.graph_launches, 4)

    def test_addresses_that_soon_change_again_get_few_graphs(self):
        with mock.patch.object(graphs, "_FIRST_BUILDS", 2):
            for call in range(640):
                self.assert_runs(256 * (1 + call // 3), 256)
        self.assertIn(len(self.driver.graphs), range(10, 13))

    def test_a_graph_that_cannot_be_built_is_done_without(self):
        self.driver.cuGraphInstantiateWithFlags = lambda *_: 2
        for _ in range(4):
            self.assert_runs(256, 512)
        self.assertEqual(self.driver.graphs, {})

    def test_a_failed_launch_raises(self):
        with self.assertRaisesRegex(
            RuntimeError, "cuLaunchKernel failed with CUDA error 1: invalid argument"
        ):
            launch(1, 2**31)([], [None, 256, 512], STREAM)

    def test_a_run_allocates_first_and_releases_last(self):
        steps = [launch(1), launch(2), print, launch(3)]
        stages = [PlanStage([(place, int)], [], step, [place]) for place, step in enumerate(steps)]
        run, *rest = with_launch_runs(stages)
        self.assertEqual(
            (run.allocations, run.step.launches, run.releases), ([(0, int), (1, int)], steps[:2], [0, 1])
        )
        self.assertEqual(rest, stages[2:])
        with mock.patch.object(graphs, "ENABLED", False):
            self.assertEqual(with_launch_runs(stages), stages)
