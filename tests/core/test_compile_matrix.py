import json
import os
import unittest

from tests.support.compile_matrix import CHIPS, cases_for
from tests.support.environment import for_each, run_python
from tests.support.thorough import THOROUGH


class CompileMatrixTest(unittest.TestCase):
    @for_each(**{name: name for name in CHIPS})
    def test_kernels_compile_and_fit(self, chip):
        if chip in os.environ.get("FUSEDLAYERS_TEST_SKIP_CHIPS", "").split(","):
            self.skipTest("FUSEDLAYERS_TEST_SKIP_CHIPS lists it")
        if chip == "sm_80" and not THOROUGH:
            self.skipTest("sm_89 has its tiles and less shared memory; FUSEDLAYERS_TEST_THOROUGH=1 adds it")
        self.check(chip, cases_for(chip))

    def test_a_training_step_for_hopper(self):
        """Never skipped, since the product differs between releases of Triton."""
        self.check("sm_90", ["packed_bert_autocast"])

    def check(self, chip, cases):
        result = run_python(
            "-m", "tests.support.compile_matrix", chip, *cases, FUSEDLAYERS_TEST_COMPILE_ONLY="1"
        )
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])
        kernels = [json.loads(line) for line in result.stdout.splitlines()]
        self.assertEqual({kernel["case"] for kernel in kernels}, set(cases))
        self.assertEqual([kernel for kernel in kernels if kernel["shared"] > CHIPS[chip][1]], [])
        # A barrier that is never invalidated may share its memory with a buffer.
        self.assertEqual([kernel for kernel in kernels if kernel["open_barriers"]], [])
        self.assertEqual([kernel for kernel in kernels if kernel["early_refills"]], [])
        if CHIPS[chip][0].vendor == "cuda":  # otherwise the packed arguments differ from the PTX's parameters
            self.assertEqual([kernel for kernel in kernels if not kernel["direct"]], [])
