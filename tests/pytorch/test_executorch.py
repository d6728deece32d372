"""ExecuTorch files: run where the Python runtime has the back end, and read for their structure on Vulkan.

An export takes seconds however small the model is, so the cases of one back end share one file.
"""

import contextlib
import copy
import functools
import io
import logging
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from examples import executorch_training
from fusedlayers_torch import executorch_loss, export_to_executorch, functional
from tests.ops import ada_norm, mhc
from tests.ops.cross_entropy import with_grad_formula
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import SMALL, patched, random_tensor, randomized, stock_layer
from tests.support.accuracy import assert_accurate
from tests.support.environment import for_each, require, run_python, snippets
from tests.support.thorough import THOROUGH, thorough

LOSSES = ((8, [0, 3, 7, 1], 4), (8, [2, -1, 5, 0], 3), (200, [17, -1, 199], 2))  # classes, labels, n_valid
LABELS = torch.tensor([2, -100, 5, 0])
for_each_runtime = for_each(xnnpack="xnnpack", portable="portable")


def draw(*shape, seed=2):
    return random_tensor(*shape, seed=seed).cpu()


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


class Case(NamedTuple):
    fused: object
    stock: object
    args: tuple


class Calls(nn.Module):
    """Calls each function with its share of the arguments, and returns all their results."""

    def __init__(self, *cases):
        super().__init__()
        self.cases = cases
        self.parts = nn.ModuleList(case.fused for case in cases if isinstance(case.fused, nn.Module))

    def forward(self, *args):
        rest = iter(args)
        return [x for case in self.cases for x in as_tuple(case.fused(*[next(rest) for _ in case.args]))]


def export(cases, backend):
    """The file, and the arguments for it."""
    args = tuple(x for case in cases for x in case.args)
    with warnings.catch_warnings(action="ignore"):
        return export_to_executorch(Calls(*cases), args, backend=backend), args


def run(file, args):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(file)
    return program.load_method("forward").execute(args)


def parsed(file):
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(file).program


def expected(case, dtype):
    stock = copy.deepcopy(case.stock).to(dtype) if isinstance(case.stock, nn.Module) else case.stock
    return as_tuple(stock(*[x.to(dtype) if x.is_floating_point() else x for x in case.args]))


def assert_matches(found, case):
    sides = found, expected(case, torch.float32), expected(case, torch.float64)
    arrays = [{f"output {i}": x.detach().double().numpy() for i, x in enumerate(side)} for side in sides]
    assert_accurate(*arrays, "float32")


def stock_with_grad(logits, labels, n_valid):
    rows = logits.reshape(-1, logits.shape[-1])
    loss, grad = with_grad_formula(rows.numpy(), labels.flatten().numpy(), float(n_valid))
    return torch.tensor(loss), torch.from_numpy(grad).view(logits.shape)


def with_keywords(fused, stock, args, **keywords):
    return Case(functools.partial(fused, **keywords), functools.partial(stock, **keywords), args)


def loss_cases():
    return {
        f"{labels} of {classes}": with_keywords(
            functional.cross_entropy_with_grad,
            stock_with_grad,
            (3 * draw(len(labels), classes), torch.tensor(labels, dtype=dtype)),
            n_valid=n_valid,
        )
        for (classes, labels, n_valid), dtype in zip(
            LOSSES, (torch.int64, torch.int32, torch.int32), strict=True
        )
    }


def linear_case():
    return Case(
        functional.linear_cross_entropy,
        lambda x, weight, labels: F.cross_entropy(F.linear(x, weight).flatten(0, -2), labels.flatten()),
        (draw(2, 2, 6), draw(8, 6, seed=3), LABELS.view(2, 2)),
    )


def op_cases():
    def fused_mhc(x, phi, b):
        x_res, x_layer, h_post = functional.mhc_pre(x, phi, b, 0.7, -0.4, 1.1, sinkhorn_repeat=1)
        return functional.mhc_post(x_layer, h_post, x_res)

    def stock_mhc(x, phi, b):
        x_res, x_layer, h_post = mhc.pre_formula(x, phi, b, (0.7, -0.4, 1.1), sinkhorn_repeat=1)
        return mhc.post_formula(x_layer, h_post, x_res)

    modulated = draw(2, 3, 8), *[draw(2, 8, seed=seed) for seed in (3, 4, 5)]
    return {
        "linear_cross_entropy": linear_case(),
        "ada_norm": Case(functional.ada_layer_norm_zero, ada_norm.formula, modulated),
        "mhc": Case(fused_mhc, stock_mhc, (draw(3, 2, 8), draw(16, 8, seed=3) / 4, draw(8, seed=4))),
    }


class Padded(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, src, padding):
        return self.encoder(src, src_key_padding_mask=padding)


def encoder_case(skip_padding=False):
    stock = nn.TransformerEncoder(stock_layer().cpu(), 1, enable_nested_tensor=False)
    fused = patched(stock, skip_padding=skip_padding).eval()
    args = draw(2, 5, SMALL.width), torch.arange(5) >= torch.tensor([[5], [3]])
    return Case(Padded(fused), Padded(zeroing_padding(stock) if skip_padding else stock), args)


