import threading
import unittest

from fusedlayers import BackendError, Call, dispatch, trace, use_backend
from fusedlayers.runtime.host import CPU, Chip
from tests.support.environment import run_python

HOPPER = Chip("cuda", 90, 132)


class DispatchTest(unittest.TestCase):
    def test_auto_is_portable_on_cpu(self):
        self.assertEqual(dispatch.choose("mlp", ("auto",), CPU, "float32", None).backend, "portable")

    def test_auto_gives_the_obstacle_as_its_reason(self):
        self.assertEqual(
            dispatch.choose("mlp", ("auto",), HOPPER, "float32", "too wide"),
            Call("mlp", "portable", "too wide"),
        )

    def test_a_named_back_end_raises_with_the_reason(self):
        with self.assertRaisesRegex(BackendError, "triton cannot run mlp: too wide"):
            dispatch.choose("mlp", ("triton",), HOPPER, "float32", "too wide")

    def test_names_are_tried_in_order(self):
        call = dispatch.choose("mlp", ("triton", "portable"), HOPPER, "float32", "too wide")
        self.assertEqual(call, Call("mlp", "portable", "triton cannot run mlp: too wide"))

    def test_a_back_end_is_refused_for_its_own_limits_and_for_foreign_devices(self):
        call = dispatch.choose("mlp", ("triton", "portable"), Chip("mps", 0, 1), "float32", None)
        self.assertRegex(call.reason, "triton cannot run mlp: it has no kernels for mps devices")
        with use_backend("triton", "tilelang"):
            limits = dispatch.limits("mlp", None, None, True)
        self.assertEqual(limits, (("tilelang", "it has no kernel for mlp"),))

    def test_bad_names_are_refused_and_change_nothing(self):
        before = dispatch.named_backends
        for names, message in ((("cuda",), "unknown back end 'cuda'"), ((), "at least one")):
            with self.assertRaisesRegex(ValueError, message), use_backend(*names):
                pass
        self.assertEqual(dispatch.named_backends, before)

    def test_the_choice_nests_and_reaches_other_threads(self):
        seen = []
        with use_backend("triton"):
            with self.assertRaises(KeyError), use_backend("portable"):
                raise KeyError
            thread = threading.Thread(target=lambda: seen.append(dispatch.named_backends))
            thread.start()
            thread.join()
        self.assertEqual(seen, [("triton",)])

    def test_traces_nest_and_end(self):
        call = Call("mlp", "portable", "named")
        with trace() as outer:
            with trace() as inner:
                dispatch.record(call)
            dispatch.record(call)
        dispatch.record(call)
        self.assertEqual((outer, inner), ([call, call], [call]))

    def test_the_environment_variable(self):
        code = "from fusedlayers import dispatch; print(dispatch.named_backends)"
        self.assertIn(
            "('triton', 'portable')", run_python("-c", code, FUSEDLAYERS_BACKEND="triton,portable").stdout
        )
        self.assertIn(
            "FUSEDLAYERS_BACKEND: unknown back end", run_python("-c", code, FUSEDLAYERS_BACKEND="fast").stderr
        )

    def test_cpu_tensors_need_the_interpreter(self):
        code = (
            "from fusedlayers.backends.triton.backend import refusal\n"
            "from fusedlayers.runtime.host import CPU\n"
            "print(refusal(CPU, 'float16'))"
        )
        self.assertIn("TRITON_INTERPRET=1", run_python("-c", code).stdout)

    def test_the_core_imports_no_framework(self):
        code = (
            "import sys, fusedlayers.encoder.prepare, fusedlayers.backends.triton.backend\n"
            "import fusedlayers.backends.nki.forward\n"
            "print([name for name in ('torch', 'paddle', 'nki') if name in sys.modules])"
        )
        self.assertEqual(run_python("-c", code).stdout.strip(), "[]")
