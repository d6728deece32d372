"""Dropout's statistics, and that backward uses forward's masks."""

import copy
import itertools
import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fusedlayers import dispatch
from fusedlayers.backends.protocols.attention import Attention, Columns, Heads, Sequences
from fusedlayers.backends.protocols.common import Dropout, Rows
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.backends.protocols.norm import Residual
from fusedlayers.encoder.description import HeadLayout
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.host import host_for
from tests.pytorch.support import (
    DEVICE,
    TorchTest,
    in_float64,
    layer_inputs,
    patched,
    poisoned_buffers,
    results,
    stock_layer,
)
from tests.support.accuracy import assert_accurate
from tests.support.cases import LayerCase, in_each_dtype, kernel_route
from tests.support.environment import ON_GPU, for_each
from tests.support.execute import execute
from tests.support.seeds import shifted

KERNELS = dispatch.load_backend("triton")
HOST = host_for(torch.empty(0, device=DEVICE).device)


def draw_seed():
    return TORCH.draw_seed(torch.empty(0, device=DEVICE))


def residual_mask(seed, rate, rows, width, site=2):
    def program(plan, slots):
        out = plan.empty((rows, width), plan.float32)
        residual = Residual(plan.zeros((rows, width), plan.float32), None, Dropout(rate, slots[1], site))
        KERNELS.norm_forward(plan, Rows(rows), slots[0], out, None, residual)
        return [out]

    return execute(HOST, program, [torch.ones(rows, width, device=DEVICE), seed])[0] != 0


def activation_mask(seed, rate, rows, width):
    def program(plan, slots):
        activation = Activation("relu", False, Dropout(rate, slots[2], 3))
        return KERNELS.activated_linear(plan, Rows(rows), slots[0], slots[1], True, None, activation, False)

    ones = [torch.ones(count, 1, device=DEVICE) for count in (rows, width)]
    return execute(HOST, program, [*ones, seed])[0] != 0


def attention_mask(seed, rate, batch, heads, length):
    """With equal scores and one-hot values, the context shows which weights survived."""

    def program(plan, slots):
        sequences = Sequences(batch, length, Rows(batch * length))
        context = plan.empty((batch, length, heads, 64), torch.float16)
        qkv = Heads(*(Columns(slots[0], part * heads * 64) for part in range(3)))
        attention = Attention(
            sequences, HeadLayout(heads, heads, 64, 0.125), False, Dropout(rate, slots[1], 1)
        )
        KERNELS.attention_forward(plan, qkv, attention, context, False)
        return [context]

    columns = []
    for one_hot in F.pad(torch.eye(length, device=DEVICE), (0, -length % 64)).split(64, 1):
        qkv = torch.zeros(batch, length, 3, heads, 64, device=DEVICE, dtype=torch.float16)
        qkv[:, :, 2] = one_hot[:, None]
        columns.append(execute(HOST, program, [qkv.view(batch * length, -1), seed])[0].transpose(1, 2) != 0)
    return torch.cat(columns, -1)[..., :length]


def layer_with_masks(layer, masks, rates, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
    """The stock layer's maths, batch first, with each dropout's mask given."""

    def drop(values, site):
        return values * masks[site].view(values.shape) / (1 - rates[site])

    def attend(x):
        attention = layer.self_attn
        qkv = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = qkv.unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if src_mask is not None:
            scores = scores.masked_fill(src_mask, -math.inf) if is_causal else scores + src_mask
        if src_key_padding_mask is not None:
            scores = scores.masked_fill(src_key_padding_mask[:, None, None], -math.inf)
        return drop(attention.out_proj((drop(scores.softmax(-1), 0) @ v).transpose(1, 2).flatten(2)), 1)

    def feed_forward(x):
        return drop(layer.linear2(drop(layer.activation(layer.linear1(x)), 2)), 3)

    for block, norm in ((attend, layer.norm1), (feed_forward, layer.norm2)):
        src = src + block(norm(src)) if layer.norm_first else norm(src + block(src))
    return src


def deviations(mask, rate):
    """Each element as a variable of mean 0 and variance 1."""
    return (mask.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))