def run_example(*arguments):
    with (
        mock.patch.object(sys, "argv", ["example", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
    ):
        return executorch_training.main(), out.getvalue()


class ArgumentTest(unittest.TestCase):
    def test_bad_arguments_are_named(self):
        model, x = nn.Linear(2, 2), draw(2)
        for arguments, backend, error, message in (
            ((model, (x,)), "metal", ValueError, "backend must be one of"),
            ((torch.relu, (x,)), "portable", TypeError, "model must be"),
            ((model, x), "portable", TypeError, "args must be a tuple"),
            ((model, (x.to("meta"),)), "portable", ValueError, r"args\[0\] must be on the CPU"),
            ((nn.Linear(2, 2, device="meta"), (x,)), "portable", ValueError, "model.weight must be on"),
        ):
            with self.subTest(message), self.assertRaisesRegex(error, f"^{message}"):
                export_to_executorch(*arguments, backend=backend)

    def test_a_missing_executorch_names_the_extra(self):
        with (
            mock.patch.dict(sys.modules, {"executorch": None, "executorch.exir": None}),
            self.assertRaisesRegex(ImportError, r"fusedlayers\[executorch\]"),
        ):
            export_to_executorch(nn.Linear(2, 2), (draw(2),))

    def test_importing_the_library_leaves_executorch_out(self):
        result = run_python("-c", "import sys, fusedlayers_torch; print('executorch' in sys.modules)")
        self.assertEqual(result.stdout, "False\n", result.stderr)


class RuntimeTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        require("executorch")

    def check(self, cases, backend):
        file, args = export(cases.values(), backend)
        results = iter(run(file, args))
        for name, case in cases.items():
            with self.subTest(name):
                assert_matches([next(results) for _ in expected(case, torch.float32)], case)
        self.assertEqual(list(results), [])
        delegates = {delegate.id for delegate in parsed(file).execution_plan[0].delegates}
        self.assertEqual(delegates, {"XnnpackBackend"} if backend == "xnnpack" else set())

    @for_each_runtime
    def test_the_ops_and_an_encoder_match_on(self, backend):
        self.check(loss_cases() | op_cases() | {"encoder": encoder_case()}, backend)

    @thorough
    def test_other_options_match(self):
        options = {"weight": draw(8).abs(), "label_smoothing": 0.1, "ignore_index": 5}
        smoothed = Case(
            functional.FusedCrossEntropyLoss(**options),
            nn.CrossEntropyLoss(**options),
            (draw(4, 8), LABELS.clamp(min=1)),
        )
        counted = Case(
            functional.cross_entropy_with_grad, stock_with_grad, (draw(4, 8), LABELS, torch.tensor(5.0))
        )
        cases = {"smoothed": smoothed, "counted": counted, "skip_padding": encoder_case(skip_padding=True)}
        for backend in ("xnnpack", "portable"):
            self.check(cases, backend)

    @thorough
    def test_an_example_that_is_strided_and_given_twice(self):
        x, y = draw(3, 2).T, draw(2, 3, seed=3)
        file, _ = export([Case(torch.sub, None, (x, x))], "portable")
        self.assertTrue(torch.equal(run(file, (x.contiguous(), y))[0], x - y))

    def test_the_example_lowers_its_loss(self):
        status, output = run_example(*([] if THOROUGH else ["--backend", "portable"]))
        self.assertEqual(status, 0, output)
        self.assertIn("the loss went from", output)

    @thorough
    def test_the_docs_snippets_run(self):
        self.assertTrue(snippets("docs/executorch.md", "torch"))
        for snippet in snippets("docs/executorch.md", "torch"):
            exec(snippet, {})


def vulkan_cases():
    logits, count = 3 * draw(4, 8), torch.tensor([5])
    return loss_cases() | {
        "counted": Case(
            functional.cross_entropy_with_grad,
            stock_with_grad,
            (logits.view(2, 2, 8), LABELS.view(2, 2), count),
        ),
        "linear": linear_case(),
    }


class VulkanTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        require("executorch")
        from executorch.backends.vulkan.patterns import fusable_patterns

        if not THOROUGH:  # each export would spend ten seconds tracing patterns of rotary embeddings
            for pattern in fusable_patterns.values():
                cls.enterClassContext(mock.patch.object(pattern, "get_graphs_fn", None))

    @contextlib.contextmanager
    def assert_nothing_changes(self):
        from executorch.backends.vulkan.op_registry import vulkan_supported_ops

        def state():
            root = logging.getLogger()
            ops = {op: (entry, entry.inputs_storage) for op, entry in vulkan_supported_ops.items()}
            return ops, root.level, list(root.handlers), torch.get_rng_state().tolist()

        before = state()
        yield
        self.assertEqual(state(), before)
        self.assertFalse(executorch_loss.is_emitting())

    def fused_ops(self, file):
        """The logits' shape and the divisor of each `fused_ce`, in a file that must be wholly Vulkan's."""
        from executorch.backends.vulkan.serialization import vulkan_graph_serialize as serialize

        program = parsed(file)
        plan = program.execution_plan[0]
        self.assertEqual([op.name for op in plan.operators], [])
        self.assertEqual([delegate.id for delegate in plan.delegates], ["VulkanBackend"])
        flatbuffer = serialize.extract_vk_flatbuffer(program.backend_delegate_data[0].data)
        graph, found = serialize.flatbuffer_to_vk_graph(flatbuffer), []
        for call in graph.chain:
            if call.name == "et_vk.fused_ce.default":
                logits, labels, divisor, results = (graph.values[index].value for index in call.args)
                tensors = logits, labels, *(graph.values[index].value for index in results.items)
                self.assertEqual([x.storage_type.name for x in tensors], ["BUFFER"] * 4)
                self.assertEqual([x.datatype.name for x in tensors], ["FLOAT32", "INT32", *["FLOAT32"] * 2])
                self.assertEqual([x.dims for x in tensors[1:]], [logits.dims[:1], [], logits.dims])
                found.append((logits.dims, divisor.double_val))
        return found

    def test_each_loss_is_one_op_on_fp32_buffers(self):
        half = Case(
            functools.partial(functional.cross_entropy, n_valid=7), None, (draw(1, 4).half(), LABELS[:1])
        )
        cases = [*vulkan_cases().values(), half]
        with self.assert_nothing_changes():
            file, _ = export(cases, "vulkan")
        constant = [([len(labels), classes], n_valid) for classes, labels, n_valid in LOSSES]
        self.assertCountEqual(self.fused_ops(file), [*constant, ([4, 8], 1), ([4, 8], 1), ([1, 4], 7)])

    @thorough
    def test_the_examples_step_has_no_cpu_op(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "step.pte")
        self.assertEqual(run_example("--backend", "vulkan", "--output", str(path))[0], 0)
        self.assertEqual(self.fused_ops(path.read_bytes()), [([64, 4], 64)])

    def test_the_emitted_ops_match_in_their_eager_form(self):
        stock = randomized(nn.Linear(6, 8 * 4))
        head = functional.FusedLinearCrossEntropyLoss(6, 8, out_features=(4,), bias=True)
        head.linear.load_state_dict(stock.state_dict())

        def stock_head(x, labels):
            logits = F.linear(x, stock.weight.to(x.dtype), stock.bias.to(x.dtype))
            return F.cross_entropy(logits.view(-1, 8, 4), labels)

        losses = functional.cross_entropy, F.cross_entropy
        cases = vulkan_cases() | {
            "sum": with_keywords(*losses, (draw(4, 8), LABELS), reduction="sum"),
            "one row": Case(*losses, (draw(8), LABELS[0])),
            "further axes": Case(*losses, (draw(2, 8, 2), LABELS.view(2, 2))),
            "out_features": Case(head, stock_head, (draw(1, 6), LABELS[None])),
        }
        for name, case in cases.items():
            with self.subTest(name):
                with executorch_loss.emitting():
                    found = as_tuple(case.fused(*case.args))
                assert_matches(found, case)

    def test_with_no_labels_the_gradient_is_zero(self):
        logits, labels = draw(4, 8), torch.full((4,), -100)
        with executorch_loss.emitting():
            loss, grad = functional.cross_entropy_with_grad(logits, labels, torch.tensor(0))
            self.assertTrue(functional.cross_entropy(logits, labels).isnan())
        self.assertTrue(loss.isnan())
        self.assertTrue(torch.equal(grad, torch.zeros(4, 8)))

    def test_what_the_op_cannot_take_is_named(self):
        loss, with_grad = functional.cross_entropy, functional.cross_entropy_with_grad
        logits, rows = draw(4, 8), 65536
        args = logits, LABELS
        for message, function, arguments, keywords in (
            ("take weight", loss, args, {"weight": torch.ones(8)}),
            ("take label_smoothing=0.1", loss, args, {"label_smoothing": 0.1}),
            ("take reduction='none'", loss, args, {"reduction": "none"}),
            ("take ignore_index=0", loss, args, {"ignore_index": 0}),
            ("take n_valid=0", loss, args, {"n_valid": 0}),
            ("take target of dtype torch.float32", loss, (logits, logits.softmax(1)), {}),
            ("take input of dtype torch.float64", loss, (logits.double(), LABELS), {}),
            ("take input of shape .* empty", loss, (logits[:0], LABELS[:0]), {}),
            ("target must have shape", loss, (logits, LABELS[:3]), {}),
            ("take logits of dtype torch.bfloat16", with_grad, (logits.bfloat16(), LABELS), {"n_valid": 3}),
            (
                "take logits with 65536 rows",
                with_grad,
                (draw(rows, 2), LABELS[3].expand(rows)),
                {"n_valid": 3},
            ),
            ("n_valid must be at least 0", with_grad, args, {"n_valid": -1}),
            (
                "take label_smoothing",
                functional.linear_cross_entropy,
                linear_case().args,
                {"label_smoothing": 1},
            ),
        ):
            with (
                self.subTest(message),
                self.assert_nothing_changes(),
                self.assertRaisesRegex(ValueError, message),
            ):
                export([with_keywords(function, function, arguments, **keywords)], "vulkan")
