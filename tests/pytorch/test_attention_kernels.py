"""The attention launchers, driven directly and compared with float64."""

import unittest
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from fusedlayers.backends.protocols.attention import Attention, Columns, Heads, Sequences
from fusedlayers.backends.protocols.common import NO_DROPOUT, Dropout, Rows
from fusedlayers.backends.triton import backend as kernels
from fusedlayers.backends.triton.launch import Kernel
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.runtime.planner import Slot
from fusedlayers.runtime.sizes import Sizes
from fusedlayers_torch.host import host_for
from tests.pytorch.support import DEVICE, poisoned_buffers, random_tensor
from tests.support.accuracy import assert_accurate
from tests.support.bounds import checked_addresses
from tests.support.environment import DTYPES, ON_GPU, for_each, needs_gpu
from tests.support.execute import execute

NAN, INFINITY = float("nan"), float("inf")
GAP = 8  # unused columns before each of Q, K and V, where they have a matrix each


def run(program, *inputs):
    """The results of `program(plan, *slots)`, with poisoned buffers and checked addresses."""
    with poisoned_buffers(), checked_addresses():
        return execute(host_for(inputs[0].device), lambda plan, slots: program(plan, *slots), inputs)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Case(NamedTuple):
    length: int = 70
    batch: int = 2
    query_heads: int = 2
    key_heads: int = 1
    head_size: int = 16
    spread: float = 0.8  # the standard deviation of the scores, and the sign of their scale
    window: int = 0
    causal: bool = False
    separate: bool = False  # Q, K and V have a matrix each
    sequence_first: bool = False
    packed: bool = False  # then the batch is 3: a sequence with holes, an empty one and a short one
    total: int = 0  # packed rows, if there are more than tokens
    live: int = 0
    key_mask: bool = False
    left_padding: int = 0  # keys that the key mask hides at the start of the last sequence
    mask: bool = False
    mask_dtype: str = ""  # if not that of Q, K and V
    rotary: bool = False
    dropout: float = 0.0
    common: float = 0.0  # the standard deviation of a vector that is added to each token's keys and values

    @property
    def scale(self):
        return self.spread * self.head_size**-0.5

    @property
    def layout(self):
        return HeadLayout(self.query_heads, self.key_heads, self.head_size, self.scale, self.window)

    @property
    def widths(self):
        return [heads * self.head_size for heads in (self.query_heads, self.key_heads, self.key_heads)]


def heads_of(case, matrices):
    if case.separate:
        return Heads(*(Columns(matrix, GAP) for matrix in matrices))
    return Heads(*(Columns(matrices[0], sum(case.widths[:part])) for part in range(3)))


def forward_and_backward(plan, case, sequences, matrices, grad_context, key_mask, mask, cos, sin, seed):
    """The context, partial sums, both masks' gradients, and then the gradients' matrices."""
    layout, qkv = case.layout, heads_of(case, matrices)
    key_bias = key_mask and kernels.scan_key_mask(plan, key_mask, sequences, False)
    dropout = Dropout(case.dropout, seed, 5) if case.dropout else NO_DROPOUT
    attention = Attention(sequences, layout, case.causal, dropout, mask, key_bias)
    context = plan.empty(grad_context.shape, grad_context.dtype)
    grads = [plan.empty(matrix.shape, matrix.dtype) for matrix in matrices]
    grad_qkv = heads_of(case, grads)

    if case.rotary:
        kernels.rotate(plan, qkv, layout, cos, sin, sequences)
    attended = kernels.attention_forward(plan, qkv, attention, context, True)
    expectations, partials = kernels.attention_backward(
        plan, qkv, attention, attended, grad_context, grad_qkv, not case.rotary
    )
    if case.rotary:
        partials = kernels.rotate(plan, grad_qkv, layout, cos, sin, sequences, True, True)
    grad_masks = [
        kernels.mask_gradient(
            plan, qkv, attention, attended.stats, grad_context, expectations, slot.shape, slot.dtype
        )
        if slot and not case.packed and slot.dtype != plan.dtypes["bool"]
        else None
        for slot in (key_mask, mask)
    ]
    return context, partials, *grad_masks, *grads


