import functools
import itertools
from unittest import mock

import numpy as np

from fusedlayers import BackendError, trace, use_backend
from tests.ops.harness import Draws, Given, OpSuite
from tests.support.environment import ON_GPU, for_each, for_each_dtype
from tests.support.seeds import rng

REDUCTIONS = {name: name for name in ("mean", "sum", "none")}
VOCABULARIES = (1, 7, 200, 30522, 50257, 128256) if ON_GPU else (1, 7, 200, 4099)


def class_weights(classes, dtype="float32"):
    return Given(rng(5).uniform(0.2, 2.0, classes), dtype, trainable=False)


def arguments(rows, classes, dtype="float32", ignored=0.3, **options):
    draw = Draws(dtype)
    labels = draw.labels(classes, rows, ignored=ignored, ignore_index=options.get("ignore_index", -100))
    return {"logits": draw(rows, classes, scale=3.0), "labels": labels, **options}


def option_grid(smoothing_and_ignoring, reduction, classes):
    """A label and keywords for `arguments`, for each pair with and without class weights."""
    for weighted, (smoothing, ignore_index) in itertools.product((False, True), smoothing_and_ignoring):
        options = {
            "reduction": reduction,
            "label_smoothing": smoothing,
            "ignore_index": ignore_index or -100,
            "ignored": 0.3 if ignore_index else 0,
            "weight": class_weights(classes) if weighted else None,
        }
        yield f"{weighted=} {smoothing=} {ignore_index=}", options


def with_grad_formula(logits, labels, n_valid):
    shifted = logits - logits.max(1, keepdims=True)
    log_softmax = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    at_label = np.arange(logits.shape[1]) == labels[:, None]
    grad = np.where(labels[:, None] < 0, 0, np.exp(log_softmax) - at_label)
    return -log_softmax[at_label].sum() / n_valid, grad / n_valid


