"""When TileLang is loaded and chosen, and when it compiles."""

import collections
import re
from unittest import mock

import torch

from fusedlayers import BackendError, dispatch, trace, use_backend
from fusedlayers.backends.protocols.ada_norm import AdaNormKernels
from fusedlayers.backends.protocols.mhc import MhcKernels
from fusedlayers.backends.protocols.norm import NormKernels, SumKernels
from fusedlayers.backends.tilelang import backend, launch, limits
from fusedlayers.runtime.host import CPU, Chip
from tests.core.test_op_protocols import assert_meets
from tests.ops import ada_norm, cross_entropy
from tests.ops.harness import OpSuite
from tests.pytorch.op_calls import CALLS, OpCall
from tests.pytorch.op_support import TorchOps
from tests.support.environment import ON_GPU, ROOT, for_each, run_python
from tests.tilelang_backend import residual_norm, test_pytorch

OPS = {
    "ada_layer_norm_zero": CALLS["ada_layer_norm_zero"],
    "mhc": CALLS["mhc"],
    "residual_norm": OpCall(
        test_pytorch.residual_norm, residual_norm.formula, lambda rows: residual_norm.arguments(rows, 40)
    ),
}
WITHOUT_TILELANG = """
import sys
import torch
import fusedlayers
from fusedlayers_torch import functional

x = torch.ones(2, 4)
functional.ada_layer_norm_zero(x, x, x)
with fusedlayers.use_backend("portable", "tilelang"):
    functional.ada_layer_norm_zero(x, x, x)
assert "tilelang" not in sys.modules, "it was imported although no call needed it"
sys.modules["tilelang"] = None
with fusedlayers.use_backend("tilelang"):
    functional.ada_layer_norm_zero(x, x, x)
"""


class DispatchTest(OpSuite, TorchOps):
    backend = "tilelang"

    def test_it_is_imported_only_when_needed_and_says_how_to_install_it(self):
        error = run_python("-c", WITHOUT_TILELANG).stderr.splitlines()[-1]
        self.assertRegex(
            error, "BackendError: tilelang cannot run ada_layer_norm_zero.*pip install .*tilelang"
        )

    def test_auto_never_picks_it(self):
        for chip in (CPU, Chip("cuda", 90, 132)):
            for op in ("ada_layer_norm_zero", "mhc_pre", "mhc_post", "residual_norm"):
                self.assertNotEqual(dispatch.choose(op, ("auto",), chip, "float16", None).backend, "tilelang")

    def test_an_op_that_it_lacks_falls_through(self):
        norm = self.tensors(ada_norm.arguments((3, 5, 20), (3, 20)))
        logits, labels = self.tensors(cross_entropy.arguments(5, 29)).values()
        with use_backend("tilelang", "triton"), trace() as calls:
            self.functional.ada_layer_norm_zero(**norm)
            self.functional.cross_entropy(logits, labels)
        self.assertEqual([call.backend for call in calls], ["tilelang", "triton"])
        with use_backend("tilelang"), self.assertRaisesRegex(BackendError, "no kernel for cross_entropy"):
            self.functional.cross_entropy(logits, labels)

    def test_it_declines_an_option_that_it_does_not_know(self):
        for op, known in limits.OPTIONS.items():
            values = [None] * len(known)
            optional = collections.namedtuple("Options", [*known, "new"], defaults=[0])
            required = collections.namedtuple("Options", [*known, "new"])
            self.assertIsNone(limits.obstacle(op, optional(*values), None))
            for options in (optional(*values, 1), required(*values, 0)):
                self.assertEqual(limits.obstacle(op, options, None), "it does not implement the option new")

    def test_its_launchers_meet_the_protocols(self):
        assert_meets(backend, AdaNormKernels, MhcKernels, NormKernels, SumKernels)

    def test_refusals(self):
        self.assertIn("no bfloat16", backend.refusal(CPU, "bfloat16"))
        for chip in (Chip("cuda", 75, 40), Chip("hip", "gfx942", 304)):
            self.assertIn("sm_80 or later", backend.refusal(chip, "float16"))
        with mock.patch.object(backend, "CUDA_HOME", ""):
            self.assertIn("needs nvcc", backend.refusal(Chip("cuda", 90, 132), "float16"))
        with mock.patch.object(backend, "get_cplus_compiler", return_value=None):
            self.assertIn("needs a C++ compiler", backend.refusal(CPU, "float16"))

    @for_each(**OPS)
    def test_a_new_row_count_compiles_nothing_in(self, call):
        self.assert_matches(call.fused, call.formula, call.arguments(5))
        with mock.patch.object(launch, "load_library", side_effect=AssertionError("it compiled")):
            for rows in (1, 64, 301):
                self.assert_matches(call.fused, call.formula, call.arguments(rows))

    @for_each(**OPS)
    def test_results_repeat_bit_for_bit_in(self, call):
        with self.served_by():
            first, second = (self.results(call.fused, call.arguments(301)) for _ in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)

    @for_each(**OPS)
    def test_one_compiled_graph_keeps_it_in(self, call):
        torch.compiler.reset()
        compiler = "inductor" if ON_GPU else "aot_eager"
        compiled = torch.compile(call.fused, fullgraph=True, dynamic=True, backend=compiler)
        for stance, rows in (("default", 5), ("fail_on_recompile", 11)):
            with torch.compiler.set_stance(stance):
                self.assert_matches(compiled, call.formula, call.arguments(rows))

    def test_the_manuals_snippet(self):
        (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tilelang.md").read_text(), re.DOTALL)
        with trace() as calls:
            exec(snippet, {})
        self.assertEqual([call.backend for call in calls], ["tilelang"])
