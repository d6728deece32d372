"""A request comes back from its text with the same values and types."""

import unittest

from fusedlayers.dispatch import Call
from fusedlayers.ops.cross_entropy import LossOptions
from fusedlayers.ops.program import Request
from fusedlayers.ops.request_text import decode, encode
from fusedlayers.runtime.host import CPU
from tests.support.environment import for_each
from tests.support.segments import SegmentCase, segment_calls
from tests.support.shapes_only import ShapesOnlyHost

CASE = SegmentCase(head_size=48, embeddings=True, autocast=True, rotary_gated=True, out_first=False)


class RequestTextTest(unittest.TestCase):
    @for_each(
        segment=segment_calls(ShapesOnlyHost(CPU).tensor, CASE)[-1].options,
        extreme_numbers=LossOptions("float16", "float32", "mean", -(2**63), 5e-324),
        no_options=None,
    )
    def test_round_trip(self, options):
        request = Request("op", "triton", options, (), (Call("mlp", "triton", 'a "reason", with ü\n'),))
        found = decode(encode(request))
        self.assertEqual(repr(found), repr(request))  # equal tuples may differ in type
        self.assertEqual(hash(found), hash(request))
