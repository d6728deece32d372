import functools

import numpy as np

from fusedlayers import BackendError, use_backend
from fusedlayers.ops.op import MAX_WIDTH
from tests.ops.harness import Draws, OpSuite
from tests.support.environment import ON_GPU, for_each, for_each_dtype

TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 1.6e-2}
LARGE_SHAPES = ((1024, 4096), (4096, 4096), (1024, 3000), (1025, 4096), (2, 512, 4096))
SHAPES = LARGE_SHAPES if ON_GPU else ((3, 3000), (2, 21, 64))


def formula(x, scale, shift, gate=None, eps=1e-5, unit_offset=False):
    def spread(values):
        return (
            values.reshape([values.shape[0], *[1] * (x.ndim - 2), -1]) if 1 < values.ndim < x.ndim else values
        )

    mean = x.mean(-1, keepdim=True)
    normalized = (x - mean) / (((x - mean) ** 2).mean(-1, keepdim=True) + eps).sqrt()
    out = (spread(scale) + float(unit_offset)) * normalized + spread(shift)
    return out if gate is None else spread(gate) * out


def arguments(shape, modulation=None, dtype="float32", modulation_dtype=None):
    draw = Draws(dtype)
    more = {name: draw(*modulation or shape, dtype=modulation_dtype) for name in ("scale", "shift", "gate")}
    return {"x": draw(*shape, mean=0.5, scale=2.0), **more}


