"""Modules that the release pickled still load, run on the kernels and give their results."""

import gzip
import pickle
import unittest

import numpy as np

from fusedlayers import trace, use_backend
from fusedlayers.adapter import explanation
from tests.compatibility.make_pickles import RELEASED, first
from tests.support.accuracy import assert_accurate
from tests.support.environment import ON_GPU, for_each, require

OPS = ("loss", "linear_loss", "ada_norm", "mhc")
ENCODERS = ("encoder", "patched_encoder")
RELEASED_REPORT = (  # as `explain` returned it
    b"\x80\x02cfusedlayers.explanation\nExplanation\nq\x00)\x81q\x01cfusedlayers.ex"
    b"planation\nExplainedCall\nq\x02(X\x08\x00\x00\x00layers.0q\x03X\x03\x00\x00\x00mlpq\x04X\x06\x00\x00\x00tri"
    b"tonq\x05X\x00\x00\x00\x00q\x06tq\x07\x81q\x08a."
)


def for_each_name(*names):
    return for_each(**{name: name for name in names})


class PickleTest(unittest.TestCase):
    """A subclass gives the `group` of its files, and `placed` and `tensor` for its framework."""

    def assert_works(self, name):
        """Returns the module."""
        record = pickle.loads(gzip.decompress((RELEASED / f"{self.group}_{name}.pickle.gz").read_bytes()))
        module = self.placed(pickle.loads(record["module"]))
        inputs = [values and self.tensor(values) for values in record["inputs"]]
        stock, exact = ({"output": np.array(record[side])} for side in ("stock", "exact"))
        for backend in ("triton", "portable"):
            with use_backend(backend), trace() as calls:
                ours = {"output": np.array(first(module(*inputs)).tolist())}
            assert_accurate(ours, stock, exact, "float32")
            replayed = ON_GPU and name == "graphed_encoder" and not calls  # a replay leaves no trace
            self.assertTrue(replayed or {call.backend for call in calls} == {backend}, calls)
        return module

    def assert_unpatches(self, module, library):
        self.assertEqual(library.unpatch_model(module), 2)
        self.assertNotIn(b"fusedlayers", pickle.dumps(module))


class ExplanationTest(unittest.TestCase):
    def test_a_report_of_the_release_loads(self):
        from fusedlayers.explanation import ExplainedCall, Explanation

        report = pickle.loads(RELEASED_REPORT)
        self.assertEqual(report, [("layers.0", "mlp", "triton", "")])
        self.assertEqual((type(report), type(report[0])), (Explanation, ExplainedCall))
        self.assertIs(Explanation, explanation.Explanation)


class OnTorch(PickleTest):
    def setUp(self):
        require("torch")
        require(self.group)

    def placed(self, module):
        return module.cuda() if ON_GPU else module

    def tensor(self, values):
        import torch

        return self.placed(torch.tensor(values))


class TorchPickleTest(OnTorch):
    group = "torch"

    @for_each_name(*OPS)
    def test_op(self, name):
        self.assert_works(name)

    @for_each_name(*ENCODERS)
    def test_stack(self, name):
        import fusedlayers_torch

        module = self.assert_works(name)
        self.assert_unpatches(module, fusedlayers_torch)
        self.assertEqual(module.use_nested_tensor, name == "patched_encoder")

    def test_graphed_encoder(self):
        module = self.assert_works("graphed_encoder")
        self.assertEqual((module.lengths, module.max_batch), ([8, 16], 3))


class TransformersPickleTest(OnTorch):
    group = "transformers"

    @for_each_name("bert", "bert_skip_padding")
    def test_model(self, name):
        import fusedlayers_torch

        self.assert_unpatches(self.assert_works(name), fusedlayers_torch)


class PaddlePickleTest(PickleTest):
    group = "paddle"

    def setUp(self):
        import tests.paddlepaddle  # noqa: F401  (skips without Paddle, and chooses the device)

    def placed(self, module):
        return module.to(device="gpu") if ON_GPU else module

    def tensor(self, values):
        import paddle

        return paddle.to_tensor(values)

    @for_each_name(*OPS, "incubate_attention", "incubate_feed_forward", "incubate_norm")
    def test_op(self, name):
        self.assert_works(name)

    @for_each_name(*ENCODERS)
    def test_stack(self, name):
        import fusedlayers_paddle

        self.assert_unpatches(self.assert_works(name), fusedlayers_paddle)
