"""Kernels touch the right memory: beyond 2**31 elements, at awkward edges, and never what is unwritten."""

import os
import shutil
import subprocess
import sys

import numpy as np
import torch

from fusedlayers import BackendError, dispatch, trace, use_backend
from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import Rows
from fusedlayers.ops.op import MAX_ROWS, MAX_WIDTH
from fusedlayers_torch.host import host_for
from tests.pytorch.awkward_shapes import DTYPE, RUNS
from tests.pytorch.far_end import TAIL, FarEnd, randn
from tests.pytorch.models import RotaryGatedLayer
from tests.pytorch.support import DEVICE, SMALL, TorchTest, patched, poisoned_buffers, stock_layer
from tests.support.cases import LayerCase, separate_buffers
from tests.support.environment import ON_GPU, ROOT, for_each, needs_gpu
from tests.support.execute import execute
from tests.support.seeds import shifted
from tests.support.thorough import on_gpu_or_thorough


def sized(case):
    return case if ON_GPU else case._replace(batch=TAIL + 1, length=5, heads=1, head_size=16, ffn=16)


def last_column_padded(case):
    return (torch.arange(case.length, device=DEVICE) == case.length - 1).repeat(case.batch, 1)


@on_gpu_or_thorough
class FarEndTest(FarEnd):
    """On a GPU the last sequences of a huge batch lie past 2**31 elements. Elsewhere the batch is tiny."""

    def assert_tail_is_as_on_its_own(self, fused, case, **masks):
        """Only the tail has an upstream gradient, so the parameters' gradients must agree as well."""
        axis = 0 if case.batch_first else 1
        leading = (case.batch, case.length) if case.batch_first else (case.length, case.batch)
        inputs = {"src": randn(*leading, case.width).requires_grad_(), **masks}

        def tail(name, tensor):
            count = TAIL * (case.heads if name == "src_mask" else 1)
            return tensor.narrow(axis if name == "src" else 0, -count, count)

        upstream = torch.randn_like(tail("src", inputs["src"]))

        def at_the_tail(given):
            learned = {name: value for name, value in given.items() if value.requires_grad}
            with self.on_triton():
                with torch.no_grad():
                    found = {"inference": tail("src", fused(**given)).clone()}
                out = tail("src", fused(**given))
            leaves = learned | dict(fused.named_parameters())
            for name, grad in zip(
                leaves, torch.autograd.grad(out, [*leaves.values()], upstream), strict=True
            ):
                found[name] = tail(name, grad).clone() if name in learned else grad
            return found | {"training": out.detach().clone()}

        alone = {
            name: tail(name, value).detach().contiguous().requires_grad_(value.requires_grad)
            for name, value in inputs.items()
        }
        large = at_the_tail(inputs)
        for name, small in at_the_tail(alone).items():
            self.assert_same_but_for_rounding(large[name], small, name)

    @for_each(batch_first=True, sequence_first=False)
    def test_attention_norms_and_products(self, batch_first):
        case = sized(LayerCase(2**16 + 8, 128, 4, 64, 256, batch_first=batch_first))
        self.require(70, (case.batch - TAIL) * case.length * case.width)
        self.assert_tail_is_as_on_its_own(patched(stock_layer(case, DTYPE)), case)

    def test_packed_rows_rotary_positions_and_a_gated_activation(self):
        case = sized(LayerCase(4200, 128, 24, 64, 4096))
        self.require(60, (case.batch - TAIL) * (case.length - 1) * min(3 * case.width, case.ffn))
        fused = RotaryGatedLayer.of(case, DTYPE, skip_padding=True)
        self.assert_tail_is_as_on_its_own(fused, case, src_key_padding_mask=last_column_padded(case))

    def test_a_learned_mask(self):
        case = sized(LayerCase(520, 1024, 4, 64, 256))
        self.require(25, (case.batch - TAIL) * case.heads * case.length**2)
        mask = randn(case.batch * case.heads, case.length, case.length).requires_grad_()
        self.assert_tail_is_as_on_its_own(patched(stock_layer(case, DTYPE)), case, src_mask=mask)

    def test_packing_and_unpacking(self):
        case = sized(LayerCase(4200, 128, 64, 64))
        self.require(40, (case.batch - TAIL) * (case.length - 1) * case.width)
        x, kernels = randn(case.batch, case.length, case.width), dispatch.load_backend("triton")

        def program(plan, slots):
            index = kernels.index_tokens(plan, slots[1], -1e4, False)
            rows = Rows(case.batch * case.length, True, None, index.counts)
            sequences = Sequences(case.batch, case.length, rows, False, index.cu_seqlens, index.origins, True)
            packed = kernels.pack_tokens(plan, slots[0], sequences)
            return packed, kernels.unpack_tokens(plan, packed, sequences, index.token_rows)

        rows, out = execute(host_for(x.device), program, [x, last_column_padded(case)])
        self.assertTrue(torch.equal(rows[: case.batch * (case.length - 1)][1 - case.length :], x[-1, :-1]))
        self.assertTrue(torch.equal(out[-TAIL:, :-1], x[-TAIL:, :-1]))
        self.assertFalse(out[:, -1].any())

    def test_joining_weights(self):
        width = MAX_WIDTH if ON_GPU else 5
        self.require(20, (3 * width - TAIL) * width)
        weights = [randn(width, width) for _ in range(3)]

        def program(plan, slots):
            return dispatch.load_backend("triton").join_parts(plan, slots, [], 0, slots[0].dtype)

        joined, *_ = execute(host_for(weights[0].device), program, weights)
        for part, weight in zip(joined.chunk(3), weights, strict=True):
            self.assertTrue(torch.equal(part[-TAIL:], weight[-TAIL:]))