class AdaNormSuite(OpSuite):
    def check(self, given, dtype="float32", backend=None):
        return self.assert_matches(self.functional.ada_layer_norm_zero, formula, given, dtype, backend)

    @for_each_dtype
    def test_per_token(self, dtype):
        for shape in SHAPES:
            with self.subTest(shape):
                found, exact = self.check(arguments(shape, dtype=dtype), dtype)
                self.assertEqual(self.dtype_of(found["output 0"]), dtype)
                tolerance = TOLERANCES[dtype]
                np.testing.assert_allclose(
                    self.array(found["output 0"]), exact["output 0"], tolerance, tolerance
                )

    @for_each_dtype
    def test_per_sample_in_float32(self, dtype):
        shape = (2, 512, 4096) if ON_GPU else (2, 70, 64)
        found, _ = self.check(arguments(shape, shape[::2], dtype, "float32") | {"unit_offset": True}, dtype)
        self.assertEqual(self.dtype_of(found["output 0"]), dtype)

    @for_each(
        with_a_token_axis=((3, 5, 20), (3, 1, 20)),
        one_row=((3, 5, 20), (20,)),
        one_sample=((3, 5, 20), (1, 1, 20)),
        as_many_tokens_as_samples=((4, 4, 20), (4, 20)),
        images=((2, 3, 4, 20), (2, 20)),
        rows=((5, 20), (1, 20)),
        one_token=((20,), (20,)),
    )
    def test_shared_modulation(self, shapes):
        self.check(arguments(*shapes))

    def test_each_modulation_has_its_own_form(self):
        draw = Draws(seed=1)
        self.check(arguments((3, 5, 20)) | {"scale": draw(3, 20), "gate": draw(20)})

    def test_without_a_gate_and_with_a_large_eps(self):
        self.check(arguments((3, 5, 20)) | {"gate": None, "eps": 0.3})

    @for_each(per_sample=(3, 60), per_token=(3, 5, 60))
    def test_chunks_of_one_projection(self, shape):
        def chunked(function, x, projected):
            return function(x, *projected.chunk(3, -1))

        draw = Draws()
        given = {"x": draw(3, 5, 20), "projected": draw(*shape)}
        fused = functools.partial(chunked, self.functional.ada_layer_norm_zero)
        self.assert_matches(fused, functools.partial(chunked, formula), given)

    def test_strided_inputs_and_a_broadcast_gradient(self):
        def strided(function, x, scale, shift, gate):
            modulations = scale[..., ::2], shift[:, :, :4], gate.swapaxes(0, 1)
            return function(x.swapaxes(1, 2), *modulations).sum(-2)

        draw = Draws()
        shapes = {"x": (2, 4, 3, 20), "scale": (2, 3, 4, 40), "shift": (2, 3, 6, 20), "gate": (3, 2, 4, 20)}
        given = {name: draw(*shape) for name, shape in shapes.items()}
        fused = functools.partial(strided, self.functional.ada_layer_norm_zero)
        self.assert_matches(fused, functools.partial(strided, formula), given)

    @for_each(x="x", gate="gate", shift="shift")
    def test_the_only_gradient_wanted_is_of(self, wanted):
        given = arguments((3, 5, 20), (3, 20))
        self.check({name: value._replace(trainable=name == wanted) for name, value in given.items()})

    def test_without_gradients(self):
        self.check({name: value._replace(trainable=False) for name, value in arguments((3, 5, 20)).items()})

    def test_no_tokens(self):
        with self.served_by():
            found = self.arrays(
                self.results(self.functional.ada_layer_norm_zero, arguments((3, 0, 20), (3, 20)))
            )
        self.assertEqual(found["output 0"].shape, (3, 0, 20))
        np.testing.assert_array_equal(found["scale"], np.zeros((3, 20)))

    @for_each_dtype
    def test_portable(self, dtype):
        self.check(
            arguments((3, 5, 20), (3, 20), dtype) | {"unit_offset": True, "eps": 0.3}, dtype, "portable"
        )

    def test_beyond_the_kernels(self):
        function = self.functional.ada_layer_norm_zero
        for given, reason in (
            (arguments((1, MAX_WIDTH + 1)), "width"),
            (arguments((2, 4), None, "float64"), "take"),
        ):
            with use_backend(self.backend):
                self.assertRaisesRegex(BackendError, reason, function, **self.tensors(given))
            tensors = self.tensors(given)
            np.testing.assert_allclose(
                self.array(function(**tensors)), self.array(formula(**tensors)), 1e-4, 1e-4
            )

    def test_bad_arguments(self):
        draw, given = Draws(), arguments((3, 5, 20))
        cases = (
            ({"x": [1.0]}, "x must be a tensor"),
            ({"x": draw.labels(2, 3, 5, 20)}, "x must be floating point"),
            ({"scale": draw(5, 20)}, r"scale must have shape \[3, 5, 20\] or \[3, 20\] or \[3, 1, 20\]"),
            ({"shift": None}, "shift must be a tensor"),
            ({"gate": draw(3, 5, 20, dtype="float16")}, "gate must have the dtype of x"),
            ({"eps": -1.0}, "eps must be at least 0"),
        )
        self.assert_refused(self.functional.ada_layer_norm_zero, given, cases)

    def test_the_module_starts_at_zero_and_follows_dit(self):
        draw = Draws()
        given = {"x": draw(3, 5, 20), "conditioning": draw(3, 6)}
        module = self.placed(self.library.AdaLayerNormZero(20, 6))
        self.assertFalse(self.array(module(**self.tensors(given))).any())

        weight = draw(*module.linear.weight.shape)
        self.assign(module.linear.weight, weight.values)

        def plain(x, conditioning):
            matrix = self.tensors({"weight": weight}, self.dtype_of(x))["weight"]
            projected = (conditioning * conditioning.sigmoid()) @ (
                matrix.T if self.weights_out_in else matrix
            )
            shift, scale, gate = projected[:, :20], projected[:, 20:40], projected[:, 40:]
            if module.return_gate:
                return formula(x, 1 + scale, shift), gate.unsqueeze(1)
            return formula(x, 1 + scale, shift, gate)

        for module.return_gate in (False, True):
            self.assert_matches(module, plain, given)
        self.assert_refused(module, given, [({"conditioning": draw(3, 7)}, "conditioning must have shape")])
