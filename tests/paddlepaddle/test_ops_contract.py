"""The stand-alone ops in the forms and modes that only Paddle has."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

from fusedlayers import BackendError, trace, use_backend
from fusedlayers_paddle import functional
from tests.ops.cross_entropy import class_weights
from tests.ops.harness import Draws, OpSuite
from tests.paddlepaddle.op_support import PaddleOps
from tests.paddlepaddle.support import randomized
from tests.support.environment import for_each


class EveryOp(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = functional.AdaLayerNormZero(8)
        self.block = functional.HyperConnection(nn.Linear(8, 8), 8, 2, sinkhorn_repeat=2)
        self.head = functional.FusedLinearCrossEntropyLoss(8, 11, bias=True)
        self.loss = functional.FusedCrossEntropyLoss()

    def forward(self, x, conditioning, labels):
        hidden = functional.reduce_streams(
            self.block(functional.expand_streams(self.norm(x, conditioning), 2))
        )
        return self.head(hidden, labels) + self.loss(hidden, labels, n_valid=5)


class OpContractTest(OpSuite, PaddleOps):
    def model_and_inputs(self, batch=2, length=3):
        draw = Draws()
        given = {
            "x": draw(batch, length, 8),
            "conditioning": draw(batch, 8),
            "labels": draw.labels(8, batch, length),
        }
        return randomized(EveryOp()), list(self.tensors(given).values())

    def outcome(self, model, call, inputs):
        model.clear_gradients(False)
        loss = call(*inputs)
        loss.backward()
        return {
            "loss": self.array(loss),
            **{name: self.array(p.grad) for name, p in model.named_parameters()},
        }

    @for_each(
        with_an_axis_for_labels=((4, 9), (4, 1), -1),
        sequences=((2, 3, 9), (2, 3), -1),
        classes_second=((2, 9, 3), (2, 3), 1),
        classes_second_with_an_axis=((2, 9, 2, 3), (2, 1, 2, 3), 1),
    )
    def test_loss_shapes(self, shapes):
        draw = Draws()
        given = {
            "input": draw(*shapes[0]),
            "label": draw.labels(9, *shapes[1], ignored=0.3),
            "axis": shapes[2],
        }
        for options in ({"reduction": "none"}, {}, {"weight": class_weights(9)}):
            self.assert_matches(functional.cross_entropy, F.cross_entropy, given | options)

    @for_each(alone=(4,), with_an_axis=(4, 1))
    def test_class_indices_as_floats(self, shape):
        logits, label = self.tensor(Draws()(4, 9).values, "float32"), paddle.ones(shape)
        with use_backend(self.backend, "portable"):
            found = functional.cross_entropy(logits, label)
        np.testing.assert_equal(self.array(found), self.array(F.cross_entropy(logits, label)))

    def test_target_is_another_name_for_label(self):
        given = {"input": Draws()(4, 9), "target": Draws().labels(9, 4)}
        self.assert_matches(functional.cross_entropy, F.cross_entropy, given)
        self.assert_matches(functional.FusedCrossEntropyLoss(), nn.CrossEntropyLoss(), given)
        cases = (
            ({"label": given["target"]}, "target is another name"),
            ({"axis": 2}, "axis must be an axis"),
        )
        self.assert_refused(functional.cross_entropy, given, cases)

    @for_each(
        no_softmax=({"use_softmax": False}, "use_softmax is off"),
        smoothing_and_ignoring=({"label_smoothing": 0.1, "ignore_index": 0}, "does not ignore a class"),
    )
    def test_a_loss_with_no_kernel(self, variant):
        options, reason = variant
        shares = F.softmax(self.tensor(Draws()(4, 9).values, "float32"))
        call = (shares, self.tensor([0, 1, 2, 3], "int64"))
        with use_backend("triton"):
            self.assertRaisesRegex(BackendError, reason, functional.cross_entropy, *call, **options)
        self.assertEqual(
            functional.cross_entropy(*call, **options).item(), F.cross_entropy(*call, **options).item()
        )

    @for_each(kernels="triton", portable="portable")
    def test_smoothing_leaves_ignored_rows_out_on(self, backend):
        def plain(input, label, weight=None, reduction="mean", n_valid=None):
            kept = (label >= 0).astype(input.dtype).unsqueeze(-1)
            shares = 0.9 * F.one_hot(label.clip(0), 9).astype(input.dtype) + 0.1 / 9
            factors = kept if weight is None else kept * (shares * weight).sum(-1, keepdim=True)
            losses = -(shares * F.log_softmax(input)).sum(-1, keepdim=True) * factors
            divisor = n_valid or (label.size if weight is None else factors.sum())
            return losses if reduction == "none" else losses.sum() / divisor

        def plain_linear(input, linear_weight, target):
            return plain(input @ linear_weight, target)

        draw, labels = Draws(), np.array([[1, -100, 8], [0, 2, -100]])
        given = {"input": draw(2, 3, 9), "label": labels}
        fused = functools.partial(functional.cross_entropy, label_smoothing=0.1)
        for options in ({}, {"reduction": "none"}, {"n_valid": 4}, {"weight": class_weights(9)}):
            self.assert_matches(fused, plain, given | options, backend=backend)
        given = {"input": draw(2, 3, 8), "linear_weight": draw(8, 9), "target": labels}
        fused = functools.partial(functional.linear_cross_entropy, label_smoothing=0.1)
        self.assert_matches(fused, plain_linear, given, backend=backend)

    def test_a_bad_projection_is_named_on_portable(self):
        draw = Draws()
        given = {"input": draw(4, 8), "linear_weight": draw(8, 5), "target": draw(4, 5)}
        for name, value in (
            ("linear_weight", None),
            ("linear_weight", draw(5, 8)),
            ("linear_weight", draw(8, 5, dtype="float64")),
            ("linear_bias", draw(3)),
            ("linear_bias", draw(5, dtype="float64")),
            ("linear_bias", [1.0]),
        ):
            with use_backend("portable"), self.assertRaisesRegex((ValueError, TypeError), f"^{name} must"):
                functional.linear_cross_entropy(**self.tensors(given | {name: value}))
        with self.served_by("portable"):
            functional.linear_cross_entropy(**self.tensors(given | {"linear_bias": draw(1, 5)}))

    @for_each(kernels="triton", portable="portable")
    def test_the_linear_module_names_an_input_of_another_width_on(self, backend):
        given = self.tensors({"input": Draws()(4, 7), "target": Draws().labels(5, 4)})
        with use_backend(backend), self.assertRaisesRegex(ValueError, r"^input must have shape \[4, 8\]"):
            functional.FusedLinearCrossEntropyLoss(8, 5)(**given)

    @for_each(kernels="triton", portable="portable")
    def test_both_losses_are_zero_without_labels_on(self, backend):
        logits, labels = self.tensor(Draws()(4, 9).values, "float32"), self.tensor([-100] * 4, "int64")
        for n_valid in (0, (labels >= 0).sum()):
            with self.served_by(backend):
                loss, grad = functional.cross_entropy_with_grad(logits, labels, n_valid)
                self.assertEqual(functional.cross_entropy(logits, labels, n_valid=n_valid).item(), 0)
            self.assertEqual((loss.item(), grad.abs().max().item()), (0, 0))

    def test_a_tied_embedding(self):
        def plain(input, linear_weight, target):
            return F.cross_entropy(input @ linear_weight.T, target, reduction="none")

        draw = Draws()
        given = {
            "input": draw(5, 8),
            "linear_weight": draw(11, 8),
            "target": draw.labels(11, 5, 1, ignored=0.3),
        }
        fused = functools.partial(functional.linear_cross_entropy, transpose_weight=True, reduction="none")
        for backend in ("triton", "portable"):
            self.assert_matches(fused, plain, given, backend=backend)

    def test_kernels_match_portable_and_replay_under_recompute(self):
        model, inputs = self.model_and_inputs()
        with self.served_by("portable"):
            expected = self.outcome(model, model, inputs)
        with self.served_by() as calls:
            found = self.outcome(model, model, inputs)
        self.assertEqual(len({call.op for call in calls}), 5)
        self.assert_close(found, expected)
        for reentrant in (True, False):
            with self.served_by():
                call = functools.partial(recompute, model, use_reentrant=reentrant)
                np.testing.assert_equal(self.outcome(model, call, inputs), found)

    def test_an_unused_result_refuses_a_second_backward_too(self):
        model, (x, _, _) = self.model_and_inputs()
        with self.served_by():
            _, x_layer, h_post = functional.mhc_pre(
                functional.expand_streams(x, 2), model.block.phi, model.block.b, 1, 1, 1
            )
            x_layer.sum().backward(retain_graph=True)
            self.assertRaisesRegex(OSError, "one backward for each forward", h_post.sum().backward)

    def test_the_bytecode_translator_keeps_the_kernels(self):
        model, inputs = self.model_and_inputs()
        with self.served_by():
            expected = self.outcome(model, model, inputs)
        with self.served_by():
            self.assert_close(
                self.outcome(model, paddle.jit.to_static(model, full_graph=False), inputs), expected
            )

    def test_a_saved_static_graph_serves_other_sizes(self):
        model, inputs = self.model_and_inputs(3, 5)
        with self.served_by():
            expected = model(*inputs).item()
        specs = [InputSpec([None, None, 8]), InputSpec([None, 8]), InputSpec([None, None], "int64")]
        with tempfile.TemporaryDirectory() as folder, use_backend("triton"), trace() as calls:
            paddle.jit.save(model, str(Path(folder, "model")), specs)
            found = paddle.jit.load(str(Path(folder, "model")))(*inputs).item()
        self.assertEqual({call.reason for call in calls}, {"a static graph is being built"})
        self.assertAlmostEqual(found, expected, 4)
