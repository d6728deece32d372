"""`attention_block`, `mlp_block` and `residual_norm`, against formulas that share no code with them."""

import functools
import itertools

import numpy as np

from tests.ops.harness import Draws, Given, OpSuite
from tests.support.environment import for_each, for_each_dtype

WIDTH, HEADS, KEY_HEADS, SIZE, LENGTHS = 24, 4, 2, 8, (70, 3, 21)
REAL = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]


def normed(x, weight, bias, kind, eps=1e-5):
    if kind is None:
        return x
    x = x if kind == "rms" else x - x.mean(-1, keepdim=True)
    x = x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt() * weight
    return x if bias is None else x + bias


class BlockSuite(OpSuite):
    def weight(self, draw, inputs, outputs):
        return draw(*((outputs, inputs) if self.weights_out_in else (inputs, outputs)), scale=inputs**-0.5)

    def linear(self, x, weight, bias):
        return x @ (weight.T if self.weights_out_in else weight) + bias

    def around(self, x, inner, norm_weight=None, norm_bias=None, norm="layer", norm_first=False):
        scaled = functools.partial(normed, weight=norm_weight, bias=norm_bias, kind=norm)
        return x + inner(scaled(x)) if norm_first else scaled(x + inner(x))

    def attention_arguments(self, draw, *leading):
        return {
            "x": draw(*leading, WIDTH),
            "qkv_weight": self.weight(draw, WIDTH, (HEADS + 2 * KEY_HEADS) * SIZE),
            "qkv_bias": draw((HEADS + 2 * KEY_HEADS) * SIZE),
            "out_weight": self.weight(draw, HEADS * SIZE, WIDTH),
            "out_bias": draw(WIDTH),
            "norm_weight": draw(WIDTH, mean=1, scale=0.2),
        }

    def attention_formula(
        self, hidden, x, qkv_weight, qkv_bias, out_weight, out_bias, attn_mask=None, rotary=None, **frame
    ):
        """`hidden` broadcasts to the scores, and `x` is [batch, length, width]."""

        def inner(x):
            heads = self.linear(x, qkv_weight, qkv_bias).reshape([*x.shape[:2], -1, SIZE]).swapaxes(1, 2)
            q, (k, v) = (
                heads[:, :HEADS],
                heads[:, HEADS:].repeat_interleave(HEADS // KEY_HEADS, 1).chunk(2, 1),
            )
            if rotary:
                turn = self.tensor(np.eye(SIZE, k=SIZE // 2) - np.eye(SIZE, k=-SIZE // 2), self.dtype_of(x))
                q, k = (one * rotary[0] + one @ turn * rotary[1] for one in (q, k))
            scores = q @ k.swapaxes(2, 3) * 0.3 + self.tensor(hidden * -1e30, self.dtype_of(x))
            scores = scores if attn_mask is None else scores + attn_mask
            weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
            attended = weights / weights.sum(-1, keepdim=True) @ v
            return self.linear(attended.swapaxes(1, 2).flatten(2), out_weight, out_bias)

        return self.around(x, inner, **frame)

    def attention(self, **options):
        return functools.partial(
            self.functional.attention_block, num_heads=HEADS, num_key_heads=KEY_HEADS, scale=0.3, **options
        )

    @for_each(triton="triton", portable="portable")
    def test_attention_with_padding_and_a_learned_mask(self, backend):
        draw, length = Draws(), max(LENGTHS)
        arguments = self.attention_arguments(draw, *REAL.shape)
        arguments |= {"norm_bias": draw(WIDTH), "attn_mask": draw(HEADS, length, length)}
        function = self.attention(key_padding_mask=self.tensor(~REAL, "bool"))
        formula = functools.partial(self.attention_formula, ~REAL[:, None, None])
        self.assert_matches(function, formula, arguments, backend=backend)

    @for_each(triton="triton", portable="portable")
    def test_attention_skips_padding(self, backend):
        def formula(x, **rest):
            return self.attention_formula(~REAL[:, None, None], x, **rest) * self.tensor(
                REAL[..., None], self.dtype_of(x)
            )

        function = self.attention(key_padding_mask=self.tensor(~REAL, "bool"), skip_padding=True)
        self.assert_matches(
            function, formula, self.attention_arguments(Draws(), *REAL.shape), backend=backend
        )

    def check_packed_rows(self, dtype, backend):
        draw, positions = Draws(dtype), np.concatenate([np.arange(length) for length in LENGTHS])
        sequence, ahead = np.repeat(range(len(LENGTHS)), LENGTHS), positions[None] - positions[:, None]
        hidden = (sequence[:, None] != sequence) | (ahead > 0) | (ahead <= -9)
        angles = np.tile(positions[:, None] * 0.7 ** np.arange(SIZE // 2), 2)
        arguments = self.attention_arguments(draw, len(positions))
        arguments |= {"cos": Given(np.cos(angles), dtype, False), "sin": Given(np.sin(angles), dtype, False)}
        frame, bounds = {"norm": "rms", "norm_first": True}, self.tensor(np.cumsum([0, *LENGTHS]), "int32")
        attention = self.attention(
            cu_seqlens=bounds, max_seqlen=max(LENGTHS), is_causal=True, window=9, **frame
        )
        self.assert_matches(
            lambda cos, sin, **rest: attention(rotary=(cos, sin), **rest),
            lambda x, cos, sin, **rest: self.attention_formula(
                hidden, x[None], rotary=(cos, sin), **frame, **rest
            )[0],
            arguments,
            dtype,
            backend,
        )

    @for_each_dtype
    def test_attention_on_packed_rows(self, dtype):
        self.check_packed_rows(dtype, "triton")

    def test_attention_on_packed_rows_portable(self):
        self.check_packed_rows("float32", "portable")

    @for_each(triton="triton", portable="portable")
    def test_mlp_with_a_gate_and_no_norm(self, backend):
        draw, frame = Draws(), {"norm": None, "norm_first": True}
        arguments = {
            "x": draw(2, 3, 5, WIDTH),
            "up_weight": self.weight(draw, WIDTH, 80),
            "up_bias": draw(80),
        }
        arguments |= {"down_weight": self.weight(draw, 40, WIDTH), "down_bias": draw(WIDTH)}

        def formula(x, up_weight, up_bias, down_weight, down_bias):
            def inner(x):
                up, gate = self.linear(x, up_weight, up_bias).chunk(2, -1)
                return self.linear(up * gate / (1 + (-1.702 * gate).exp()), down_weight, down_bias)

            return self.around(x, inner, **frame)

        function = functools.partial(self.functional.mlp_block, activation="quick_gelu", gated=True, **frame)
        self.assert_matches(function, formula, arguments, backend=backend)

    @for_each(layer=("layer", "triton"), rms=("rms", "triton"), portable=("rms", "portable"))
    def test_residual_norm(self, case):
        (kind, backend), draw = case, Draws()
        arguments = {
            "x": draw(3, 5, WIDTH),
            "residual": draw(3, 5, WIDTH),
            "norm_weight": draw(WIDTH),
            "bias": draw(WIDTH),
        }
        self.assert_matches(
            functools.partial(self.functional.residual_norm, norm=kind),
            lambda x, residual, norm_weight, bias: normed(residual + x + bias, norm_weight, None, kind),
            arguments,
            backend=backend,
        )

    @for_each(triton="triton", portable="portable")
    def test_residual_norm_of_one_row_and_with_a_large_eps(self, backend):
        draw = Draws()
        for leading, eps in (((), 1e-5), ((3,), 0.1)):
            arguments = {"x": draw(*leading, WIDTH), "residual": draw(*leading, WIDTH)}
            self.assert_matches(
                functools.partial(self.functional.residual_norm, eps=eps),
                lambda x, residual, norm_weight, norm_bias, eps=eps: normed(
                    residual + x, norm_weight, norm_bias, "layer", eps
                ),
                arguments | {"norm_weight": draw(WIDTH), "norm_bias": draw(WIDTH)},
                backend=backend,
            )

    @for_each(triton="triton", portable="portable")
    def test_residual_norm_with_mixed_dtypes(self, backend):
        draw, names = Draws("float16"), ("residual", "norm_weight", "norm_bias")
        for dtypes in itertools.product(("float16", "float32"), repeat=3):
            arguments = {"x": draw(3, WIDTH), "bias": draw(WIDTH)}
            for name, shape, dtype in zip(names, ((3, WIDTH), (WIDTH,), (WIDTH,)), dtypes, strict=True):
                arguments[name] = draw(*shape, dtype=dtype)
            with self.subTest(dtypes):
                found, _ = self.assert_matches(
                    self.functional.residual_norm,
                    lambda x, bias, residual, norm_weight, norm_bias: normed(
                        residual + x + bias, norm_weight, norm_bias, "layer"
                    ),
                    arguments,
                    "float16",
                    backend,
                )
                self.assertEqual(self.dtype_of(found["output 0"]), dtypes[0])

    @for_each(triton="triton", portable="portable")
    def test_attention_with_a_mask_that_broadcasts(self, backend):
        draw, function = Draws(), self.attention()
        formula = functools.partial(self.attention_formula, np.zeros((1, 1)))
        for shape in ((), (5,), (5, 1), (2, 1, 1, 1), (HEADS, 1, 1)):
            # Softmax ignores a mask that is equal for all keys, so its gradient would be only rounding.
            arguments = {"attn_mask": draw(*shape)._replace(trainable=shape == (5,))}
            with self.subTest(shape):
                arguments |= self.attention_arguments(draw, 2, 5)
                self.assert_matches(function, formula, arguments, backend=backend)

    @for_each(triton="triton", portable="portable")
    def test_attention_with_no_tokens(self, backend):
        draw, cases = Draws(), [((0,), {"cu_seqlens": np.zeros(2, np.int32), "max_seqlen": 1})]
        for grid in ((0, 5), (2, 0)):
            padding = {"key_padding_mask": np.zeros(grid, bool), "skip_padding": True}
            cases += [(grid, {}), (grid, padding), (grid, {"attn_mask": np.ones((1, 1), bool)})]
        for (leading, masks), is_plain in itertools.product(cases, (True, False)):
            table = self.tensor(np.ones((leading[-1], SIZE)), "float32")
            options = {} if is_plain else {"is_causal": True, "window": 2, "rotary": (table, table)}
            arguments = self.attention_arguments(draw, *leading) | masks
            with self.subTest((leading, *masks, *options)), self.served_by(backend):
                found = self.arrays(self.results(self.attention(**options), arguments))
                self.assertEqual(found["output 0"].shape, (*leading, WIDTH))
                self.assertEqual([name for name, values in found.items() if values.any()], [])

    def test_a_flag_must_be_a_bool(self):
        draw = Draws()
        attention = self.attention(), self.attention_arguments(draw, 2, 5)
        weights = {name: draw(WIDTH, WIDTH) for name in ("up_weight", "down_weight")}
        mlp = self.functional.mlp_block, {"x": draw(2, WIDTH), **weights}
        for call, flag in ((attention, "is_causal"), (mlp, "gated")):
            self.assert_refused(
                *call, [({name: "no"}, f"{name} must be a bool") for name in (flag, "norm_first")]
            )

    def test_bad_arguments_are_named(self):
        draw = Draws()
        rows, bounds = {"x": draw(9, WIDTH), "max_seqlen": 5}, np.array([0, 5, 9])
        self.assert_refused(
            self.attention(),
            self.attention_arguments(draw, 2, 5),
            [
                ({"num_heads": 3}, "num_heads=3 must divide"),
                ({"qkv_weight": self.weight(draw, WIDTH, 10)}, "qkv_weight has shape"),
                ({"out_weight": None}, "out_weight must be a tensor"),
                ({"norm_weight": draw(5)}, "norm_weight has shape"),
                ({"norm": "batch"}, "norm must be one of"),
                ({"norm": "rms", "norm_bias": draw(WIDTH)}, "norm='rms' takes no norm_bias"),
                ({"dropout": 2}, "dropout must be between"),
                ({"window": 0}, "window must be at least 1"),
                ({"key_padding_mask": np.ones((2, 4), bool)}, "key_padding_mask must have shape"),
                ({"key_padding_mask": np.ones((2, 5), np.int64)}, "key_padding_mask must be boolean"),
                ({"attn_mask": draw(3, 5, 5)}, "attn_mask must have 1 or 4 heads"),
                ({"attn_mask": draw(3, 1)}, r"attn_mask must broadcast to .*, but has shape \[3, 1\]"),
                ({"rotary": (None,)}, "rotary must be the pair"),
                (rows, "without cu_seqlens, x must be"),
                ({"cu_seqlens": bounds}, "with cu_seqlens, x must be"),
                (rows | {"cu_seqlens": bounds, "max_seqlen": None}, "max_seqlen must be an integer"),
                (
                    rows | {"cu_seqlens": bounds, "max_seqlen": 4},
                    "(cu_seqlens must rise|max_seqlen=4 is too small)",
                ),
            ],
        )