class StatisticsTest(TorchTest):
    def setUp(self):
        torch.manual_seed(shifted(0))

    def assert_standard_normal(self, scores, what):
        scores = scores.flatten()
        self.assertLess(scores.abs().max().item(), math.sqrt(2 * math.log(len(scores))) + 3, what)
        if len(scores) > 100:
            self.assertAlmostEqual(
                scores.var().item(), 1, delta=6 * math.sqrt(2 / len(scores)) + 0.02, msg=what
            )

    @for_each(
        attention=lambda seed, rate: attention_mask(seed, rate, 1, 1, 256)[0, 0],
        activation=lambda seed, rate: activation_mask(seed, rate, 256, 512),
        residual=lambda seed, rate: residual_mask(seed, rate, 256, 512),
    )
    def test_keep_rate_and_independence(self, make_mask):
        for rate in (0.1, 0.5):
            z = deviations(make_mask(draw_seed(), rate), rate)
            self.assert_standard_normal(z.sum() / math.sqrt(z.numel()), "keep rate")
            for name, lines in (("rows", z), ("columns", z.T)):
                root = math.sqrt(lines.shape[1])
                self.assert_standard_normal(lines.sum(1) / root, f"keep rate of {name}")
                first, second = torch.triu_indices(len(lines), len(lines), 1)
                self.assert_standard_normal((lines @ lines.T)[first, second] / root, f"pairs of {name}")
            # The draws are products, so the corners of a rectangle are where structure would show.
            for down, across in itertools.product((1, 32), (1, 32)):
                corners = z[down:, across:] * z[down:, :-across] * z[:-down, across:] * z[:-down, :-across]
                self.assert_standard_normal(corners.sum() / math.sqrt(corners.numel()), "rectangles")

    def test_heads_sequences_sites_and_seeds_are_independent_at_any_shift(self):
        seed = draw_seed()
        neighbours = [
            seed + torch.tensor(step, dtype=torch.int32, device=DEVICE) for step in ((1, 0), (0, 1))
        ]
        masks = [*attention_mask(seed, 0.5, 2, 2, 64).flatten(0, 1)]
        masks += [residual_mask(other, 0.5, 64, 64) for other in (seed, *neighbours)]
        masks += [residual_mask(seed, 0.5, 64, 64, site=4), activation_mask(seed, 0.5, 64, 64)]
        spectra = [torch.fft.fft2(deviations(mask, 0.5)) for mask in masks]
        for first, second in itertools.combinations(spectra, 2):
            self.assert_standard_normal(torch.fft.ifft2(first * second.conj()).real / 64, "correlation")


CASES = {
    "post_norm": LayerCase(length=70, padding="right"),
    "pre_norm_learned_mask": LayerCase(norm_first=True, mask="float", route="generic"),
    "hopper_causal": LayerCase(1, 150, 1, 64, 200, mask="causal", route="hopper"),
}
if ON_GPU:
    CASES["base"] = LayerCase(4, 512, 12, 64, 3072)


class LayerDropoutTest(TorchTest):
    @for_each(**in_each_dtype(CASES))
    def test_forward_and_backward_match_a_reference_with_the_same_masks(self, variant):
        case, dtype = variant
        stock, inputs, rows = stock_layer(case, dtype), layer_inputs(case, dtype), case.batch * case.length
        fused = patched(stock)
        rates = fused.self_attn.dropout, fused.dropout1.p, fused.dropout.p, fused.dropout2.p = (
            0.1,
            0.2,
            0.3,
            0.4,
        )
        torch.manual_seed(shifted(1))
        with self.on_triton(), kernel_route(case.route), poisoned_buffers():
            ours = results(fused, inputs)
        torch.manual_seed(shifted(1))
        seed = draw_seed()
        masks = (
            attention_mask(seed, rates[0], case.batch, case.heads, case.length).contiguous(),
            residual_mask(seed, rates[1], rows, case.width),
            activation_mask(seed, rates[2], rows, case.ffn),
            residual_mask(seed, rates[3], rows, case.width, site=4),
        )

        def reference(layer, inputs):
            return results(layer, inputs, lambda **given: layer_with_masks(layer, masks, rates, **given))

        exact = reference(copy.deepcopy(stock).double(), in_float64(inputs))
        assert_accurate(ours, reference(stock, inputs), exact, dtype)

    def test_each_call_draws_new_masks(self):
        fused, src = patched(stock_layer(dropout=0.1)), layer_inputs()["src"]
        with self.on_triton():
            self.assertFalse(torch.equal(fused(src), fused(src)))

    def test_a_dropout_child_in_training_mode_acts_in_eval(self):
        fused, src = patched(stock_layer(dropout=0.5)).eval(), layer_inputs()["src"]
        with self.on_triton(), torch.no_grad():
            self.assertTrue(torch.equal(fused(src), fused(src)))
            fused.dropout2.train()
            self.assertFalse(torch.equal(fused(src), fused(src)))

    def test_rate_one(self):
        with sdpa_kernel(SDPBackend.MATH):  # stock's fused GPU attention gives NaN
            self.assert_matches_stock(stock_layer(dropout=1.0), layer_inputs())

    @for_each(reentrant=True, not_reentrant=False)
    def test_checkpointing_replays_the_masks(self, reentrant):
        fused, grads = patched(stock_layer(dropout=0.3)), []
        for call in (fused, lambda src: checkpoint(fused, src, use_reentrant=reentrant)):
            src = layer_inputs()["src"]
            torch.manual_seed(shifted(0))
            with self.on_triton():
                call(src).square().sum().backward()
            grads.append(src.grad)
        torch.testing.assert_close(*grads, atol=0, rtol=0)