def kept_weights(case, seed, site):
    """[batch, heads, queries, keys]. With equal scores and one-hot values, the context shows the mask."""
    batch, length, heads, size = case.batch, case.length, case.query_heads, 128
    probe = Case(length, batch, heads, heads, size)

    def program(plan, qkv, seed):
        sequences = Sequences(batch, length, Rows(batch * length))
        attention = Attention(sequences, probe.layout, False, Dropout(case.dropout, seed, site))
        context = plan.empty((batch, length, heads, size), qkv.dtype)
        kernels.attention_forward(plan, heads_of(probe, [qkv]), attention, context, False)
        return [context]

    kept = []
    for values in torch.eye(length, device=DEVICE).split(size, 1):
        qkv = torch.zeros(batch, length, 3, heads, size, dtype=torch.float16, device=DEVICE)
        qkv[:, :, 2, :, : values.shape[1]] = values[:, None]
        kept.append(run(program, qkv.view(batch * length, -1), seed)[0].transpose(1, 2) != 0)
    return torch.cat(kept, -1)[..., :length]


class Problem:
    """A case's inputs as padded [batch, length, ...] tensors."""

    def __init__(self, case, dtype):
        batch, length = case.batch, case.length
        self.case, self.seed = case, int32(11, 7)
        self.real = torch.ones(batch, length, dtype=torch.bool, device=DEVICE)
        if case.packed:
            self.real[0, 3::7] = self.real[1] = self.real[2, 9:] = False
        self.qkv = random_tensor(batch, length, sum(case.widths), dtype=dtype)
        self.qkv[..., case.widths[0] :] += case.common * random_tensor(
            sum(case.widths[1:]), dtype=dtype, seed=2
        )
        self.grad = random_tensor(batch, length, case.widths[0], dtype=dtype, seed=3) * self.real[..., None]
        self.key_mask = self.mask = self.cos = self.sin = None
        if case.key_mask:
            self.key_mask = random_tensor(batch, length, dtype=dtype, seed=4)
            self.key_mask[0, length // 2 :] = self.key_mask[-1, : case.left_padding] = -INFINITY
        if case.mask:
            is_boolean = case.mask_dtype == "bool"
            shape, kind = (1, case.query_heads, length, length), not is_boolean and case.mask_dtype
            self.mask = random_tensor(*shape, dtype=kind or dtype, seed=5)
            self.mask[0, 0, 1::5, : length // 2] = self.mask[0, -1, 2::70] = -INFINITY
            if is_boolean:
                self.mask = self.mask < -0.5
        if case.rotary:
            angles = random_tensor(1, length, case.head_size // 2, seed=6).repeat(1, 1, 2)
            self.cos, self.sin = angles.cos(), angles.sin()
        if case.dropout:  # draws follow the tokens' numbers, which skip the padding that packing took out
            tokens = (self.real.cumsum(1) - 1).clamp(min=0)
            planes = zip(kept_weights(case, self.seed, 5), tokens, strict=True)
            self.kept = torch.stack([kept[:, numbers[:, None], numbers] for kept, numbers in planes])

    def reference(self, dtype):
        case = self.case
        given = {"qkv": self.qkv, "key_mask": self.key_mask, "mask": self.mask}
        fixed_mask = given.pop("mask") if case.mask_dtype == "bool" else None
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in given.items() if x is not None}
        parts = leaves["qkv"].split(case.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, case.head_size)).transpose(1, 2) for part in parts)
        if case.rotary:
            cos, sin, half = self.cos.to(dtype), self.sin.to(dtype), case.head_size // 2
            q, k = (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))
        k, v = (x.repeat_interleave(case.query_heads // case.key_heads, 1) for x in (k, v))

        scores = q @ k.mT * case.scale + leaves.get("mask", 0)
        if fixed_mask is not None:
            scores = scores.masked_fill(fixed_mask, -INFINITY)
        if case.key_mask:
            scores = scores + leaves["key_mask"][:, None, None]
        positions = torch.arange(case.length, device=DEVICE)
        distance = positions[:, None] - positions
        hidden = ~self.real[:, None, None] | (scores == -INFINITY) | (distance < 0) & case.causal
        if case.window:
            hidden |= distance.abs() >= case.window
        blind = hidden.all(-1, keepdim=True)
        weights = scores.masked_fill(hidden, -INFINITY).masked_fill(blind, 0).softmax(-1) * ~blind
        if case.dropout:
            weights = weights * self.kept / (1 - case.dropout)
        context = (weights @ v).transpose(1, 2).flatten(2)
        context.backward(self.grad.to(dtype))

        grad_qkv = leaves.pop("qkv").grad[self.real]
        found = self.results(context[self.real], grad_qkv, grad_qkv.sum(0))
        return found if case.packed else found | as_arrays({name: x.grad for name, x in leaves.items()})

    def results(self, context, grad_qkv, sums):
        grads = dict(zip("qkv", grad_qkv.split(self.case.widths, -1), strict=True))
        return as_arrays({"context": context, "sums": sums, **grads})

    def to_rows(self, x):
        """Spare rows hold ones, and those past the live count hold NaN."""
        case = self.case
        rows = x.transpose(0, 1).flatten(0, 1) if case.sequence_first else x[self.real]
        rows = functional.pad(rows, (0, 0, 0, max(0, case.total - len(rows))), value=1.0)
        rows[case.live or len(rows) :] = NAN
        return rows

    def from_rows(self, rows):
        case, count = self.case, int(self.real.sum())
        if case.sequence_first:
            return rows.unflatten(0, (case.length, case.batch)).transpose(0, 1).flatten(0, 1)
        assert (rows[count : case.live or len(rows)] == 0).all(), "spare rows are not zero"
        assert rows[case.live or len(rows) :].isnan().all(), "rows past the live count were written"
        return rows[:count]

    def launch(self):
        case, matrices = self.case, [self.to_rows(self.qkv)]
        total, cu_seqlens, origins = len(matrices[0]), None, None
        if case.separate:
            parts = matrices[0].split(case.widths, -1)
            matrices = [functional.pad(part, (GAP, 0), value=NAN) for part in parts]
        if case.packed:
            cu_seqlens = functional.pad(self.real.sum(1).cumsum(0), (1, 0)).int()
            origins = self.real.flatten().nonzero()[:, 0].int()
            origins = functional.pad(origins, (0, total - len(origins)), value=-1)

        def program(plan, grad, cu_seqlens, origins, live, *slots):
            rows = Rows(total, case.packed, live and total, live)
            sequences = Sequences(
                case.batch, case.length, rows, case.sequence_first, cu_seqlens, origins, case.total > 0
            )
            return forward_and_backward(plan, case, sequences, slots[5:], grad, *slots[:5])

        index = cu_seqlens, origins, int32(case.live) if case.live else None
        others = self.key_mask, self.mask, self.cos, self.sin, self.seed
        context, partials, grad_key_mask, grad_mask, *grads = run(
            program, self.to_rows(self.grad), *index, *others, *matrices
        )
        if case.separate:
            assert all(grad[:, :GAP].isnan().all() for grad in grads), "other columns were written"
            grads = [grad[:, GAP:] for grad in grads]
        found = self.results(self.from_rows(context), self.from_rows(torch.cat(grads, -1)), partials.sum(0))
        return found | as_arrays({"key_mask": grad_key_mask, "mask": grad_mask})


def as_arrays(tensors):
    return {name: x.detach().double().cpu().numpy() for name, x in tensors.items() if x is not None}


CASES = {
    "equal_heads": Case(key_heads=2),
    "two_groups_in_separate_matrices": Case(batch=1, query_heads=4, key_heads=2, separate=True, head_size=24),
    "negative_scale": Case(batch=1, spread=-1.5, head_size=64),
    "causal_sequence_first": Case(causal=True, sequence_first=True, rotary=True),
    "window": Case(200, 1, window=34, head_size=64),
    "causal_window": Case(200, 1, window=66, causal=True, head_size=128),
    "window_of_one": Case(batch=1, window=1),
    "window_wider_than_int32": Case(9, window=2**40),
    "window_under_a_key_mask": Case(140, 1, window=5, key_mask=True),
    "both_masks": Case(72, key_mask=True, mask=True),
    "one_token": Case(1, key_mask=True, mask=True),
    "dropout": Case(dropout=0.3, head_size=64),
    "packed": Case(batch=3, packed=True, key_mask=True, mask=True),
    "packed_window": Case(150, 3, packed=True, window=20, rotary=True, separate=True, head_size=64),
    "spare_rows": Case(batch=3, packed=True, total=210, causal=True),
    "more_rows_than_positions": Case(10, 3, packed=True, total=300),
    "live_rows": Case(batch=3, packed=True, total=210, live=128, head_size=64),
    "head_in_two_parts": Case(batch=1, head_size=80, dropout=0.2, key_mask=True, mask=True),
    "packed_head_in_two_parts": Case(batch=3, packed=True, total=210, separate=True, head_size=40),
    "alike_tokens": Case(head_size=64, common=8.0),
    "packed_alike_tokens": Case(batch=3, packed=True, head_size=80, common=8.0),
    "live_rows_rotary": Case(batch=3, packed=True, total=210, live=128, rotary=True),
}

# On Hopper these reach every choice of Gluon tiles, with several blocks of keys adding to each tile of dQ.
LONG = Case(400, key_heads=2, head_size=64)
LONG_PACKED = LONG._replace(batch=3, packed=True)
LONG_CASES = {
    "plain": LONG._replace(length=333),
    "one_token": LONG._replace(length=1),
    "one_tile": LONG._replace(length=50, separate=True),
    "sequence_first": LONG._replace(sequence_first=True, rotary=True),
    "rising_peaks": LONG._replace(spread=-6.0),
    "leaping_peaks": LONG._replace(spread=20.0),
    "key_mask": LONG._replace(key_mask=True, left_padding=210),
    "no_visible_key": LONG._replace(key_mask=True, left_padding=400),
    "packed_groups": LONG_PACKED._replace(query_heads=4, spread=6.0),
    "packed_dropout": LONG_PACKED._replace(dropout=0.1, total=420, live=384),
    "packed_key_mask_dropout": LONG_PACKED._replace(key_mask=True, dropout=0.3),
    "window": LONG._replace(window=65),
    "window_under_a_key_mask": LONG._replace(window=5, key_mask=True, left_padding=150),
    "packed_window": LONG_PACKED._replace(window=100, rotary=True, separate=True, total=420),
    "alike_tokens": LONG._replace(common=8.0),
    "causal_alike_tokens": LONG._replace(common=8.0, causal=True),
    "causal_groups": LONG._replace(query_heads=4, causal=True, dropout=0.1),
    "causal_left_padding": LONG._replace(causal=True, key_mask=True, left_padding=210),
    "causal_window": LONG._replace(causal=True, window=150),
    "packed_causal_groups": LONG_PACKED._replace(query_heads=6, causal=True, total=420, separate=True),
    "packed_causal_dropout": LONG_PACKED._replace(causal=True, dropout=0.1, total=420, live=384),
    "mask": LONG._replace(mask=True),
    "boolean_mask": LONG._replace(mask=True, mask_dtype="bool"),
    "float32_mask": LONG._replace(mask=True, mask_dtype="float32"),
    "mask_of_odd_length": LONG._replace(mask=True, length=333),
    "every_mask_dropout": LONG._replace(mask=True, key_mask=True, left_padding=150, causal=True, dropout=0.1),
    "packed_mask_dropout": LONG_PACKED._replace(mask=True, dropout=0.1, query_heads=4),
    "head_32_mask": LONG._replace(head_size=32, mask=True),
    "head_80_causal_groups": LONG._replace(head_size=80, causal=True, query_heads=4, sequence_first=True),
    "head_80_mask": LONG._replace(head_size=80, mask=True),
    # More blocks of keys than multiprocessors, so that each program takes several.
    "many_heads": LONG_PACKED._replace(query_heads=60, key_heads=60, key_mask=True),
    "many_groups": LONG._replace(query_heads=72, key_heads=36, dropout=0.1),
    "many_causal_heads": LONG._replace(query_heads=40, key_heads=40, causal=True, mask=True),
    "head_32": LONG._replace(head_size=32),
    "head_32_key_mask": LONG._replace(head_size=32, key_mask=True, left_padding=150),
    "packed_head_32": LONG_PACKED._replace(head_size=32, total=420, live=384),
    "packed_head_32_key_mask": LONG_PACKED._replace(head_size=32, key_mask=True),
    "head_72": LONG._replace(head_size=72),
    "head_72_key_mask": LONG._replace(head_size=72, key_mask=True),
    "head_80_rising_peaks": LONG._replace(head_size=80, spread=6.0),
    "head_80_one_tile": LONG._replace(head_size=80, length=50),
    "packed_head_80": LONG_PACKED._replace(head_size=80, total=420),
    "head_80_dropout": LONG._replace(head_size=80, dropout=0.1),
    "head_96": LONG._replace(head_size=96, key_mask=True, left_padding=150, causal=True),
    "head_128": LONG._replace(head_size=128, spread=6.0),
    "head_128_key_mask": LONG._replace(head_size=128, key_mask=True, left_padding=150),
    "packed_head_128": LONG_PACKED._replace(head_size=128),
}


class AccuracyTest(unittest.TestCase):
    @for_each(**CASES)
    def test(self, case):
        for dtype in DTYPES if ON_GPU or case.head_size >= 64 else ["float32"]:
            with self.subTest(dtype=dtype):
                problem = Problem(case, dtype)
                stock, exact = problem.reference(problem.qkv.dtype), problem.reference(torch.float64)
                assert_accurate(problem.launch(), stock, exact, dtype)


@needs_gpu
class LongSequenceTest(unittest.TestCase):
    @for_each(**LONG_CASES)
    def test_is_accurate_and_repeats(self, case):
        for dtype in ("float16", "bfloat16"):
            with self.subTest(dtype=dtype):
                problem = Problem(case, dtype)
                stock, exact = problem.reference(problem.qkv.dtype), problem.reference(torch.float64)
                found = problem.launch()
                assert_accurate(found, stock, exact, dtype)
                np.testing.assert_equal(problem.launch(), found)

    def test_a_query_keeps_its_bits_when_the_peaks_of_its_neighbours_leap(self):
        problem = Problem(LONG._replace(batch=1, spread=4.0), "float16")
        before = problem.launch()["context"]
        problem.qkv[:, 1::2, : LONG.widths[0]] *= 10
        np.testing.assert_equal(problem.launch()["context"][::2], before[::2])


class SkippingTest(unittest.TestCase):
    def test_a_window_reads_no_distant_block(self):
        """A block that was read and then masked would spread its NaN, since 0 * NaN is NaN."""
        problem = Problem(Case(512, 1, 1, window=8), "float16")
        problem.qkv[:, 0] = problem.qkv[:, -1] = NAN
        found = problem.launch()
        for name in ("context", "q", "k", "v"):
            self.assertTrue(torch.from_numpy(found[name][192:320]).isfinite().all(), name)


class DropoutTest(unittest.TestCase):
    def test_sites_draw_independent_masks(self):
        first, second = (kept_weights(Case(64, 1, dropout=0.5), int32(1, 2), site) for site in (0, 7))
        self.assertAlmostEqual((first == second).float().mean().item(), 0.5, delta=0.03)


class SymbolicSizesTest(unittest.TestCase):
    def plan(self, case):
        """The sizes with their guards, and the kernels' specs."""
        sizes = Sizes([case.batch, case.length, case.batch * case.length])
        batch, length, total = sizes.variables

        def slot(*shape):
            return Slot(0, shape, torch.float16)

        plan = mock.MagicMock(
            chip=host_for(torch.device(DEVICE)).chip, empty=lambda shape, dtype: slot(*shape)
        )
        index = (slot(batch + 1), slot(total), True) if case.packed else ()
        sequences = Sequences(batch, length, Rows(total, case.packed), False, *index)
        inputs = [slot(total, sum(case.widths))], slot(total, case.widths[0]), slot(batch, length)
        mask = slot(batch, 1, length, length) if case.mask else None
        table = slot(batch, length, case.head_size)
        with mock.patch.object(Kernel, "launch") as launch:
            forward_and_backward(plan, case, sequences, *inputs, mask, table, table, slot(2))
        return sizes, [call.args[4] for call in launch.call_args_list]

    def test_only_a_full_mask_over_padded_rows_makes_guards(self):
        for case in (Case(window=9, rotary=True, dropout=0.1), Case(packed=True, mask=True)):
            sizes, specs = self.plan(case._replace(key_mask=True))
            self.assertEqual(sizes.guards, {})
            self.assertEqual(specs, self.plan(case._replace(key_mask=True, batch=1, length=4096))[1])

    def test_a_full_mask_makes_two_classes_of_length(self):
        for example in (64, 70):
            fits = self.plan(Case(example, key_mask=True, mask=True))[0].function([], guarded=True)
            for batch, length in ((1, 1), (1, 8), (3, 9), (5, 512)):
                expected = (length % 8 == 0) == (example % 8 == 0)
                self.assertEqual(fits(batch, length, batch * length) is not None, expected)
