"""Long runs repeat their bits, stop compiling, hold their memory and learn as the stock layer does.

Without a GPU they are short and tiny.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from fusedlayers.backends.triton import launch
from fusedlayers.ops.program import release_plans
from tests.pytorch.loss_curves import assert_follows_stock
from tests.pytorch.memory import peak_and_leftover
from tests.pytorch.support import (
    DEVICE,
    SMALL,
    TorchTest,
    layer_inputs,
    patched,
    randomized,
    stock_encoder,
    stock_layer,
)
from tests.support.cases import LayerCase
from tests.support.environment import ON_GPU, for_each, needs_gpu
from tests.support.seeds import rng, shifted
from tests.support.thorough import THOROUGH

DTYPE = "bfloat16" if ON_GPU else "float16"
CASE = LayerCase(32, 512, 4, 64, 1024) if ON_GPU else LayerCase(2, 12, 1, 16, 16)
PADDING_MODES = {"packed": True} | ({"padded": False} if ON_GPU or THOROUGH else {})


def training_step(layer, lengths):
    """On sequences of these lengths, and one more column of padding."""
    length = max(lengths) + 1
    src = torch.randn(len(lengths), length, CASE.width, dtype=getattr(torch, DTYPE), device=DEVICE)
    padding = torch.arange(length, device=DEVICE) >= torch.tensor(lengths, device=DEVICE)[:, None]
    torch.autograd.grad(layer(src.requires_grad_(), None, padding), [src, *layer.parameters()], src.detach())


@contextlib.contextmanager
def kernel_variants():
    """Collects each variant that is compiled, or in the interpreter each that would be."""
    variants, plan_launch = set(), launch.Kernel.launch

    def note(kernel, plan, programs, tensors, scalars, spec, *tilings, **named):
        variants.add((kernel, spec, *(slot and (slot.dtype, slot.aligned) for slot in tensors)))
        plan_launch(kernel, plan, programs, tensors, scalars, spec, *tilings, **named)

    release_plans()
    with mock.patch.object(launch.Kernel, "launch", note):
        yield variants


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(15, SMALL.width), nn.Linear(SMALL.width, 4)
        self.encoder = stock_encoder()

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.encoder(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        return SimpleNamespace(loss=nn.functional.cross_entropy(self.head(hidden).mT, labels))


class LongRunTest(TorchTest):
    @for_each(
        learned_masks=(CASE._replace(padding="bias", mask="float"), False),
        packed=(CASE._replace(padding="holes"), True),
    )
    def test_deterministic_mode_repeats_every_bit(self, variant):
        case, skip_padding = variant
        fused, inputs = (
            patched(stock_layer(case, DTYPE, 0.1), skip_padding=skip_padding),
            layer_inputs(case, DTYPE),
        )
        leaves = [leaf for leaf in (*inputs.values(), *fused.parameters()) if leaf.requires_grad]
        self.addCleanup(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)

        def step():
            torch.manual_seed(shifted(0))
            out = fused(**inputs)
            return out, *torch.autograd.grad(out, leaves, inputs["src"].detach().cos())

        with self.on_triton():
            first = step()
            for _ in range(100 if ON_GPU else 1):
                self.assertTrue(all(map(torch.equal, first, step())))

    @for_each(**PADDING_MODES)
    def test_changing_shapes_compile_nothing_and_keep_no_memory(self, skip_padding):
        fused = patched(stock_layer(CASE, DTYPE, 0.1), skip_padding=skip_padding)
        generator, largest = rng(0), [CASE.length - 1] * CASE.batch

        def changing_steps():
            for _ in range(500 if ON_GPU else 2):
                batch, length = generator.integers(1, (CASE.batch + 1, CASE.length))
                training_step(fused, generator.integers(1, length + 1, batch).tolist())

        with self.on_triton(), kernel_variants() as variants:
            for lengths in ([1], largest):  # the two ends take in every size class of the products
                training_step(fused, lengths)
            warmed_up = set(variants)
            most, _ = peak_and_leftover(lambda: training_step(fused, largest))
            with mock.patch.object(launch, "compile_kernel", wraps=launch.compile_kernel) as compile_kernel:
                peak, leftover = peak_and_leftover(changing_steps)
        self.assertEqual((variants - warmed_up, compile_kernel.call_count, leftover), (set(), 0, 0))
        self.assertLessEqual(peak, most)

    @for_each(**PADDING_MODES)
    def test_memory_is_linear_in_batch_and_length(self, skip_padding):
        fused = patched(stock_layer(CASE, DTYPE, 0.1), skip_padding=skip_padding)
        batch, length = (CASE.batch, CASE.length) if ON_GPU else (1, 12)

        def peak(batch, length):
            return peak_and_leftover(lambda: training_step(fused, [length - 1] * batch))[0]

        with self.on_triton():
            peak(batch, length)  # BLAS allocates its workspace once
            usual = peak(batch, length)
            # Ten times the tokens, and a tenth more for the column of padding and for rounded tiles.
            for larger in (peak(10 * batch, length), peak(batch, 10 * length)):
                self.assertTrue(3 * usual < larger < 11 * usual, f"{usual} bytes grew to {larger}")

    @needs_gpu
    def test_300_steps_in_bf16_follow_the_stock_loss_curve(self):
        assert_follows_stock(self, randomized(Tagger()).to(DEVICE), 2, 300, autocast=True)
