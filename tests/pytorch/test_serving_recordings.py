"""What recording `GraphedEncoder`'s graphs does to other threads, to torch's state and to memory."""

import contextlib
import gc
import itertools
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from fusedlayers_torch import GraphedEncoder, patch_model
from tests.support.environment import for_each, needs_gpu

MIB = 2**20


def encoder(width=64, **options):
    layer = nn.TransformerEncoderLayer(
        width, width // 32, 4 * width, batch_first=True, device="cuda", dtype=torch.float16
    )
    model = nn.TransformerEncoder(layer, 2).eval()
    patch_model(model, skip_padding=True)
    return GraphedEncoder(model, **options)


def source(batch, length, width=64):
    """Drawn on the CPU: the GPU's generator is not available beside a recording."""
    return torch.randn(batch, length, width).half().cuda()


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@needs_gpu
class RecordingTest(unittest.TestCase):
    def assert_serves(self, served, src):
        with torch.no_grad():
            nothing_hidden = torch.zeros(src.shape[:2], dtype=torch.bool, device="cuda")
            expected = served.model(src, src_key_padding_mask=nothing_hidden)
        torch.testing.assert_close(served(src), expected, atol=2e-2, rtol=0)

    def test_other_threads_work_is_never_recorded(self):
        served = encoder(lengths=(32,), max_batch=40)
        pooled = [torch.cuda.Stream() for _ in range(32)]  # all that torch has
        streams = [torch.cuda.default_stream(), *pooled]
        counters = torch.zeros(len(streams), dtype=torch.int64, device="cuda").unbind()
        counters[0].add_(0)  # loads the kernel
        torch.cuda.synchronize()
        rounds = 0

        def count():
            for stream, counter in zip(streams, counters, strict=True):
                with torch.cuda.stream(stream):
                    counter.add_(1)

        def count_in_another_thread(module, arguments):
            nonlocal rounds
            if torch.cuda.is_current_stream_capturing():
                rounds += 1
                other.submit(count).result()

        served.model.register_forward_pre_hook(count_in_another_thread)
        with ThreadPoolExecutor(1) as other:
            for batch in 2 * [*range(40, 0, -1)]:
                served(source(batch, 32))
        torch.cuda.synchronize()
        self.assertEqual((rounds, torch.stack(counters).tolist()), (40, [40] * len(streams)))

    def test_two_encoders_record_and_replay_at_once(self):
        encoders, start = [encoder(lengths=(32,)) for _ in range(2)], threading.Barrier(2)
        sources = [source(batch, 32) for batch in range(8, 0, -1)]

        def work(served):
            with torch.cuda.stream(torch.cuda.Stream()):
                start.wait(60)
                return [[served(src) for _ in range(10)] for src in sources]

        torch.cuda.synchronize()
        with ThreadPoolExecutor(2) as threads:
            found = list(threads.map(work, encoders))
        torch.cuda.synchronize()
        for served, by_source in zip(encoders, found, strict=True):
            for src, results in zip(sources, by_source, strict=True):
                self.assert_serves(served, src)
                self.assertTrue(all(torch.equal(result, served(src)) for result in results))

    @for_each(
        waits=("waits", False), waits_later=("waits", True), hides_it=("hides", True), raises=("raises", True)
    )
    def test_all_is_usable_after_a_hook_that(self, case):
        fault, has_graphs = case
        served, stream = encoder(lengths=(32,)), torch.cuda.current_stream()
        if has_graphs:
            self.assert_serves(served, source(4, 32))

        def hook(module, arguments, out):
            if fault == "raises" and torch.cuda.is_current_stream_capturing():
                raise ValueError("from the hook")
            with contextlib.suppress(RuntimeError) if fault == "hides" else contextlib.nullcontext():
                out.sum().item()

        with served.model.register_forward_hook(hook):
            for _ in range(2):
                self.assertRaisesRegex(RuntimeError, "could not be recorded", served, source(2, 32))
        self.assertEqual(torch.cuda.current_stream(), stream)
        self.assertTrue(gc.isenabled())
        self.assertFalse(torch.equal(torch.rand(8, device="cuda"), torch.rand(8, device="cuda")))
        for batch in (2, 4):
            self.assert_serves(served, source(batch, 32))

        before = reserved()
        torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
        self.assertLessEqual(reserved(), before)  # an allocator that is still recording frees nothing

    @for_each(falling=(-1, 1.25), rising=(1, 2.25))
    def test_memory_is_about_the_largest_size_s_when_sizes_are(self, case):
        direction, multiple = case
        width, served = 768, encoder(768)
        sizes = sorted(itertools.product(range(1, 9), served.lengths), key=lambda size: size[0] * size[1])
        served(source(*sizes[-1], width))  # torch makes the stream's cuBLAS workspace, and keeps it
        served.reset()
        before = reserved()
        served(source(*sizes[-1], width))
        largest = reserved() - before
        served.reset()

        for size in 2 * sizes[::direction]:
            served(source(*size, width))
        inputs_and_outputs = 2 * sum(batch * length * width * 2 for batch, length in sizes)
        segments = 64 * MIB  # the allocator takes 20 MiB at a time
        self.assertLessEqual(reserved() - before, multiple * largest + 1.25 * inputs_and_outputs + segments)
        served.reset()
        self.assertLessEqual(torch.cuda.memory_reserved() - before, 2 * MIB)

    def test_a_new_encoder_reuses_the_stream_of_a_deleted_one(self):
        streams = set()

        def note(module, arguments):
            if torch.cuda.is_current_stream_capturing():
                streams.add(torch.cuda.current_stream().cuda_stream)

        for _ in range(3):
            gc.collect()
            served = encoder(lengths=(32,))
            served.model.register_forward_pre_hook(note)
            served(source(1, 32))
            del served
        self.assertEqual(len(streams), 1)
