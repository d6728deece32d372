"""What all stand-alone ops do with unusual argument types, and with tensors that change shape."""

import numpy as np

from fusedlayers import use_backend
from fusedlayers.functional import mhc as core_mhc
from tests.ops import ada_norm, cross_entropy, mhc
from tests.ops.harness import Draws, OpSuite
from tests.support.environment import for_each

_NUMPY_TYPES = {bool: np.bool_, int: np.int64, float: np.float32}
# Each gives a Python number in another type.
FORMS = {
    "numpy_scalars": lambda suite, value: _NUMPY_TYPES[type(value)](value),
    "numpy_arrays": lambda suite, value: np.array(value),
    "tensors": lambda suite, value: suite.tensor(value, np.dtype(_NUMPY_TYPES[type(value)]).name),
}


class ArgumentSuite(OpSuite):
    def linear_arguments(self):
        draw = Draws()
        return {
            "input": draw(3, 8),
            "linear_weight": draw(*(9, 8) if self.weights_out_in else (8, 9)),
            "target": np.array([1, 3, 8]),
            "linear_bias": draw(9),
            "weight": cross_entropy.class_weights(9),
        }

    def loss(self, logits, labels, **options):
        return self.functional.cross_entropy(logits, labels, **options)

    def pre(self, x, phi, b, **options):
        return self.functional.mhc_pre(x, phi, b, **options)

    @for_each(**FORMS)
    def test_functions_take(self, form):
        functional, logits, pre = (
            self.functional,
            cross_entropy.arguments(3, 9, ignored=0),
            mhc.pre_arguments(2, 2, 8),
        )
        del pre["alphas"]
        alphas = {"alpha_pre": 0.5, "alpha_post": 2.0, "alpha_res": -0.25}
        losses = [{"ignore_index": 3, "n_valid": 4}, {"label_smoothing": 0.25}]
        calls = [
            *((self.loss, logits, numbers) for numbers in losses),
            *((functional.linear_cross_entropy, self.linear_arguments(), numbers) for numbers in losses),
            (functional.cross_entropy_with_grad, logits, {"n_valid": 4}),
            (functional.ada_layer_norm_zero, ada_norm.arguments((2, 8)), {"eps": 0.25, "unit_offset": True}),
            (self.pre, pre, alphas | {"sinkhorn_repeat": 2, "sinkhorn_eps": 0.125}),
            (functional.expand_streams, {"x": Draws()(2, 8)}, {"n": 3}),
        ]
        for backend in (self.backend, "portable"):
            for function, given, numbers in calls:
                unusual = {name: form(self, value) for name, value in numbers.items()}
                with self.subTest(backend=backend, numbers=numbers), use_backend(backend):
                    found, expected = (function(**self.tensors(given), **more) for more in (unusual, numbers))
                    np.testing.assert_equal(self.listed(found), self.listed(expected))

    def listed(self, results):
        return [self.array(result) for result in (results if isinstance(results, tuple) else [results])]

    @for_each(**FORMS)
    def test_modules_take(self, form):
        library, draw = self.library, Draws()
        x, labels = self.tensors({"x": draw(2, 2, 8), "labels": np.array([1, 3])}).values()
        calls = [
            (library.FusedCrossEntropyLoss, (), {"ignore_index": 3}, (x[0], labels)),
            (library.FusedCrossEntropyLoss, (), {"label_smoothing": 0.25}, (x[0], labels)),
            (library.FusedLinearCrossEntropyLoss, (8, 9), {"ignore_index": 3, "bias": True}, (x[0], labels)),
            (library.FusedLinearCrossEntropyLoss, (8, 9), {"label_smoothing": 0.25}, (x[0], labels)),
            (library.AdaLayerNormZero, (), {"width": 8, "eps": 0.25, "return_gate": True}, (x, x[0])),
            (library.HyperConnection, (abs,), {"width": 8, "n": 2, "sinkhorn_repeat": 2}, (x,)),
        ]
        for kind, first, numbers, inputs in calls:
            with self.subTest(kind=kind.__name__, numbers=numbers), self.served_by():
                unusual = {name: form(self, value) for name, value in numbers.items()}
                found, expected = (self.placed(kind(*first, **more)) for more in (unusual, numbers))
                for module in (found, expected):
                    for seed, parameter in enumerate(module.parameters()):
                        self.assign(parameter, Draws(seed=seed)(*parameter.shape).values)
                np.testing.assert_equal(self.listed(found(*inputs)), self.listed(expected(*inputs)))

    def test_what_is_no_number(self):
        trainable = Draws()(mean=0.5, scale=0)
        cases = (
            ({"label_smoothing": trainable}, "label_smoothing must be a number"),
            ({"label_smoothing": np.zeros(2)}, "label_smoothing must be a number"),
            ({"ignore_index": np.array(1.0)}, "ignore_index must be an integer"),
        )
        self.assert_refused(self.loss, cross_entropy.arguments(3, 9), cases)
        with self.assertRaisesRegex(TypeError, "^ignore_index must be an integer"):
            self.library.FusedLinearCrossEntropyLoss(8, 9, ignore_index=0.0)

    @for_each(no_axes=(), one_axis=(2,), no_classes=(2, 3), too_many=(2, 3, 9, 1))
    def test_probabilities_with(self, shape):
        draw, message = Draws(), r"^(target|label) holds probabilities, so it must have the shape"
        x, logits, target = self.tensors(
            {"x": draw(2, 3, 8), "logits": draw(2, 3, 9), "y": draw(*shape)}
        ).values()
        head = self.placed(self.library.FusedLinearCrossEntropyLoss(8, 9))
        self.assertRaisesRegex(
            ValueError, message, self.loss, logits, target, **dict(self.soft_label_options)
        )
        self.assertRaisesRegex(ValueError, message, head, x, target)
        head.linear.register_forward_pre_hook(lambda *_: None)
        self.assertRaisesRegex(ValueError, message, head, x, target)

    def test_tensors_of_other_shapes_inside_a_module(self):
        draw, library = Draws(), self.library
        x = self.tensors({"x": draw(2, 2, 8)})["x"]
        norm, connection = (
            self.placed(library.AdaLayerNormZero(8)),
            self.placed(library.HyperConnection(abs, 8, 2)),
        )
        norm.linear = self.placed(library.AdaLayerNormZero(7, 8)).linear
        connection.b = self.placed(library.HyperConnection(abs, 8, 3)).b
        head = self.placed(library.FusedLinearCrossEntropyLoss(8, 9, bias=True))
        head.linear.bias = connection.b
        post = self.tensors(mhc.post_arguments(5, 4, 16) | {"weights": draw(4, 24)})
        cases = (
            (lambda: norm(x, x[0]), "the result of linear"),
            (lambda: connection(x), "b"),
            (lambda: head(x[0], self.tensor([1, 2], "int64")), "linear_bias"),
            (lambda: core_mhc.mhc_post(self.framework, **post), "weights"),
        )
        for call, name in cases:
            with self.subTest(name), use_backend(self.backend):
                self.assertRaisesRegex(ValueError, f"^{name} must have shape", call)

    def test_a_tensor_that_shrinks_before_backward_reaches_no_kernel(self):
        functional, pre = self.functional, mhc.pre_arguments(3, 2, 8, sinkhorn_repeat=1)
        del pre["alphas"]
        pre |= {"alpha_pre": Draws()(1), "alpha_post": 1.0, "alpha_res": 1.0}
        logits = cross_entropy.arguments(3, 9, ignored=0, weight=cross_entropy.class_weights(9))
        linear = self.linear_arguments() | {"reduction": "none"}
        calls = [
            (self.loss, logits, ("logits", "labels", "weight", "logits labels")),
            (functional.linear_cross_entropy, linear, (*self.linear_arguments(), "input target")),
            (functional.ada_layer_norm_zero, ada_norm.arguments((3, 8)), ("x", "gate", "x scale shift gate")),
            (lambda **tensors: self.pre(**tensors)[1], pre, ("x", "phi", "b", "alpha_pre")),
            (functional.mhc_post, mhc.post_arguments(3, 2, 8), ("layer_out", "h_post", "layer_out h_post")),
        ]
        for function, given, choices in calls:
            for names in choices:
                with self.subTest(names), self.served_by():
                    tensors = self.tensors(given)
                    total = function(**tensors).sum()
                    for name in names.split():
                        tensor = tensors[name]  # autograd does not notice a new `data`
                        tensor.data = self.tensor(self.array(tensor)[1:], self.dtype_of(tensor))
                    self.assertRaisesRegex(Exception, "backward needs .* but it is", total.backward)