class CrossEntropySuite(OpSuite):
    """The reference is the framework's own loss."""

    def loss(self, logits, labels, **options):
        return self.functional.cross_entropy(logits, labels, **options)

    def check(self, given, dtype="float32", backend=None):
        return self.assert_matches(self.loss, self.stock_cross_entropy, given, dtype, backend)

    @for_each_dtype
    def test_vocabularies(self, dtype):
        for classes in VOCABULARIES:
            with self.subTest(classes):
                found, _ = self.check(arguments(131 if ON_GPU else 9, classes, dtype), dtype)
                self.assertEqual(self.dtype_of(found["output 0"]), dtype)

    @for_each(**REDUCTIONS)
    def test_options(self, reduction):
        for label, options in option_grid(self.smoothing_and_ignoring, reduction, 27):
            with self.subTest(label):
                self.check(arguments(7, 27, **options))

    def test_options_on_rows_that_several_programs_share(self):
        for label, options in option_grid(self.smoothing_and_ignoring, "none", 8301):
            with self.subTest(label):
                self.check(arguments(5, 8301, **options))

    def test_int32_labels(self):
        given = arguments(7, 27)
        for backend in (self.backend, "portable"):
            narrow = lambda logits, labels: self.loss(logits, self.cast(labels, "int32"))  # noqa: E731
            self.assert_matches(narrow, self.stock_cross_entropy, given, backend=backend)

    def test_minus_infinity_and_a_large_offset(self):
        given = arguments(7, 4200, reduction="none")
        given["labels"] = np.where(given["labels"] < 0, -100, 4100 + given["labels"] % 100)
        given["logits"].values[:, :4100] = -np.inf  # a whole tile and more
        given["logits"].values[::2] += 3e4
        self.check(given)

    def test_smoothing_with_a_large_offset(self):
        given = arguments(7, 200, ignored=0, label_smoothing=0.2)
        given["logits"].values[:] += 3e4
        self.check(given)

    def test_smoothing_a_lone_class_gives_no_gradient(self):
        self.check(arguments(3, 1, ignored=0, label_smoothing=0.2))

    def test_ignored_rows_are_never_read(self):
        given = arguments(7, 27)
        with self.served_by():
            clean = self.arrays(self.results(self.loss, given))
            given["logits"].values[given["labels"] < 0] = np.nan
            np.testing.assert_equal(self.arrays(self.results(self.loss, given)), clean)

    @for_each(**REDUCTIONS)
    def test_every_label_ignored(self, reduction):
        for options in ({}, {"ignore_index": 3}, {"weight": class_weights(27)}):
            given = arguments(7, 27, ignored=1, reduction=reduction, **options)
            with self.served_by():
                found = self.arrays(self.results(self.loss, given))
            np.testing.assert_equal(
                found["output 0"], self.array(self.stock_cross_entropy(**self.tensors(given)))
            )
            np.testing.assert_equal(found["logits"], np.zeros((7, 27)))

    @for_each(kernels=None, portable="portable")
    def test_n_valid_sets_the_divisor_on(self, backend):
        def divided(logits, labels, n_valid):
            return self.stock_cross_entropy(logits, labels, reduction="sum") / 12

        for n_valid in (12, 12.0, np.array(12), np.array([12.0])):
            self.assert_matches(self.loss, divided, arguments(7, 27, n_valid=n_valid), backend=backend)
        with self.served_by(backend):
            found = self.arrays(self.results(self.loss, arguments(7, 27, ignored=1, n_valid=0)))
        nothing = self.stock_cross_entropy(**self.tensors(arguments(7, 27, ignored=1)))
        np.testing.assert_equal(found, {"output 0": self.array(nothing), "logits": np.zeros((7, 27))})

    def test_strided_logits_are_used_again_untouched(self):
        def twice(loss, logits, labels):
            view = logits[1:, ::2]
            return loss(view, labels), view * view

        given = arguments(7, 27) | {"logits": Draws()(8, 54)}
        self.assert_matches(
            functools.partial(twice, self.loss), functools.partial(twice, self.stock_cross_entropy), given
        )
        tensors = self.tensors(arguments(7, 27))
        before = self.array(tensors["logits"])
        with self.served_by():
            self.loss(**tensors).backward()
        np.testing.assert_equal(self.array(tensors["logits"]), before)

    @for_each(too_large=27, negative=-3, past_32_bits=2**32 + 1)
    def test_a_label_that_is(self, label):
        given = arguments(7, 27, ignored=0)
        given["labels"][2] = label
        if not ON_GPU:
            self.assertRaisesRegex(
                IndexError, f"holds {label}, which is neither", self.loss, **self.tensors(given)
            )
        with (
            self.served_by(),
            mock.patch.object(type(self.framework), "holds_host_values", return_value=False),
        ):
            found = self.arrays(self.results(self.loss, given))
        self.assertTrue(np.isnan(found["output 0"]))
        np.testing.assert_equal(np.isnan(found["logits"]), np.arange(7)[:, None].repeat(27, 1) == 2)

    def test_soft_labels_run_portable(self):
        shares = Given(rng(1).dirichlet(np.ones(27), 7), "float32", False)
        tensors = self.tensors(arguments(7, 27) | {"labels": shares} | dict(self.soft_label_options))
        with use_backend(self.backend):
            self.assertRaisesRegex(BackendError, "probabilities", self.loss, **tensors)
        with use_backend(self.backend, "portable"), trace() as calls:
            self.assertEqual(self.loss(**tensors).item(), self.stock_cross_entropy(**tensors).item())
        self.assertEqual([call.backend for call in calls], ["portable"])

    def test_the_module(self):
        options = {"reduction": "sum", "ignore_index": 3}
        given = arguments(7, 27, weight=class_weights(27), **options)

        def module(logits, labels, **settings):
            return self.library.FusedCrossEntropyLoss(**settings)(logits, labels)

        self.assert_matches(module, self.stock_cross_entropy, given)

    def test_bad_arguments(self):
        draw = Draws()
        cases = (
            ({"logits": draw.labels(3, 7, 27)}, "input must be floating point"),
            ({"labels": draw.labels(27, 6)}, r"(target|label) must have shape \[7\], but has \[6\]"),
            ({"labels": [1] * 7}, "(target|label) must be a tensor"),
            ({"weight": class_weights(26)}, r"weight must have shape \[27\]"),
            ({"weight": class_weights(27, "float16")}, "weight must have the dtype of input"),
            ({"reduction": "max"}, "reduction must be one of"),
            ({"ignore_index": 1.5}, "ignore_index must be an integer"),
            ({"label_smoothing": 1.5}, "label_smoothing must be between 0 and 1"),
            ({"n_valid": -1}, "n_valid must be at least 0"),
            ({"n_valid": draw.labels(5, 2)}, "n_valid must have shape"),
            ({"n_valid": 3, "reduction": "sum"}, "n_valid is the divisor of a mean"),
        )
        self.assert_refused(self.loss, arguments(7, 27), cases)

    @for_each(kernels=None, portable="portable")
    def test_with_grad_on(self, backend):
        cases = [
            (8, [0, 3, 7, 1], 4),
            (8, [2, -1, 5, 0], 3),
            (200, [17, -1, 199], 2),
            (30522, [-7, 30521, 0], 11),
        ]
        for (classes, labels, n_valid), label_dtype in itertools.product(cases, ("int32", "int64")):
            logits, labels = Draws()(len(labels), classes, scale=3.0), np.array(labels, label_dtype)
            tensors = self.tensors({"logits": logits, "labels": labels, "n_valid": n_valid})
            with self.served_by(backend):
                loss, grad = self.functional.cross_entropy_with_grad(**tensors)
            self.assertFalse(self.framework.wants_gradient(loss) or self.framework.wants_gradient(grad))
            for found, expected in zip(
                (loss, grad), with_grad_formula(logits.values, labels, n_valid), strict=True
            ):
                np.testing.assert_allclose(self.array(found), expected, 1e-4, 1e-7)

    @for_each_dtype
    def test_with_grad_of_a_large_vocabulary(self, dtype):
        given = arguments(131 if ON_GPU else 3, 128256 if ON_GPU else 17001, dtype, n_valid=np.array(2))
        with self.served_by():
            tensors = self.tensors(given)
            loss, grad = self.functional.cross_entropy_with_grad(**tensors)
        expected_loss, expected = with_grad_formula(self.array(tensors["logits"]), given["labels"], 2)
        self.assertEqual((self.dtype_of(loss), self.dtype_of(grad)), ("float32", dtype))
        np.testing.assert_allclose(loss.item(), expected_loss, 1e-5)
        np.testing.assert_allclose(
            self.array(grad), expected, {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}[dtype], 1e-7
        )

    @for_each(kernels=None, portable="portable")
    def test_with_grad_and_a_label_past_the_classes_on(self, backend):
        tensors = self.tensors({"logits": Draws()(3, 8), "labels": np.array([1, 8, -1]), "n_valid": 2})
        function = self.functional.cross_entropy_with_grad
        if not ON_GPU:
            self.assertRaisesRegex(IndexError, "^labels holds 8", function, **tensors)
        with (
            self.served_by(backend),
            mock.patch.object(type(self.framework), "holds_host_values", return_value=False),
        ):
            loss, grad = map(self.array, function(**tensors))
        self.assertTrue(np.isnan(loss))
        np.testing.assert_equal(np.isnan(grad).mean(1), [0, 1, 0])
