import contextlib
import functools

import numpy as np

from fusedlayers import BackendError, use_backend
from tests.ops.harness import Draws, Given, OpSuite
from tests.support.accuracy import ulp
from tests.support.environment import DTYPES, ON_GPU, for_each, for_each_dtype

CONVENTIONS = {"deepseek": "deepseek", "tileops": "tileops"}
FEW_TOKENS = ((1, 1280), (2, 1920), (4, 2560)) if ON_GPU else ((1, 160), (2, 24))


def pre_formula(x, phi, b, alphas, sinkhorn_repeat=20, sinkhorn_eps=1e-6, convention="deepseek"):
    n, eps = round((phi.shape[1] + 1) ** 0.5) - 1, sinkhorn_eps
    leading = x.shape[:-1] if x.shape[-1] == phi.shape[0] else x.shape[:-2]
    streams = x.reshape([-1, n, phi.shape[0] // n])
    flat = streams.reshape([-1, phi.shape[0]])
    mean_square = (flat**2).mean(1, keepdim=True)
    r = (mean_square + 1e-6).sqrt() if convention == "deepseek" else mean_square.sqrt() + 1e-4
    projected = flat @ phi / r
    h_pre = (alphas[0] * projected[:, :n] + b[:n]).sigmoid()
    h_post = 2 * (alphas[1] * projected[:, n : 2 * n] + b[n : 2 * n]).sigmoid()
    res = (alphas[2] * projected[:, 2 * n :] + b[2 * n :]).reshape([-1, n, n])
    matrix, rounds = (res - res.amax(2, keepdim=True)).exp(), sinkhorn_repeat
    if convention == "deepseek":
        matrix = matrix / matrix.sum(2, keepdim=True) + eps
        matrix, rounds = matrix / (matrix.sum(1, keepdim=True) + eps), rounds - 1
    for _ in range(rounds):
        matrix = matrix / (matrix.sum(2, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(1, keepdim=True) + eps)
    x_layer = h_pre.unsqueeze(1) @ streams
    return (matrix @ streams).reshape(x.shape), x_layer.reshape([*leading, -1]), h_post.reshape([*leading, n])


def fused_pre(functional, x, phi, b, alphas, **settings):
    return functional.mhc_pre(x, phi, b, alphas[0], alphas[1], alphas[2], **settings)


def post_formula(layer_out, h_post, x_res):
    return x_res + (h_post.unsqueeze(-1) * layer_out.unsqueeze(-2)).reshape(x_res.shape)


def pre_arguments(*shape, n=None, dtype="float32", parameter_dtype="float32", **settings):
    """Without `n`, the shape ends in [n, C]. The three alphas share a tensor, and so a gradient."""
    depth, n = (shape[-1], n) if n else (shape[-2] * shape[-1], shape[-2])
    draw = Draws(parameter_dtype)
    return {
        "x": draw(*shape, scale=1.5, dtype=dtype),
        "phi": draw(depth, n * (n + 2), scale=depth**-0.5),
        "b": draw(n * (n + 2)),
        "alphas": Given(np.array([0.7, -0.4, 1.1]), parameter_dtype),
        **settings,
    }


def post_arguments(*shape, dtype="float32"):
    draw = Draws(dtype)
    layer_out, h_post = draw(*shape[:-2], shape[-1]), draw(*shape[:-1], dtype="float32")
    return {"layer_out": layer_out, "h_post": h_post, "x_res": draw(*shape)}


def only(given, *wanted):
    return {
        name: value._replace(trainable=name in wanted) if isinstance(value, Given) else value
        for name, value in given.items()
    }


class MhcSuite(OpSuite):
    def pre(self, **arguments):
        return fused_pre(self.functional, **arguments)

    def check_pre(self, given, dtype="float32", backend=None):
        return self.assert_matches(self.pre, pre_formula, given, dtype, backend)

    def check_post(self, given, dtype="float32", backend=None):
        return self.assert_matches(self.functional.mhc_post, post_formula, given, dtype, backend)

    @for_each(**CONVENTIONS)
    def test_few_tokens_in_16_bits(self, convention):
        dtype = DTYPES[-1]
        for (tokens, width), eps in zip(FEW_TOKENS * 2, (1e-6, 0.02, 0.02, 0.02, 1e-6, 1e-6), strict=False):
            with self.subTest(tokens=tokens, eps=eps):
                given = pre_arguments(
                    tokens, 4 * width, n=4, dtype=dtype, convention=convention, sinkhorn_eps=eps
                )
                found, exact = self.check_pre(given, dtype)
                self.assertEqual(
                    [self.dtype_of(found[f"output {index}"]) for index in range(3)], [dtype, dtype, "float32"]
                )
                for name in ("output 2", "phi", "b", "alphas"):  # fp32, and so held to more than 16 bits
                    np.testing.assert_allclose(
                        self.array(found[name]), exact[name], 0, 1e-4 * np.abs(exact[name]).max()
                    )

    @for_each_dtype
    def test_many_tokens(self, dtype):
        shape = (3, 1367, 4, 1000) if ON_GPU else (2, 67, 4, 20)
        self.check_pre(pre_arguments(*shape, dtype=dtype, sinkhorn_repeat=20 if ON_GPU else 2), dtype)
        self.check_post(post_arguments(*shape if ON_GPU else (2, 2, 4, 600), dtype=dtype), dtype)

    @for_each(**{f"of_{n}": n for n in (2, 3, 5, 6, 7, 8)})
    def test_stream_counts(self, n):
        convention, tokens = ("deepseek", "tileops")[n // 3 % 2], 301 if ON_GPU else 7
        self.check_pre(
            pre_arguments(tokens, n, 21, sinkhorn_repeat=3, sinkhorn_eps=0.02, convention=convention)
        )
        self.check_post(post_arguments(tokens, n, 21))

    @for_each(**CONVENTIONS)
    def test_one_round_without_eps(self, convention):
        self.check_pre(pre_arguments(5, 3, 16, sinkhorn_repeat=1, sinkhorn_eps=0.0, convention=convention))

    def test_tied_logits_share_the_gradient_of_their_maximum(self):
        given = pre_arguments(5, 4, 16, sinkhorn_repeat=2, sinkhorn_eps=0.02, convention="tileops")
        given["phi"].values[:, 8:] = given["b"].values[8:] = 0
        self.check_pre(given)

    @for_each(**CONVENTIONS)
    def test_a_token_of_zeros(self, convention):
        given = pre_arguments(5, 4, 16, sinkhorn_repeat=2, convention=convention)
        given["x"].values[2] = 0
        with self.served_by():
            found = self.arrays(self.results(self.pre, given))
        with self.served_by("portable"):
            portable = self.arrays(self.results(self.pre, given))
        for name, values in portable.items():
            np.testing.assert_allclose(found[name], values, 1e-4, 1e-4, equal_nan=False, err_msg=name)

    @for_each_dtype
    def test_a_token_that_is_not_finite_spoils_no_other(self, dtype):
        given, others = only(pre_arguments(19, 4, 40, dtype=dtype), "x"), np.r_[:2, 3:7, 8:19]
        with self.served_by():
            clean = self.arrays(self.results(self.pre, given))
            given["x"].values[2], given["x"].values[7] = np.nan, np.inf
            spoilt = self.arrays(self.results(self.pre, given))
        for name, values in clean.items():
            np.testing.assert_array_equal(spoilt[name][others], values[others], name)

    def test_parameters_in_16_bits(self):
        dtype = DTYPES[-1]
        self.check_pre(pre_arguments(5, 4, 16, dtype=dtype, parameter_dtype=dtype, sinkhorn_repeat=2), dtype)

    def test_alphas_as_numbers(self):
        self.check_pre(pre_arguments(5, 4, 16, sinkhorn_repeat=2) | {"alphas": (0.5, 2, -0.25)})

    @for_each(x=("x",), phi=("phi",), bias_and_alphas=("b", "alphas"), nothing=())
    def test_pre_with_gradients_for(self, wanted):
        self.check_pre(only(pre_arguments(5, 4, 16, sinkhorn_repeat=2), *wanted))

    @for_each(layer_out=("layer_out",), h_post=("h_post",), x_res=("x_res",), nothing=())
    def test_post_with_gradients_for(self, wanted):
        self.check_post(only(post_arguments(5, 4, 16), *wanted))

    def test_an_unused_result_and_strided_streams(self):
        def partly(function, x, **more):
            return function(x=x.swapaxes(0, 1), **more)[0].sum(-1)

        given = pre_arguments(5, 4, 16, sinkhorn_repeat=2)
        given["x"] = Draws()(4, 5, 16)
        self.assert_matches(
            functools.partial(partly, self.pre), functools.partial(partly, pre_formula), given
        )

    def test_flat_streams_in_post(self):
        self.check_post(post_arguments(5, 4, 16) | {"x_res": Draws(seed=1)(5, 64)})

    def test_no_tokens(self):
        with self.served_by():
            found = self.arrays(self.results(self.pre, only(pre_arguments(0, 4, 16), "x", "phi", "b")))
        self.assertEqual(
            [found[f"output {index}"].shape for index in range(3)], [(0, 4, 16), (0, 16), (0, 4)]
        )
        self.assertFalse(found["phi"].any() or found["b"].any())

    @for_each(**CONVENTIONS)
    def test_portable(self, convention):
        settings = {"sinkhorn_repeat": 3, "sinkhorn_eps": 0.02, "convention": convention}
        self.check_pre(pre_arguments(2, 5, 3, 16, **settings), backend="portable")
        self.check_pre(pre_arguments(5, 48, n=3, dtype="float16", **settings), "float16", "portable")
        self.check_post(post_arguments(2, 5, 3, 16), backend="portable")
        self.check_post(post_arguments(5, 4, 16) | {"x_res": Draws(seed=1)(5, 64)}, backend="portable")

    @for_each(one=1, nine=9)
    def test_no_kernel_for_a_stream_count_of(self, n):
        given = pre_arguments(5, n, 16, sinkhorn_repeat=2, sinkhorn_eps=0.02)
        with use_backend(self.backend):
            self.assertRaisesRegex(BackendError, "2 to 8 streams", self.pre, **self.tensors(given))
        tensors = self.tensors(given)
        for found, expected in zip(self.pre(**tensors), pre_formula(**tensors), strict=True):
            np.testing.assert_allclose(self.array(found), self.array(expected), 1e-5, 1e-5)

    def test_bad_arguments(self):
        draw = Draws()
        pre_cases = (
            ({"x": draw(5, 4, 15)}, r"x must have shape \[..., 4, 16\] or \[..., 64\]"),
            ({"phi": draw(64, 23)}, "phi must have shape"),
            ({"phi": draw(64, 24, dtype="float64")}, "phi must have the dtype of x"),
            ({"b": draw(23)}, r"b must have shape \[24\]"),
            ({"alphas": (1.0, "2", 3.0)}, "alpha_post must be a"),
            ({"alphas": draw(3, 2)}, "alpha_pre must have shape"),
            ({"sinkhorn_repeat": 0}, "sinkhorn_repeat must be at least 1"),
            ({"sinkhorn_repeat": 2.0}, "sinkhorn_repeat must be an integer"),
            ({"sinkhorn_eps": float("nan")}, "sinkhorn_eps must be at least 0"),
            ({"convention": "liger"}, "convention must be one of 'deepseek', 'tileops'"),
        )
        self.assert_refused(self.pre, pre_arguments(5, 4, 16), pre_cases)
        post_cases = (
            ({"layer_out": draw(5, 15)}, r"layer_out must have shape \[5, 16\]"),
            ({"layer_out": draw(5, 16, dtype="float16")}, "layer_out must have the dtype of x_res"),
            ({"h_post": draw(5, 3)}, r"h_post has shape \[5, 3\], so x_res must"),
            ({"x_res": draw(5, 63)}, r"h_post has shape \[5, 4\], so x_res must"),
        )
        self.assert_refused(self.functional.mhc_post, post_arguments(5, 4, 16), post_cases)

    def test_the_module_wraps_a_sublayer(self):
        def sublayer(x, factor, *, offset):
            return (x * factor + offset).tanh(), "more"

        module = self.placed(
            self.library.HyperConnection(sublayer, 16, 3, sinkhorn_repeat=2, convention="tileops")
        )
        given = pre_arguments(2, 5, 3, 16)
        values = {
            "phi": given["phi"].values,
            "b": given["b"].values,
            "alpha_pre": [0.5],
            "alpha_post": [2.0],
            "alpha_res": [-0.25],
        }
        self.assertEqual(list(module.state_dict()), list(values))
        for name, parameter in module.named_parameters():
            self.assign(parameter, np.array(values[name]))

        def fused(x):
            out, more = module(self.functional.expand_streams(x, 3), 0.5, offset=0.1)
            self.assertEqual(more, "more")
            return self.functional.reduce_streams(module(out, 2.0, offset=0.0)[0])

        def plain(x):
            phi, b = self.tensors({"phi": given["phi"], "b": given["b"]}, self.dtype_of(x)).values()
            streams = x.unsqueeze(-2).expand([2, 5, 3, 16])
            for factor, offset in ((0.5, 0.1), (2.0, 0.0)):
                x_res, x_layer, h_post = pre_formula(streams, phi, b, (0.5, 2.0, -0.25), 2, 1e-6, "tileops")
                streams = post_formula(sublayer(x_layer, factor, offset=offset)[0], h_post, x_res)
            return streams.sum(-2)

        self.assert_matches(fused, plain, {"x": Draws()(2, 5, 16)})

    @for_each(float32=("float32", (5, 3, 16)), flat_in_16_bits=(DTYPES[-1], (5, 48)))
    def test_the_module_mixes_last_without_gradients(self, variant):
        dtype, shape = variant
        module = self.placed(self.library.HyperConnection(lambda x: x, 16, 3, sinkhorn_repeat=2))
        for seed, parameter in enumerate(module.parameters()):
            self.assign(parameter, Draws(seed=seed)(*parameter.shape, scale=0.5).values)
        x = self.tensor(Draws()(*shape).values, dtype)
        with self.served_by():
            trained = self.array(module(x))
            with self.no_grad():
                served = self.array(module(x))
        with use_backend(self.backend), self.no_grad(), contextlib.ExitStack() as rest_of_the_call:
            module.layer = lambda x: rest_of_the_call.enter_context(use_backend("portable")) or x
            finished_without_kernels = self.array(module(x))
        for found in (served, finished_without_kernels):
            np.testing.assert_allclose(found, trained, 0, 2 * ulp(np.abs(trained).max(), dtype))

    def test_explain_lists_nested_modules_by_name(self):
        inner = self.library.AdaLayerNormZero(16)
        module = self.placed(self.library.HyperConnection(inner, 16, 2, sinkhorn_repeat=1))
        x, conditioning = self.tensors({"x": Draws()(3, 2, 16), "conditioning": Draws()(16)}).values()
        with self.served_by():
            report = self.library.explain(module, x, conditioning)
        expected = [
            ("HyperConnection", "mhc_pre"),
            ("layer", "ada_layer_norm_zero"),
            ("HyperConnection", "mhc_post"),
        ]
        self.assertEqual([call[:3] for call in report], [(*call, self.backend) for call in expected])

    def test_the_module_starts_near_a_plain_residual(self):
        module = self.placed(self.library.HyperConnection(lambda x: x.tanh(), 16))
        x = self.tensors({"x": Draws()(5, 16)})["x"]
        out = self.array(module(self.functional.expand_streams(x, 4)))
        np.testing.assert_allclose(out, self.array(x + x.tanh())[:, None].repeat(4, 1), atol=0.02)
        self.assertRaisesRegex(ValueError, "^n must be at least 1", self.library.HyperConnection, abs, 16, 0)
