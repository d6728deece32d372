"""Patched transformers models against stock, through the NKI kernels, eagerly and compiled."""

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from tests.huggingface.support import model_inputs, stock_model
from tests.neuron.pytorch.support import FUSED, PORTABLE_ATTENTION, NeuronTest, on_cpu
from tests.pytorch.support import patched, randomized
from tests.support.environment import for_each

KERNELS_OF_A_LAYER = ["project_qkv", "attend", "project_context", "mlp"]


def tiny_model(family, dtype="float32", **settings):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 256}
    return stock_model(family, dtype=dtype, **sizes | settings).cpu()


def tokens(padding="right", length=128):
    return on_cpu(model_inputs(padding=padding, length=length))


def hidden_states(model, inputs):
    return model(**inputs).last_hidden_state


def zeroed_at_padding(model, inputs):
    return hidden_states(model, inputs) * inputs["attention_mask"][..., None]


each_family = for_each(Bert="Bert", Gte="Gte")


class ModelTest(NeuronTest):
    def assert_model_matches(self, stock, inputs, dtype="float32", cores=1, expected=FUSED, **options):
        calls = self.assert_matches_stock(
            stock, inputs, dtype, cores, expected * 2, read=hidden_states, **options
        )
        self.assertEqual([call.op for call in calls], ["attention", "mlp"] * 2)

    @each_family
    def test_fp32_on_one_core(self, family):
        self.assert_model_matches(tiny_model(family), tokens(length=256))

    @each_family
    def test_bf16_on_two_cores(self, family):
        self.assert_model_matches(tiny_model(family, "bfloat16"), tokens("left"), "bfloat16", 2)

    @each_family
    def test_another_length(self, family):
        self.assert_model_matches(tiny_model(family), tokens(length=50), expected=PORTABLE_ATTENTION)

    @for_each(fused=(128, FUSED), another_length=(50, PORTABLE_ATTENTION))
    def test_skip_padding(self, variant):
        stock, (length, expected) = tiny_model("Bert"), variant
        fused = patched(stock, skip_padding=True)
        self.assert_model_matches(
            stock, tokens("holes", length), expected=expected, fused=fused, read_stock=zeroed_at_padding
        )

    def test_a_finite_mask_that_hides_every_key_follows_stock(self):
        stock, inputs = tiny_model("Bert", attn_implementation="eager"), tokens("empty_sequence")
        with self.on_nki(FUSED * 2):
            ours = hidden_states(patched(stock), inputs)
        torch.testing.assert_close(ours, hidden_states(stock, inputs))

    def test_rotary_positions_that_differ_by_sequence(self):
        positions = torch.arange(128) * torch.tensor([[1], [2], [0]])
        self.assert_model_matches(tiny_model("Gte"), tokens() | {"position_ids": positions}, cores=2)

    def test_rms_norm(self):
        stock = tiny_model("Bert")
        for layer in stock.encoder.layer:
            layer.attention.output.LayerNorm, layer.output.LayerNorm = (
                nn.RMSNorm(128, 0.1),
                nn.RMSNorm(128, 0.1),
            )
        self.assert_model_matches(randomized(stock), tokens())

    @for_each(Bert=("Bert", False, 2), Gte=("Gte", True, 1))
    def test_compiles_to_one_graph_that_holds_the_kernels(self, variant):
        family, skip_padding, cores = variant
        launches = []

        def note_launches(graph, _):
            kernel = torch.ops.nki_stand_in.kernel.default
            launches.append([node.args[:2] for node in graph.graph.nodes if node.target is kernel])
            return graph

        stock, backend = tiny_model(family), aot_autograd(fw_compiler=note_launches)
        self.addCleanup(torch._dynamo.reset)
        fused = torch.compile(
            patched(stock, skip_padding=skip_padding), backend=backend, fullgraph=True, dynamic=False
        )
        read_stock = zeroed_at_padding if skip_padding else None
        self.assert_model_matches(stock, tokens(), cores=cores, fused=fused, read_stock=read_stock)
        self.assertEqual(launches, [[(kernel, cores) for kernel in KERNELS_OF_A_LAYER * 2]])
