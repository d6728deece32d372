"""Gated and rotary blocks with packed weights, which GTE has only in its remote code."""

import torch
import torch.nn.functional as F
from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.mlp import MlpBlock

from fusedlayers_torch import bridge
from fusedlayers_torch.hf.gte_remote import rotary_tables
from tests.neuron.pytorch.support import NeuronTest
from tests.pytorch.support import random_tensor
from tests.support.accuracy import assert_accurate

WIDTH, HEADS, EPS = 128, 4, 1e-5
PRE_RMS_NORM = BlockOptions("float32", "float32", True, EPS, 0.0, 0.0, rms_norm=True)


def block_inputs(projected, hidden, **more):
    shapes = (2, 256, WIDTH), (WIDTH,), None, (WIDTH, hidden), (WIDTH,), (projected, WIDTH), (projected,)
    tensors = [shape and random_tensor(*shape, seed=seed).cpu() for seed, shape in enumerate(shapes)]
    inputs = BlockInputs(*tensors, **more)
    return inputs._replace(
        in_weight=inputs.in_weight / WIDTH**0.5, out_weight=inputs.out_weight / hidden**0.5
    )


def gated(projected, inputs):
    up, gate = projected.chunk(2, -1)
    return up * F.gelu(gate)


def rotary_attention(projected, inputs):
    def rotated(values):
        low, high = values.chunk(2, -1)
        return values * inputs.cos + torch.cat([-high, low], -1) * inputs.sin

    q, k, v = projected.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    context = F.scaled_dot_product_attention(rotated(q), rotated(k), v, inputs.key_mask)
    return context.transpose(1, 2).flatten(2)


class PackedWeightTest(NeuronTest):
    def assert_block_matches(self, op, options, inputs, inner):
        def formula(dtype):
            given = BlockInputs(*(None if tensor is None else tensor.to(dtype) for tensor in inputs))
            projected = F.linear(
                F.rms_norm(given.x, (WIDTH,), given.norm_weight, EPS), given.in_weight, given.in_bias
            )
            return {
                "output": (
                    given.x + F.linear(inner(projected, given), given.out_weight, given.out_bias)
                ).numpy()
            }

        with self.on_nki(["nki"], cores=2):
            ours = {"output": bridge.run_op(op, options, inputs).numpy()}
        assert_accurate(ours, formula(torch.float32), formula(torch.float64), "float32")

    def test_a_gated_mlp_with_biases(self):
        options = PRE_RMS_NORM._replace(activation="gelu", gated=True)
        self.assert_block_matches(MlpBlock, options, block_inputs(2 * 640, 640), gated)

    def test_rotary_attention_with_one_mask_for_the_batch(self):
        cos, sin = rotary_tables(torch.arange(256)[None], WIDTH // HEADS, 10000.0)
        inputs = block_inputs(3 * WIDTH, WIDTH, cos=cos, sin=sin, key_mask=random_tensor(1, 256).cpu())
        self.assert_block_matches(
            AttentionBlock, PRE_RMS_NORM._replace(heads=HEADS), inputs, rotary_attention
        )
