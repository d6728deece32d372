"""The launchers that find, move and embed tokens, against torch's own ops."""

import itertools
import unittest
from typing import NamedTuple

import torch
from torch.nn import functional

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import ROW_TILE, Dropout, Rows
from fusedlayers.backends.protocols.norm import NormWeights
from fusedlayers.backends.protocols.tokens import Lookup
from fusedlayers.backends.triton import backend as kernels
from fusedlayers.backends.triton.tokens.sorting import sort_rows
from fusedlayers.runtime.planner import Slot
from fusedlayers_torch.host import DTYPES as KNOWN_DTYPES
from fusedlayers_torch.host import host_for
from tests.pytorch.support import DEVICE, poisoned_buffers, random_tensor
from tests.support.accuracy import assert_accurate
from tests.support.bounds import checked_addresses
from tests.support.environment import DTYPES, for_each, for_each_dtype, needs_gpu
from tests.support.execute import execute

EPS = 1e-5
NAN = float("nan")


def run(program, *inputs, strided=()):
    """The results of `program(plan, *slots)`, with poisoned buffers and checked addresses."""
    host = host_for(inputs[0].device)
    with poisoned_buffers(), checked_addresses():
        return execute(host, lambda plan, slots: program(plan, *slots), inputs, strided)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def random_integers(end, *shape, seed=0):
    return torch.randint(end, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def real_tokens(batch, length):
    """A mask with holes, whose second and last sequences are empty."""
    real = random_integers(4, batch, length) > 0
    real[1] = real[-1] = False
    return real


def origins_of(real):
    found = real.flatten().nonzero()[:, 0].int()
    return functional.pad(found, (0, real.numel() - len(found)), value=-1)


def rows_in_use(real):
    return min(-(-int(real.sum()) // ROW_TILE) * ROW_TILE, real.numel())


class IndexTest(unittest.TestCase):
    def check(self, mask, real, marks_real, biased=0):
        found = run(lambda plan, mask: kernels.index_tokens(plan, mask, -1e4, marks_real), mask)
        expected = (
            functional.pad(real.sum(1).cumsum(0), (1, 0)),
            origins_of(real),
            torch.where(real, real.flatten().cumsum(0).view_as(real) - 1, -1),
            int32(rows_in_use(real), int(real.sum()), biased),
        )
        for ours, truth in zip(found, expected, strict=True):
            torch.testing.assert_close(ours, truth.int())

    @for_each(**{name: name for name in (*DTYPES, "int32", "int64", "bool")})
    def test_a_mask_that_marks_real_tokens(self, dtype):
        real = real_tokens(5, 301)
        self.check((real * (1 + random_integers(3, 5, 301))).to(KNOWN_DTYPES[dtype]), real, True)

    def test_a_boolean_mask_of_padding(self):
        for real in (real_tokens(5, 7), real_tokens(2, 3) & False, real_tokens(5, 301) | True):
            self.check(~real, real, False)

    @for_each_dtype
    def test_an_additive_mask(self, dtype):
        real = real_tokens(5, 301)
        real[0, 0] = True
        mask = torch.where(real, 0.0, -2e4).to(KNOWN_DTYPES[dtype])
        self.check(mask, real, False)
        mask[0, 0] = -1
        self.check(mask, real, False, biased=1)


class MoveTest(unittest.TestCase):
    @for_each_dtype
    def test_packing_and_unpacking(self, dtype):
        real, x = real_tokens(5, 9), random_tensor(5, 9, 300, dtype=dtype)
        count = int(real.sum())
        for sequence_first, live in itertools.product((False, True), (None, int32(count + 2))):

            def program(plan, x, mask, live, sequence_first=sequence_first):
                index = kernels.index_tokens(plan, mask, 0.0, True)
                rows = Rows(count + 5, True, live=live)
                sequences = Sequences(5, 9, rows, sequence_first, index.cu_seqlens, index.origins)
                packed = kernels.pack_tokens(plan, x, sequences)
                return packed, kernels.unpack_tokens(plan, packed, sequences, index.token_rows)

            with self.subTest(sequence_first=sequence_first, live=live):
                source = x.transpose(0, 1).contiguous() if sequence_first else x
                packed, padded = run(program, source, real, live)
                expected = functional.pad(x[real], (0, 0, 0, 5))
                if live is not None:
                    expected[count + 2 :] = NAN  # not written
                torch.testing.assert_close(packed, expected, rtol=0, atol=0, equal_nan=True)
                padded = padded.transpose(0, 1) if sequence_first else padded
                self.assertTrue(torch.equal(padded, x * real[..., None]))


class SortTest(unittest.TestCase):
    def check(self, entries, size, live):
        def program(plan, entries, live):
            table = Slot(0, (size, 1), plan.float32)
            return sort_rows(plan, Rows(entries.shape[1], live=live), entries, [table])

        order, starts = run(program, entries[None].int(), int32(live))
        values, expected = entries[:live].sort(stable=True)
        torch.testing.assert_close(order[0, :live], expected.int())
        bounds = torch.arange(size + 1, device=DEVICE)
        torch.testing.assert_close(starts[0], torch.searchsorted(values, bounds).int())

    def test_several_chunks(self):
        self.check(random_integers(201, 2400) - 1, 200, 2176)

    def test_one_entry_fills_a_chunk(self):
        self.check(random_integers(1, 1030), 2, 1030)

    @needs_gpu
    @for_each(most_rows=(250_000, 2**18), wide_keys=(3_000_000, 20_000))
    def test_large(self, sizes):
        self.check(random_integers(*sizes), *sizes)


class Case(NamedTuple):
    batch: int = 4
    length: int = 23
    width: int = 40
    sizes: tuple[int, ...] = (33, 25, 2)  # words, positions and token types
    packed: bool = True
    live: bool = False
    rms: bool = False
    affine: bool = True
    rate: float = 0.0
    learned: tuple[bool, ...] = (True, True, True)


class Embedding:
    """One case's tensors. Words repeat and entry 1 is frozen; every token has type 0."""

    def __init__(self, case, dtype):
        self.case, self.dtype = case, dtype
        grid = (case.batch, case.length)
        self.real = real_tokens(*grid) | (not case.packed)
        self.count = int(self.real.sum())
        self.total = self.real.numel() if case.live or not case.packed else self.count + 3
        self.tables = [random_tensor(size, case.width, dtype=dtype, seed=size) for size in case.sizes]
        weight, bias = (random_tensor(case.width, dtype=dtype, seed=seed) for seed in (4, 5))
        self.weight = 1 + weight / 8 if case.affine else None
        self.bias = bias if case.affine and not case.rms else None
        draw = random_integers(20, *grid, seed=1)
        words = torch.where(draw < 4, draw, random_integers(case.sizes[0], *grid, seed=2))
        words[0, :3] = case.sizes[0] - 1
        self.ids = [words.t().contiguous().t(), None, int32(*[0] * (case.length + 2))[None]]
        self.upstream = random_tensor(self.total, case.width, dtype="bfloat16").to(KNOWN_DTYPES[dtype])
        self.upstream[self.count :] = NAN

    def ours(self, site=3):
        case = self.case

        def program(plan, upstream, weight, bias, seed, origins, live, *rest):
            ids, tables = rest[:3], rest[3:]
            rows = Rows(self.total, case.packed, live=live)
            norm, dropout = NormWeights(weight, bias, EPS, case.rms), Dropout(case.rate, seed, site)
            lookups = [Lookup(*parts) for parts in zip(tables, ids, (1, -1, -1), strict=False)]
            out, copy = (plan.empty(upstream.shape, dtype) for dtype in (upstream.dtype, plan.float32))
            saved = {
                "entries": plan.empty((len(tables), self.total), plan.int32),
                "summed": plan.empty(upstream.shape, upstream.dtype),
                "stats": plan.empty((self.total, 2), plan.float32),
            }
            sequences = Sequences(case.batch, case.length, rows, origins=origins)
            kernels.embed_forward(plan, sequences, lookups, norm, dropout, out, second_out=copy, **saved)
            learned = [table if flag else None for table, flag in zip(tables, case.learned, strict=False)]
            grads, partials = kernels.embed_backward(
                plan, rows, upstream, norm, dropout, learned, case.affine, **saved
            )
            return out, copy, saved["entries"], partials, *grads

        seed = int32(12, 34) if case.rate else None
        origins = origins_of(self.real) if case.packed else None
        live = int32(rows_in_use(self.real)) if case.live else None
        inputs = (self.upstream, self.weight, self.bias, seed, origins, live, *self.ids, *self.tables)
        self.out, self.copy, self.entries, partials, *grads = run(program, *inputs, strided=(6, 7))
        found = {"out": self.out[: self.count]} | {f"table {index}": grad for index, grad in enumerate(grads)}
        if case.affine:
            sums = partials.double().sum(0).view(3, case.width)
            found |= {"weight": sums[0], "bias": None if case.rms else sums[1]}
            assert not sums[2].any()
        return {name: value.double().cpu().numpy() for name, value in found.items() if value is not None}

    def stock(self, dtype, kept):
        case = self.case
        tables = [table.to(dtype, copy=True) for table in self.tables]
        weight, bias = (x if x is None else x.to(dtype, copy=True) for x in (self.weight, self.bias))
        leaves = {f"table {index}": table for index, table in enumerate(tables) if case.learned[index]}
        leaves |= {name: x for name, x in (("weight", weight), ("bias", bias)) if x is not None}
        for leaf in leaves.values():
            leaf.requires_grad_()
        x = 0
        for table, ids, frozen in zip(tables, self.ids, (1, None, None), strict=False):
            ids = torch.arange(case.length, device=DEVICE) if ids is None else ids[:, : case.length]
            x = x + functional.embedding(ids.expand_as(self.real)[self.real], table, frozen)
        if case.rms:
            x = functional.rms_norm(x, (case.width,), weight, EPS)
        else:
            x = functional.layer_norm(x, (case.width,), weight, bias, EPS)
        out = x * kept / (1 - case.rate)
        grads = torch.autograd.grad(out, list(leaves.values()), self.upstream[: self.count].to(dtype))
        found = {"out": out} | dict(zip(leaves, grads, strict=True))
        return {name: value.detach().double().cpu().numpy() for name, value in found.items()}


class EmbeddingTest(unittest.TestCase):
    def check(self, embedding):
        ours, dtype = embedding.ours(), KNOWN_DTYPES[embedding.dtype]
        kept = embedding.copy[: embedding.count] != 0 if embedding.case.rate else 1
        stock, exact = (embedding.stock(kind, kept) for kind in (dtype, torch.float64))
        assert_accurate(ours, stock, exact, embedding.dtype)
        used = rows_in_use(embedding.real) if embedding.case.live else embedding.total
        self.assertTrue(torch.equal(embedding.out[:used], embedding.copy[:used].to(dtype)))  # so no NaN
        self.assertTrue(embedding.out[used:].isnan().all())
        self.assertTrue((embedding.entries[:, embedding.count : used] == -1).all())
        if "table 0" in ours:
            self.assertFalse(ours["table 0"][1].any())
        return ours

    @for_each_dtype
    def test_packed_rows(self, dtype):
        self.check(Embedding(Case(), dtype))

    @for_each_dtype
    def test_a_dense_batch_with_rms_norm(self, dtype):
        self.check(Embedding(Case(3, 7, sizes=(33, 7), packed=False, rms=True), dtype))

    def test_live_rows(self):
        self.check(Embedding(Case(12, 13, sizes=(17, 13, 2), live=True), "float32"))

    def test_a_large_table_and_a_bare_norm(self):
        self.check(Embedding(Case(width=8, sizes=(2051,), affine=False), "float32"))

    def test_several_column_slices(self):
        self.check(Embedding(Case(20, 2, 260, sizes=(16, 2)), "float32"))

    @for_each(one=(False, True, False), none=(False, False, False))
    def test_learned_tables(self, learned):
        self.check(Embedding(Case(length=9, learned=learned), "float32"))

    def test_given_positions(self):
        embedding = Embedding(Case(learned=(False, True, False)), "float32")
        embedding.ids[1] = random_integers(25, 4, 50, seed=3).int()[:, ::2]
        self.check(embedding)

    @for_each_dtype
    def test_dropout_has_one_mask_for_each_site(self, dtype):
        embedding = Embedding(Case(packed=False, rate=0.25, learned=(False, False, True)), dtype)
        self.check(embedding)
        dropped = embedding.copy == 0
        self.assertAlmostEqual(dropped.float().mean().item(), 0.25, delta=0.03)
        embedding.ours(site=4)
        self.assertAlmostEqual((dropped & (embedding.copy == 0)).float().mean().item(), 0.25**2, delta=0.03)

    def test_no_real_token(self):
        embedding = Embedding(Case(2, 5, sizes=(3, 5), live=True), "float32")
        embedding.real[:], embedding.count = False, 0
        self.assertFalse(any(values.any() for values in embedding.ours().values()))

    @for_each(layer_norm=False, rms_norm=True)
    def test_ids_out_of_range_make_only_their_rows_nan(self, rms):
        embedding = Embedding(Case(2, 6, sizes=(5, 5), packed=False, rms=rms), "float32")
        embedding.ids[0][0, :3] = torch.tensor([-1, 5, 2**32 + 2])
        ours = embedding.ours()
        bad = torch.zeros_like(embedding.out, dtype=torch.bool)
        bad[[0, 1, 2, 5, 11]] = True  # the last position is past its table too
        self.assertTrue(torch.equal(embedding.out.isnan(), bad))
        self.assertEqual(embedding.entries[0, :3].tolist(), [-1] * 3)
        self.assertEqual(embedding.entries[1].tolist(), [0, 1, 2, 3, 4, -1] * 2)
        self.assertFalse(torch.from_numpy(ours["table 1"][3:]).isnan().any())

    @needs_gpu
    @for_each_dtype
    def test_real_sizes_are_accurate_and_repeat(self, dtype):
        for case in (
            Case(32, 512, 768, (30522, 512, 2), packed=False, rate=0.1),
            Case(18, 128, 768, (30522, 512, 2), live=True),
            Case(16, 500, 320, (33, 1026)),
            Case(8, 256, 384, (250002, 514, 1)),
        ):
            with self.subTest(case=case):
                embedding = Embedding(case, dtype)
                first, second = self.check(embedding), embedding.ours()
                self.assertTrue(all((first[name] == second[name]).all() for name in first))