class LimitTest(TorchTest):
    @for_each(padded=False, packed=True)
    def test_too_many_tokens_are_refused_before_anything_is_allocated(self, skip_padding):
        leading = (MAX_ROWS // 1024 + 1, 1024)
        src = torch.zeros((), device=DEVICE).expand(*leading, SMALL.width)  # 128 GiB, were it copied
        padding = torch.tensor(False, device=DEVICE).expand(leading)
        with use_backend("triton"), self.assertRaisesRegex(BackendError, f"more than {MAX_ROWS} tokens"):
            patched(stock_layer(), skip_padding=skip_padding)(src, None, padding)

    def test_too_wide_a_layer_is_refused_or_runs_portable(self):
        stock, width = stock_layer(), MAX_WIDTH + 1
        stock.self_attn = stock.norm1 = torch.nn.Identity()  # attention this wide would take 16 GiB
        stock._sa_block = lambda x, *_, **__: x
        stock.linear1, stock.linear2 = torch.nn.Linear(width, 2), torch.nn.Linear(2, width)
        stock.norm2 = torch.nn.LayerNorm(width)
        fused, src = patched(stock.to(DEVICE)), torch.randn(1, 2, width, device=DEVICE)
        with use_backend("triton"), self.assertRaisesRegex(BackendError, f"width is above {MAX_WIDTH}"):
            fused(src)
        with use_backend("triton", "auto"), trace() as calls:
            torch.testing.assert_close(fused(src), stock.norm2(2 * src + stock._ff_block(2 * src)))
        self.assertEqual([call.backend for call in calls], ["portable"] * 2)


class AwkwardShapeTest(TorchTest):
    @for_each(**RUNS)
    def test_nan_in_fresh_buffers_leaves_no_trace(self, run):
        with self.on_triton():
            torch.manual_seed(shifted(0))
            with poisoned_buffers(), separate_buffers():
                poisoned = run()
            torch.manual_seed(shifted(0))
            np.testing.assert_equal(poisoned, run())
        self.assertTrue(all(np.isfinite(values).all() for found in poisoned for values in found.values()))

    @needs_gpu
    def test_under_memcheck(self):
        toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
        if tool is None:
            self.skipTest("compute-sanitizer is not installed")
        options = ("--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1")
        result = subprocess.run(
            [tool, *options, sys.executable, "-m", "tests.pytorch.awkward_shapes"],
            cwd=ROOT,
            env=os.environ
            | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has its own bounds
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        for line in (*(f"ran {name}" for name in RUNS), "ERROR SUMMARY: 0 errors"):
            self.assertIn(line, result.stdout + result.stderr)
