"""The mapping among checkpoint layouts."""

import itertools
import unittest

import numpy as np

from fusedlayers.checkpoints import LAYOUTS, convert_checkpoint
from tests.support.environment import for_each
from tests.support.seeds import rng

WIDTH, HEADS, FFN = 12, 3, 5
SETTINGS = {"heads": HEADS, "norm_first": False}


def paddle_layer(prefix="", seed=0, biases=True):
    generator, state = rng(seed), {}
    shapes = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    shapes |= {"linear1": (WIDTH, FFN), "linear2": (FFN, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    for name, shape in shapes.items():
        state[f"{prefix}{name}.weight"] = generator.normal(size=shape).astype("float16")
        if biases or "norm" in name:
            state[f"{prefix}{name}.bias"] = biases * generator.normal(size=shape[-1]).astype("float16")
    return state


class CheckpointTest(unittest.TestCase):
    def assert_same(self, found, expected):
        self.assertEqual(found.keys(), expected.keys())
        for key in expected:
            np.testing.assert_array_equal(found[key], expected[key], key, strict=True)

    def test_each_value_lands_where_its_layout_reads_it(self):
        state = paddle_layer()
        torch = convert_checkpoint(state, "paddle", "torch")
        incubate = convert_checkpoint(state, "paddle", "paddle_incubate", heads=HEADS, norm_first=True)
        key_weight = state["self_attn.k_proj.weight"]
        self.assertEqual(torch["self_attn.in_proj_weight"][WIDTH + 7, 2], key_weight[2, 7])
        self.assertEqual(incubate["fused_attn.qkv_weight"][1, 1, 3, 2], key_weight[2, 7])
        self.assertEqual(incubate["fused_attn.qkv_bias"][2, 2, 1], state["self_attn.v_proj.bias"][9])
        np.testing.assert_array_equal(
            torch["self_attn.out_proj.weight"].T, state["self_attn.out_proj.weight"]
        )
        np.testing.assert_array_equal(
            incubate["fused_attn.linear_weight"], state["self_attn.out_proj.weight"]
        )
        np.testing.assert_array_equal(incubate["ffn._ln1_scale"], state["norm2.weight"])
        self.assertFalse(any(np.shares_memory(new, old) for new in torch.values() for old in state.values()))

    def test_every_round_trip_is_exact(self):
        flags = (False, True)
        for source, target, norm_first, biases in itertools.product(LAYOUTS, LAYOUTS, flags, flags):
            with self.subTest(source=source, target=target, norm_first=norm_first, biases=biases):
                settings = {"heads": HEADS, "norm_first": norm_first}
                start = convert_checkpoint(paddle_layer(biases=biases), "paddle", source, **settings)
                there = convert_checkpoint(start, source, target, **settings)
                self.assert_same(convert_checkpoint(there, target, source, **settings), start)
                self.assert_same(convert_checkpoint(there, target, "paddle"), paddle_layer(biases=biases))

    def test_a_whole_model(self):
        matrix = np.arange(6.0).reshape(2, 3)
        state = paddle_layer("layers.1.") | paddle_layer("layers.10.", 1)
        state |= {"embedding.weight": matrix, "head.linear1.weight": matrix, "norm.bias": np.ones(3)}
        matrices = {"transpose": ["head.linear1.weight"], "keep": ["embedding.weight"]}
        torch = convert_checkpoint(state, "paddle", "torch", **matrices)
        self.assertEqual(
            (torch["embedding.weight"].shape, torch["head.linear1.weight"].shape), ((2, 3), (3, 2))
        )
        self.assert_same(convert_checkpoint(torch, "torch", "paddle", **matrices), state)
        with self.assertRaisesRegex(ValueError, "transpose or keep: embedding.weight, head.linear1.weight"):
            convert_checkpoint(state, "paddle", "torch")
        with self.assertRaisesRegex(ValueError, "not a matrix outside the layers: typo"):
            convert_checkpoint(state, "paddle", "torch", keep=["typo"])

    @for_each(**{layout: layout for layout in LAYOUTS})
    def test_a_bad_key_is_named(self, layout):
        state = convert_checkpoint(paddle_layer("layers.0."), "paddle", layout, **SETTINGS)
        for key, array in state.items():
            with self.assertRaisesRegex(ValueError, f"missing keys: {key}$"):
                convert_checkpoint({name: state[name] for name in state if name != key}, layout, "paddle")
            for misshapen in (array[1:], array[..., 1:], array[None]):
                with self.assertRaisesRegex(ValueError, f"^{key} has shape"):
                    convert_checkpoint(state | {key: misshapen}, layout, "paddle", **SETTINGS)
        with self.assertRaisesRegex(ValueError, "unexpected keys: layers.0.gate"):
            convert_checkpoint(state | {"layers.0.gate": np.ones(1)}, layout, "paddle")

    def test_a_norm_bias_is_never_dropped_silently(self):
        with self.assertRaisesRegex(ValueError, "norm1.bias is not zero"):
            convert_checkpoint(paddle_layer(biases=False) | {"norm1.bias": np.ones(WIDTH)}, "paddle", "torch")

    def test_a_bad_argument_is_named(self):
        state = paddle_layer()
        incubate = convert_checkpoint(state, "paddle", "paddle_incubate", **SETTINGS)
        for message, arguments, settings in (
            ("target must be", (state, "paddle", "jax"), {}),
            ("heads and norm_first", (state, "paddle", "paddle_incubate"), {"heads": HEADS}),
            ("heads=5", (state, "paddle", "paddle_incubate"), {"heads": 5, "norm_first": True}),
            ("qkv_weight has shape", (incubate, "paddle_incubate", "paddle"), {"heads": 2}),
            ("missing keys.*pre_ln_scale", (incubate, "paddle_incubate", "paddle"), {"norm_first": True}),
            ("no encoder layer", (state, "paddle_incubate", "torch"), {}),
        ):
            with self.assertRaisesRegex(ValueError, message):
                convert_checkpoint(*arguments, **settings)
        with self.assertRaisesRegex(TypeError, "norm1.bias must be a NumPy array"):
            convert_checkpoint(state | {"norm1.bias": [0.0]}, "paddle", "torch")
