"""A stack runs as a few plans, which serve every shape and keep no state between calls."""

import copy
import threading
from unittest import mock

import torch
from torch import nn

from fusedlayers import use_backend
from fusedlayers.ops import program
from fusedlayers.runtime.plan import Plan
from fusedlayers_torch import release_plans, warm_up
from tests.pytorch.memory import peak_and_leftover
from tests.pytorch.models import zeroing_padding
from tests.pytorch.support import (
    DEVICE,
    TorchTest,
    layer_inputs,
    patched,
    randomized,
    results,
    stock_encoder,
    stock_layer,
)
from tests.support.cases import LayerCase, fresh_plans
from tests.support.environment import for_each
from tests.support.seeds import shifted

CASE = LayerCase(3, 7, 1, 16, 16, padding="right")
MODES = {"training": torch.enable_grad, "inference": torch.no_grad}


def deep_encoder(layers, dropout=0.0):
    encoder = nn.TransformerEncoder(stock_layer(CASE, dropout=dropout), layers, enable_nested_tensor=False)
    return randomized(encoder).to(DEVICE)


def counted_runs():
    return mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run)


class PlanCountTest(TorchTest):
    @for_each(**MODES)
    def test_other_sizes_make_no_plan_in(self, mode):
        stock = stock_encoder(CASE)
        for fused, reference in (
            (patched(stock), stock),
            (patched(stock, skip_padding=True), zeroing_padding(stock)),
        ):
            with self.on_triton(), mode():
                results(fused, layer_inputs(CASE))
                for batch, length in ((2, 19), (5, 4)):
                    inputs = layer_inputs(CASE._replace(batch=batch, length=length, padding="holes"))
                    with mock.patch.object(program, "Recording") as recording:
                        ours = results(fused, inputs)
                    recording.assert_not_called()
                    with torch.enable_grad():  # keeps the stock stack off its fast path
                        expected = results(reference, inputs)
                    torch.testing.assert_close(
                        ours, {name: expected[name] for name in ours}, atol=1e-4, rtol=0
                    )

    @for_each(with_a_mask="right", without="")
    def test_inference_is_one_plan(self, padding):
        fused = patched(deep_encoder(5), skip_padding=True)
        with self.on_triton(["triton"] * 10), torch.no_grad(), counted_runs() as run:
            fused(**layer_inputs(CASE._replace(padding=padding)))
        self.assertEqual(run.call_count, 1)

    def test_late_layers_get_their_gradients_before_early_ones_run(self):
        """So that DDP reduces them meanwhile, and their activations are freed."""
        fused, ready = patched(deep_encoder(5), skip_padding=True), []
        with self.on_triton():
            out = fused(**layer_inputs(CASE))
        with counted_runs() as run:
            for layer in fused.layers:
                layer.linear1.weight.register_post_accumulate_grad_hook(
                    lambda _: ready.append(run.call_count)
                )
            out.sum().backward()
        self.assertEqual(ready, [1, 2, 2, 3, 3])

    def test_each_block_of_a_stack_has_masks_of_its_own(self):
        """With pre-norm and one constant branch, the result shows which layers kept each value."""
        stock = nn.TransformerEncoder(
            stock_layer(CASE._replace(norm_first=True), dropout=0.5), 2, enable_nested_tensor=False
        )
        for weight, layer in zip((0.5, 1.0), stock.layers, strict=True):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
            nn.init.constant_(layer.linear2.bias, weight)
            nn.init.constant_(layer.self_attn.out_proj.bias, 4 * weight)
        torch.manual_seed(shifted(0))
        for mode in MODES.values():
            with self.on_triton(), mode():
                out = patched(stock)(torch.zeros(2, 16, CASE.width, device=DEVICE))
            self.assertEqual(out.unique().tolist(), list(range(16)))

    def test_released_plans_are_made_again(self):
        fused, inputs = patched(stock_encoder(CASE), skip_padding=True), layer_inputs(CASE)
        with self.on_triton():
            expected, out = results(fused, inputs), fused(**inputs)
            release_plans()
            out.sum().backward()
            with mock.patch.object(program, "Recording", wraps=program.Recording) as recording:
                torch.testing.assert_close(results(fused, inputs), expected, atol=0, rtol=0)
        recording.assert_called()

    def test_the_cache_of_plans_is_bounded(self):
        with mock.patch.object(program, "CACHED_STEPS", 20), fresh_plans(), self.on_triton(), torch.no_grad():
            for ffn in range(8, 16):
                case = CASE._replace(batch=1, ffn=ffn)
                patched(stock_layer(case))(**layer_inputs(case))
            self.assertLessEqual(sum(kept.step_count for kept in program._cache.programs.values()), 20)


