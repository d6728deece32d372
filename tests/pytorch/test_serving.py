"""`GraphedEncoder` around the stock stack. Without a GPU, the graph is a stand-in."""

import copy
import pickle
import threading

import torch
from torch import nn

from fusedlayers import use_backend
from fusedlayers_torch import GraphedEncoder
from tests.pytorch.graph_stand_in import counted_recordings
from tests.pytorch.support import DEVICE, SMALL, TorchTest, patched, random_tensor, stock_encoder
from tests.support.environment import ON_GPU, for_each, needs_gpu


def source(batch, length, seed=0):
    return random_tensor(batch, length, SMALL.width, seed=seed)


class ServingTest(TorchTest):
    def setUp(self):
        self.recordings = self.enterContext(counted_recordings())
        self.enterContext(use_backend("triton" if ON_GPU else "portable"))
        self.stock = stock_encoder()  # in training mode, off its fast path
        self.served = GraphedEncoder(patched(self.stock).eval(), lengths=(16, 8), max_batch=2)

    def assert_serves(self, *arguments, **keywords):
        found = self.served(*arguments, **keywords)
        torch.testing.assert_close(found, self.stock(*arguments, **keywords), atol=2e-5, rtol=0)
        self.assertFalse(found.requires_grad)

    def test_one_graph_serves_every_length_of_its_bucket(self):
        for length in (7, 8, 1, 16, 9, 3):
            self.assert_serves(source(2, length, length))
        self.assertEqual(self.recordings.call_count, 2)

    @for_each(boolean=torch.bool, additive=torch.float32)
    def test_the_callers_padding_is_kept_with_a_mask_that_is(self, dtype):
        for length in (6, 4):
            hidden = torch.arange(length, device=DEVICE) % torch.tensor([[3], [9]], device=DEVICE) == 1
            self.assert_serves(source(2, length), None, hidden if dtype == torch.bool else hidden * -2.5)
        self.assertEqual(self.recordings.call_count, 1)

    def test_the_sequence_first_layout(self):
        self.stock = stock_encoder(SMALL._replace(batch_first=False))
        self.served = GraphedEncoder(patched(self.stock).eval(), lengths=(8,))
        self.assert_serves(source(5, 2))
        self.assertEqual(self.recordings.call_count, 1)

    def test_a_result_outlives_the_next_call(self):
        first = self.served(source(1, 8))
        kept = first.clone()
        self.served(source(1, 8, seed=1))
        self.assertTrue(torch.equal(first, kept))

    def test_nan_in_one_call_does_not_reach_the_next(self):
        self.served(source(1, 8) * float("nan"))
        self.assert_serves(source(1, 5))

    def test_other_calls_go_to_the_model(self):
        self.assert_serves(source(3, 5))
        self.assert_serves(source(1, 17))
        self.assert_serves(source(1, 5)[0])
        self.assert_serves(source(1, 5), random_tensor(5, 5))
        self.assertEqual(self.recordings.call_count, 0)

    def test_weights_that_change_in_place_or_move_are_followed(self):
        self.assert_serves(source(1, 5))
        for model in (self.stock, self.served.model):
            model.layers[0].linear1.weight.data.mul_(0.5)
        self.assert_serves(source(1, 5))
        self.assertEqual(self.recordings.call_count, 1)
        for model in (self.stock, self.served.model):
            model.layers[1].linear2.bias = nn.Parameter(model.layers[1].linear2.bias * 3)
        self.assert_serves(source(1, 5))
        self.assertEqual(self.recordings.call_count, 2)

    def test_a_weight_that_changes_only_its_strides_is_followed(self):
        self.assert_serves(source(1, 5))
        for model in (self.stock, self.served.model):
            weight = model.layers[0].self_attn.out_proj.weight
            weight.data = weight.data.t()
        self.assert_serves(source(1, 5))
        self.assertEqual(self.recordings.call_count, 2)

    def test_weights_that_change_only_their_shapes_are_followed(self):
        self.assert_serves(source(1, 5))
        for model in (self.stock, self.served.model):
            up, down = model.layers[0].linear1, model.layers[0].linear2
            kept = up.out_features // 2
            up.weight.data, up.bias.data = up.weight.data[:kept], up.bias.data[:kept]
            down.weight.data = down.weight.data[:, :kept]
        self.assert_serves(source(1, 5))
        self.assertEqual(self.recordings.call_count, 2)

    def test_a_bias_that_is_removed_is_followed(self):
        self.assert_serves(source(1, 5))
        for model in (self.stock, self.served.model):
            model.layers[0].linear2.bias = None
        self.assert_serves(source(1, 5))
        self.assertEqual(self.recordings.call_count, 2)

    @for_each(falling=((4, 3, 2, 1), 4), rising=((1, 2, 3, 4), 7))
    def test_graphs_are_dropped_only_when_sizes_are(self, case):
        batches, recordings = case
        self.served = GraphedEncoder(self.served.model, lengths=(8,))
        for batch in 3 * batches:
            self.assert_serves(source(batch, 5))
        self.assertEqual(self.recordings.call_count, recordings)

    def test_a_pickle(self):
        self.assert_serves(source(1, 5))
        self.served = pickle.loads(pickle.dumps(self.served))
        self.assertEqual((self.served.lengths, self.served.max_batch), ([8, 16], 2))
        self.assert_serves(source(1, 5))

    def test_inference_mode_then_not_and_a_copy(self):
        with torch.inference_mode():
            self.served(source(1, 5))
        self.assert_serves(source(1, 6))
        self.served = copy.deepcopy(self.served)
        self.assert_serves(source(1, 7))

    def test_refusals(self):
        for error, message, arguments in (
            (TypeError, "model must be", {"model": print}),
            (TypeError, "model must take", {"model": nn.Linear(2, 2)}),
            (ValueError, "lengths", {"lengths": ()}),
            (ValueError, "lengths", {"lengths": 128}),
            (ValueError, "max_batch", {"max_batch": 0}),
        ):
            with self.subTest(arguments), self.assertRaisesRegex(error, f"^{message}"):
                GraphedEncoder(**{"model": self.stock} | arguments)
        self.assertRaisesRegex(RuntimeError, "training mode", GraphedEncoder(self.stock), source(1, 5))

    @needs_gpu
    def test_autocast_has_graphs_of_its_own(self):
        self.assert_serves(source(2, 8))
        for seed in (0, 1):
            with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
                found, expected = (model(source(2, 8, seed)) for model in (self.served, self.served.model))
            torch.testing.assert_close(found, expected, atol=3e-2, rtol=0)
        self.assertEqual(self.recordings.call_count, 2)

    @needs_gpu
    def test_threads_on_their_own_streams(self):
        sources = [source(2, 8 - index, index) for index in range(4)]
        expected, found = [self.served(src) for src in sources], [[] for _ in sources]
        torch.cuda.synchronize()

        def work(index):
            with torch.cuda.stream(torch.cuda.Stream()):
                found[index] += [self.served(sources[index]) for _ in range(30)]

        threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        torch.cuda.synchronize()
        for results, wanted in zip(found, expected, strict=True):
            self.assertEqual([torch.equal(result, wanted) for result in results], [True] * 30)
