"""Gated and rotary blocks with packed weights, which GTE has only in its remote code."""

import torch
import torch.nn.functional as F

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import AttentionBlock, HeadLayout, MlpBlock, Norm, Projection, Stack
from fusedlayers.encoder.prepare import job_for
from fusedlayers.encoder.route import Style
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.gte_remote import rotary_tables
from tests.neuron.pytorch.support import NeuronTest
from tests.pytorch.support import random_tensor
from tests.support.accuracy import assert_accurate

WIDTH, HEADS, EPS = 128, 4, 1e-5
# A block's first fields: a pre-norm with RMSNorm, and no dropout.
SHARED = (
    (Projection("in", "in_bias"),),
    Projection("out", "out_bias"),
    Norm("norm", None, EPS, True),
    True,
    0.0,
    0.0,
)


def block_parameters(projected, hidden):
    shapes = {
        "norm": (WIDTH,),
        "in": (projected, WIDTH),
        "in_bias": (projected,),
        "out": (WIDTH, hidden),
        "out_bias": (WIDTH,),
    }
    return {
        name: random_tensor(*shape, seed=seed).cpu() / (shape[1] ** 0.5 if shape[1:] else 1)
        for seed, (name, shape) in enumerate(shapes.items(), 1)
    }


def gated(projected, given):
    up, gate = projected.chunk(2, -1)
    return up * F.gelu(gate)


def rotary_attention(projected, given):
    def rotated(values):
        low, high = values.chunk(2, -1)
        return values * given["cos"] + torch.cat([-high, low], -1) * given["sin"]

    q, k, v = projected.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    context = F.scaled_dot_product_attention(rotated(q), rotated(k), v, given["key_mask"])
    return context.transpose(1, 2).flatten(2)


class PackedWeightTest(NeuronTest):
    def assert_block_matches(self, block, parameters, inner, key_mask=None, **rotary):
        x = random_tensor(2, 256, WIDTH).cpu()

        def formula(dtype):
            tensors = {"x": x, "key_mask": key_mask, **parameters, **rotary}
            given = {name: tensor.to(dtype) for name, tensor in tensors.items() if tensor is not None}
            projected = F.linear(
                F.rms_norm(given["x"], (WIDTH,), given["norm"], EPS), given["in"], given["in_bias"]
            )
            return {
                "output": (
                    given["x"] + F.linear(inner(projected, given), given["out"], given["out_bias"])
                ).numpy()
            }

        with self.on_nki(["nki"], cores=2):
            batch = Batch(TORCH, key_mask)
            job = job_for(
                TORCH, Stack(((0, block),)), parameters, x, batch, batch.kind(512), Style("x"), rotary
            )
            ours = {"output": job.run(x, None, rotary).numpy()}
        assert_accurate(ours, formula(torch.float32), formula(torch.float64), "float32")

    def test_a_gated_mlp_with_biases(self):
        self.assert_block_matches(MlpBlock(*SHARED, "gelu", True), block_parameters(2 * 640, 640), gated)

    def test_rotary_attention_with_one_mask_for_the_batch(self):
        size = WIDTH // HEADS
        cos, sin = rotary_tables(torch.arange(256)[None], size, 10000.0)
        block = AttentionBlock(*SHARED, HeadLayout(HEADS, HEADS, size, size**-0.5))
        parameters, key_mask = block_parameters(3 * WIDTH, WIDTH), random_tensor(1, 256).cpu()
        self.assert_block_matches(block, parameters, rotary_attention, key_mask, cos=cos, sin=sin)
