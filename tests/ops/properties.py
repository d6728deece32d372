"""Random shapes, strides and options of the stand-alone ops, against float64 under the accuracy rule."""

import functools

from tests.ops import ada_norm, mhc
from tests.ops.cross_entropy import REDUCTIONS, class_weights
from tests.ops.harness import Draws, OpSuite
from tests.ops.linear_cross_entropy import linear_formula
from tests.support.accuracy import NARROWEST_NORM, assert_accurate
from tests.support.cases import kernel_route
from tests.support.environment import DTYPES
from tests.support.properties import seeded, sizes, strategies


def one_of(data, *values):
    return data.draw(strategies.sampled_from(values))


def on_views(function, layouts):
    """`function` on views of tensors that are twice as wide: every other column, or all but the first few."""

    def call(**tensors):
        for name, layout in layouts.items():
            whole = tensors[name]
            half = whole.shape[-1] // 2
            tensors[name] = {
                "stepped": whole[..., ::2],
                "left": whole[..., :half],
                "right": whole[..., half:],
            }[layout]
        return function(**tensors)

    return call


class OpPropertySuite(OpSuite):
    def check(self, data, function, formula, shapes, dtype, more, stock=None):
        """`shapes` gives each floating-point argument's shape, scale and dtype."""
        layouts = {name: one_of(data, "", "stepped", "left", "right") for name in shapes}
        layouts = {name: layout for name, layout in layouts.items() if layout}
        frozen = data.draw(strategies.frozensets(strategies.sampled_from(list(shapes)), max_size=2))
        draw, given = Draws(), dict(more)
        for name, ((*leading, width), scale, kind) in shapes.items():
            values = draw(*leading, width * (1 + (name in layouts)), scale=scale, dtype=kind)
            given[name] = values._replace(trainable=name not in frozen)
        viewing = (on_views(form, layouts) for form in (function, formula, stock or formula))
        assert_accurate(*self.measure(*viewing, given)[1:], dtype)

    def loss_options(self, data, classes, rows):
        smoothing, ignore_index = one_of(data, *self.smoothing_and_ignoring)
        labels = Draws().labels(
            classes,
            rows,
            ignored=one_of(data, 0.3, 0, 0.9) if ignore_index else 0,
            ignore_index=ignore_index or 0,
        )
        labels[0] = 0  # so that a mean exists
        return labels, {
            "reduction": one_of(data, *REDUCTIONS),
            "label_smoothing": smoothing,
            "ignore_index": ignore_index or -100,
            "weight": one_of(data, None, class_weights(classes)),
        }

    @seeded(strategies.data(), 4)
    def test_ada_norm(self, data):
        dtype, samples, tokens, width = (
            one_of(data, *DTYPES),
            *(data.draw(sizes(most)) for most in (7, 40, 300)),
        )
        full = (samples, tokens, width + NARROWEST_NORM - 1)
        shapes = {"x": (full, 2.0, dtype)}
        for name in one_of(data, ("scale", "shift", "gate"), ("scale", "shift")):
            shape = one_of(data, full, full[::2], (samples, 1, full[2]), full[2:])
            shapes[name] = (shape, 1.0, one_of(data, dtype, "float32"))
        more = {"unit_offset": one_of(data, False, True)}
        self.check(data, self.functional.ada_layer_norm_zero, ada_norm.formula, shapes, dtype, more)

    @seeded(strategies.data(), 4)
    def test_cross_entropy(self, data):
        dtype, rows, classes = one_of(data, *DTYPES), data.draw(sizes(12)), data.draw(sizes(600))
        labels, options = self.loss_options(data, classes, rows)

        def fused(logits, labels, **options):
            return self.functional.cross_entropy(logits, labels, **options)

        shapes = {"logits": ((rows, classes), 3.0, dtype)}
        self.check(data, fused, self.stock_cross_entropy, shapes, dtype, {"labels": labels, **options})

    @seeded(strategies.data(), 3)
    def test_linear_cross_entropy(self, data):
        dtype, rows, width, classes = (
            one_of(data, *DTYPES),
            *(data.draw(sizes(most)) for most in (140, 70, 150)),
        )
        target, options = self.loss_options(data, classes, rows)
        shapes = {
            "input": ((rows, width), 1.0, dtype),
            "linear_weight": (
                (classes, width) if self.weights_out_in else (width, classes),
                width**-0.5,
                dtype,
            ),
            **one_of(data, {"linear_bias": ((classes,), 1.0, dtype)}, {}),
        }
        formula = functools.partial(linear_formula, self)
        stock = functools.partial(formula, logits_dtype=dtype)
        with kernel_route(one_of(data, "", "hopper", "generic")):
            self.check(
                data,
                self.functional.linear_cross_entropy,
                formula,
                shapes,
                dtype,
                {"target": target, **options},
                stock,
            )

    @seeded(strategies.data(), 3)
    def test_mhc(self, data):
        dtype, tokens, width, n = (
            one_of(data, *DTYPES),
            data.draw(sizes(20)),
            data.draw(sizes(70)),
            one_of(data, *range(2, 9)),
        )
        shapes = {
            "x": (one_of(data, (tokens, n, width), (tokens, n * width)), 1.5, dtype),
            "phi": ((n * width, n * (n + 2)), (n * width) ** -0.5, one_of(data, "float32", dtype)),
            "b": ((n * (n + 2),), 1.0, "float32"),
            "alphas": ((3,), 1.0, "float32"),
            "layer_out": ((tokens, width), 1.0, dtype),
        }
        settings = {
            "sinkhorn_repeat": one_of(data, 3, 1, 20),
            "sinkhorn_eps": one_of(data, 1e-6, 0.02),
            "convention": one_of(data, *mhc.CONVENTIONS),
        }

        def connected(pre, post, layer_out, **given):
            x_res, x_layer, h_post = pre(**given)
            return post(layer_out, h_post, x_res), x_layer

        fused = functools.partial(
            connected, functools.partial(mhc.fused_pre, self.functional), self.functional.mhc_post
        )
        self.check(
            data,
            fused,
            functools.partial(connected, mhc.pre_formula, mhc.post_formula),
            shapes,
            dtype,
            settings,
        )