class SeveralCallsTest(TorchTest):
    def setUp(self):
        stock = stock_encoder(CASE)
        self.fused, self.stock = patched(stock, skip_padding=True), zeroing_padding(stock)
        self.batches = [layer_inputs(CASE._replace(length=length)) for length in (7, 4, 9)]

    def assert_same_gradients(self):
        found = [[parameter.grad for parameter in model.parameters()] for model in (self.fused, self.stock)]
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)

    def test_several_forwards_before_one_backward(self):
        with self.on_triton():
            for model in (self.fused, self.stock):
                first, second, third = (model(**batch).mean(1) for batch in self.batches)
                (first @ second.T + first @ third.T).softmax(1).trace().backward()
        self.assert_same_gradients()

    def test_accumulation_and_a_second_backward_through_one_graph(self):
        with self.on_triton():
            for model in (self.fused, self.stock):
                for batch in self.batches[:2]:
                    loss = model(**batch).sin().sum()
                    loss.backward(retain_graph=True)
                loss.backward()
        self.assert_same_gradients()

    def test_threads_with_batches_of_their_own(self):
        found = {}

        def work(index):
            found[index] = results(self.fused, self.batches[index])

        threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
        with self.on_triton(), fresh_plans():
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        expected = {index: results(self.stock, batch) for index, batch in enumerate(self.batches)}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    def test_no_tensor_is_kept_between_calls(self):
        with self.on_triton():
            results(self.fused, self.batches[0])  # BLAS allocates its workspace once
            with fresh_plans():
                self.assertEqual(peak_and_leftover(lambda: results(self.fused, self.batches[2]))[1], 0)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 2
        self.register_buffer("table", torch.arange(2))
        self.register_buffer("unset", None)
        self.register_buffer("resized", torch.ones(1))
        self.register_buffer("expanded", torch.arange(4).expand(2, 4))
        with torch.inference_mode():
            self.register_buffer("constant", torch.ones(1))

    def forward(self, x):
        self.length, self.unset = 5, x
        self.register_buffer("table", torch.arange(5), persistent=False)
        self.register_buffer("new", x)
        self.resized.resize_(3).zero_()
        self.expanded[0] += 1
        return x


class WarmUpTest(TorchTest):
    def test_it_restores_buffers_of_every_kind(self):
        model = nn.Sequential(patched(deep_encoder(1)), Stateful())
        table = model[1].table
        with self.on_triton():
            warm_up(model, layer_inputs(CASE)["src"])
        torch.testing.assert_close(model[1].state_dict(), Stateful().state_dict(), atol=0, rtol=0)
        self.assertIs(model[1].table, table)
        self.assertEqual((model[1].length, model[1].expanded.stride()), (2, (0, 1)))

    def test_a_lazy_batch_norm_has_seen_no_batch(self):
        model = nn.Sequential(patched(deep_encoder(1)), nn.LazyBatchNorm1d(device=DEVICE))
        with self.on_triton():
            warm_up(model, layer_inputs(CASE)["src"])
        fresh = nn.BatchNorm1d(CASE.length, device=DEVICE)
        torch.testing.assert_close(model[1].state_dict(), fresh.state_dict(), atol=0, rtol=0)
        self.assertFalse(model[1]._forward_pre_hooks)

    def test_it_plans_backward_too_and_changes_nothing(self):
        model = nn.Sequential(patched(deep_encoder(2, dropout=0.1)), nn.BatchNorm1d(CASE.length)).to(DEVICE)
        state, src = copy.deepcopy(model.state_dict()), layer_inputs(CASE)["src"]
        torch.manual_seed(shifted(0))
        expected = torch.rand(3, device=DEVICE)
        torch.manual_seed(shifted(0))
        with use_backend("triton"), fresh_plans():
            warm_up(model, src)
            self.assertTrue(torch.equal(torch.rand(3, device=DEVICE), expected))
            torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
            self.assertTrue(all(parameter.grad is None for parameter in model.parameters()))
            with mock.patch.object(program, "Recording") as recording:
                model(src).sum().backward()
        recording.assert_not_called()

    def test_it_refuses_what_is_not_a_module(self):
        self.assertRaisesRegex(TypeError, "model must be an nn.Module", warm_up, torch.relu)
