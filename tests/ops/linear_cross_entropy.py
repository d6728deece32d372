import functools
from unittest import mock

import numpy as np

from fusedlayers import trace, use_backend
from fusedlayers.backends.triton import interpreter
from fusedlayers.runtime.planner import Planner
from tests.ops.cross_entropy import REDUCTIONS, class_weights, option_grid
from tests.ops.harness import Draws, Given, OpSuite
from tests.support.accuracy import ulp
from tests.support.cases import kernel_route, separate_buffers
from tests.support.environment import ON_GPU, for_each, for_each_dtype


def linear_formula(suite, input, linear_weight, target, linear_bias=None, logits_dtype=None, **options):
    logits = input @ (linear_weight.T if suite.weights_out_in else linear_weight)
    logits = logits if linear_bias is None else logits + linear_bias
    if logits_dtype:
        logits = suite.cast(suite.cast(logits, logits_dtype), "float32")
    return suite.stock_cross_entropy(logits, target, **options)


def rare_classes(suite, dtype, common=4, gap=17.0, rows=16):
    """Every label is one of a few common classes. The others' probabilities are below fp16's range."""
    draw, classes = Draws(dtype), 43
    return {
        "input": draw(rows, 16),
        "linear_weight": draw(*(classes, 16) if suite.weights_out_in else (16, classes), scale=0.05),
        "target": np.arange(rows) % max(1, common // 2),  # uneven, so no class's gradient cancels
        "linear_bias": Given(gap * (np.arange(classes) < common), dtype),
    }


def assert_accurate_by_class(suite, ours, stock, exact):
    """The accuracy rule for each class, and for each row of the input, against its own size."""
    for name in ("input", "linear_weight", "linear_bias"):
        turned = name == "linear_weight" and not suite.weights_out_in
        found, plain, truth = (
            side[name].T if turned else side[name].reshape(len(side[name]), -1)
            for side in (ours, stock, exact)
        )
        error, stock_error = (np.abs(side - truth).max(1) for side in (found, plain))
        allowed = 2 * stock_error + [4 * ulp(size, "float16") for size in np.abs(truth).max(1)]
        suite.assertTrue(np.isfinite(allowed).all(), f"the stock gradient of {name} overflows")
        suite.assertTrue((error <= allowed).all(), f"{name}: {np.max(error / allowed):.3g} times the bound")


class LinearCrossEntropySuite(OpSuite):
    """The reference is the framework's own projection and loss."""

    def arguments(self, rows, width, classes, dtype="float32", ignored=0.3, **options):
        draw = Draws(dtype)
        leading = rows if isinstance(rows, tuple) else (rows,)
        return {
            "input": draw(*leading, width),
            "linear_weight": draw(
                *(classes, width) if self.weights_out_in else (width, classes), scale=2 * width**-0.5
            ),
            "target": draw.labels(
                classes, *leading, ignored=ignored, ignore_index=options.get("ignore_index", -100)
            ),
            "linear_bias": draw(classes),
            **options,
        }

    formula = linear_formula

    def check(self, given, dtype="float32", backend=None, function=None):
        stock = functools.partial(self.formula, logits_dtype=dtype)
        function = function or self.functional.linear_cross_entropy
        return self.assert_matches(function, self.formula, given, dtype, backend, stock)

    @for_each_dtype
    def test_several_chunks(self, dtype):
        sizes = ((3, 2100), 768, 30522) if ON_GPU else ((2, 70), 24, 27)
        found, _ = self.check(self.arguments(*sizes, dtype, ignored=0.03, reduction="mean"), dtype)
        self.assertEqual(self.dtype_of(found["output 0"]), dtype)

    def test_the_loss_has_the_same_bits_without_gradients(self):
        """Reentrant checkpointing returns the loss of a forward without them."""
        given = self.arguments(16, 8, 75, reduction="sum") | {"target": np.full(16, 70)}
        given["linear_bias"].values[70] = 16  # a loss near zero shows each rounding of the exponentials' sum
        tensors = self.tensors(given)
        with self.served_by():
            trained = self.functional.linear_cross_entropy(**tensors).item()
            with self.no_grad():
                self.assertEqual(self.functional.linear_cross_entropy(**tensors).item(), trained)

    @for_each_dtype
    def test_few_labelled_rows(self, dtype):
        self.check(
            self.arguments(*(8192, 256, 32000) if ON_GPU else (260, 21, 136), dtype, ignored=0.85), dtype
        )

    @for_each_dtype
    def test_labels_far_below_the_best_class(self, dtype):
        """Their rows' exponentials would overflow, were they not taken again from the best class."""
        sizes = (3000, 256, 5000) if ON_GPU else (140, 16, 75)
        given = self.arguments(*sizes, dtype, reduction="none")
        given["linear_bias"].values[:4] = (
            (-30, -50, -45, -48) if self.clips_logits else (-30, -50, -200, -3000)
        )
        given["target"][-12:] = np.arange(12) % 6
        self.check(given, dtype)

    @for_each(high=300.0, low=-300.0)
    def test_logits_that_are_all(self, offset):
        given = self.arguments(9, 16, 75)
        given["linear_bias"].values[:] += offset
        self.check(given)

    def test_classes_that_a_bias_rules_out(self):
        given = self.arguments(6, 16, 140, reduction="none") | {"target": np.array([0, 1, 2, 139, 3, 4])}
        given["linear_bias"].values[60 : 139 if self.clips_logits else None] = -np.inf
        with self.served_by():
            found = self.arrays(self.results(self.functional.linear_cross_entropy, given))
        for name, values in self.arrays(self.results(self.formula, given)).items():
            np.testing.assert_allclose(found[name], values, 1e-5, 1e-5, err_msg=name)

    @for_each(hopper="hopper", other_gpus="generic")
    def test_the_tiles_of_large_products_on(self, route):
        """Rows past the live ones hold NaN, and TMA reads them without a mask."""
        with kernel_route(route):
            self.check(self.arguments(260, 32, 155, "float16", ignored=0.85), "float16")
            if ON_GPU:
                self.check(self.arguments(260, 32, 155, "bfloat16", ignored=0.85), "bfloat16")

    @for_each(**REDUCTIONS)
    def test_options(self, reduction):
        for label, options in option_grid(self.smoothing_and_ignoring, reduction, 27):
            with self.subTest(label):
                self.check(self.arguments(5, 16, 27, **options))

    @for_each(input="input", weight="linear_weight", bias="linear_bias", nothing="")
    def test_the_only_gradient_wanted_is_of(self, wanted):
        for reduction in ("mean", "none"):
            given = self.arguments(5, 16, 27, reduction=reduction)
            for name in ("input", "linear_weight", "linear_bias"):
                given[name] = given[name]._replace(trainable=name == wanted)
            self.check(given)

    def test_without_a_bias_and_with_a_divisor(self):
        def halved(**arguments):
            return self.functional.linear_cross_entropy(**arguments | {"reduction": "mean"}, n_valid=8) * 8

        for backend in (self.backend, "portable"):
            self.check(
                self.arguments(5, 16, 32, linear_bias=None, reduction="sum"), backend=backend, function=halved
            )

    def test_ignored_rows_are_never_read(self):
        given = self.arguments(9, 16, 27)
        with self.served_by():
            clean = self.arrays(self.results(self.functional.linear_cross_entropy, given))
            given["input"].values[given["target"] < 0] = np.nan
            np.testing.assert_equal(
                self.arrays(self.results(self.functional.linear_cross_entropy, given)), clean
            )

    def test_ignored_rows_cost_no_products(self):
        if not interpreter.ENABLED:
            self.skipTest("counts the interpreter's products")
        from triton.runtime.interpreter import interpreter_builder as builder

        def products(labelled):
            given = self.arguments(256, 16, 27, ignored=0)
            given["target"][np.arange(256) % (256 // labelled) > 0] = -100
            with self.served_by(), mock.patch.object(builder, "create_dot", wraps=builder.create_dot) as dot:
                self.results(self.functional.linear_cross_entropy, given)
            return dot.call_count

        self.assertEqual(4 * products(64), products(256))

    def test_at_most_half_of_the_logits_exist(self):
        given = self.arguments(512, 8, 200, ignored=0.99)
        with (
            self.served_by(),
            separate_buffers(),  # or the largest would be the one that holds all the others
            mock.patch.object(Planner, "empty", autospec=True, side_effect=Planner.empty) as new,
        ):
            self.results(self.functional.linear_cross_entropy, given)
        self.assertEqual(max(np.prod(call.args[1]) for call in new.call_args_list), 256 * 200)

    @for_each(**REDUCTIONS)
    def test_every_label_ignored(self, reduction):
        given = self.arguments(5, 16, 27, ignored=1, reduction=reduction)
        with self.served_by():
            found = self.arrays(self.results(self.functional.linear_cross_entropy, given))
        np.testing.assert_equal(found.pop("output 0"), self.array(self.formula(**self.tensors(given))))
        np.testing.assert_equal(found, {name: np.zeros_like(given[name].values) for name in found})

    def test_no_rows(self):
        with self.served_by():
            found = self.arrays(
                self.results(self.functional.linear_cross_entropy, self.arguments(0, 16, 27, reduction="sum"))
            )
        self.assertFalse(any(values.any() for values in found.values()))

    def test_small_gradients_survive_in_float16(self):
        """As under a loss scaler: the mean's 1 / n alone would flush most of them to zero."""

        def scaled(**arguments):
            options = arguments | {"reduction": "mean"}
            return (
                self.cast(self.functional.linear_cross_entropy(**options, n_valid=2**14), "float32") * 2**14
            )

        self.check(self.arguments(5, 16, 200, "float16", reduction="sum"), "float16", function=scaled)

    @for_each(
        a_mean=("mean", None, 2**15, 16),
        a_sum=("sum", None, 2**12, 16),
        no_reduction=("none", None, 2**11, 16),
        large_class_weights=("sum", 300.0, 2**3, 16),
        small_class_weights=("mean", 1e-4, 2**15, 16),
        several_chunks=("mean", None, 2**15, 140),
    )
    def test_a_loss_scale_keeps_rare_classes_in_float16_with(self, variant):
        reduction, heaviness, scale, rows = variant
        given = rare_classes(self, "float16", rows=rows) | {"reduction": reduction}
        if heaviness:
            given["weight"] = class_weights(43)
            given["weight"].values[:] *= heaviness

        def scaled(function):
            return lambda **arguments: self.cast(function(**arguments), "float32") * scale

        stock = functools.partial(self.formula, logits_dtype="float16")
        functions = map(scaled, (self.functional.linear_cross_entropy, self.formula, stock))
        assert_accurate_by_class(self, *self.measure(*functions, given)[1:])

    @for_each(plain=0.0, smoothed=0.3)
    def test_large_weights_do_not_overflow_float16_when(self, smoothing):
        given = self.arguments(5, 16, 27, "float16", ignored=0, label_smoothing=smoothing)
        given["input"].values[:] /= 64
        given["linear_weight"].values[:] *= 64
        self.check(given | {"weight": class_weights(27)}, "float16")

    def test_a_bad_label_spoils_no_other_row_in_float16(self):
        given = self.arguments(5, 16, 27, "float16", ignored=0)
        given["target"][2] = 27
        with (
            self.served_by(),
            mock.patch.object(type(self.framework), "holds_host_values", return_value=False),
        ):
            found = self.arrays(self.results(self.functional.linear_cross_entropy, given))
        np.testing.assert_equal(np.isfinite(found["input"]).mean(1), np.arange(5) != 2)

    def test_a_label_past_the_classes(self):
        given = self.arguments(5, 16, 27, ignored=0)
        given["target"][2] = 27  # a column of the padding
        function = self.functional.linear_cross_entropy
        if not ON_GPU:
            self.assertRaisesRegex(IndexError, "^target holds 27", function, **self.tensors(given))
        with (
            self.served_by(),
            mock.patch.object(type(self.framework), "holds_host_values", return_value=False),
        ):
            found = self.arrays(self.results(function, given))
        self.assertTrue(np.isnan(found["output 0"]))
        np.testing.assert_equal(np.isnan(found["input"]).mean(1), np.arange(5) == 2)

    def test_the_module_calls_a_hooked_projection(self):
        given = self.arguments(5, 16, 27, label_smoothing=0.1, ignored=0)
        module = self.placed(self.library.FusedLinearCrossEntropyLoss(16, 27, bias=True, label_smoothing=0.1))
        self.assertEqual(list(module.state_dict()), ["linear.weight", "linear.bias"])
        self.assign(module.linear.weight, given["linear_weight"].values)
        self.assign(module.linear.bias, given["linear_bias"].values)
        tensors = self.tensors(given)
        with self.served_by():
            self.assertAlmostEqual(
                module(tensors["input"], tensors["target"]).item(), self.formula(**tensors).item(), 5
            )

        module.linear.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))
        with use_backend(self.backend), trace() as calls:
            loss = module(tensors["input"], tensors["target"])
        self.assertEqual(
            [call[:2] for call in calls],
            [("linear_cross_entropy", "portable"), ("cross_entropy", self.backend)],
        )
        self.assertAlmostEqual(
            loss.item(), self.formula(**tensors | {"input": 2 * tensors["input"]}).item(), 5
        )

    def test_bad_arguments(self):
        draw = Draws()
        cases = (
            ({"linear_weight": draw(27, 27)}, r"linear_weight must have shape \[(classes, 16|16, classes)\]"),
            ({"linear_weight": draw(16, 16, dtype="float16")}, "linear_weight must have the dtype of input"),
            ({"linear_bias": draw(26)}, r"linear_bias must have shape \[27\]"),
            ({"target": draw.labels(27, 4)}, r"target must have shape \[5\]"),
            ({"weight": class_weights(16)}, r"weight must have shape \[27\]"),
            ({"reduction": "max"}, "reduction must be one of"),
        )
        self.assert_refused(self.functional.linear_cross_entropy, self.arguments(5, 16, 27), cases)
