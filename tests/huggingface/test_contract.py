"""What patching must keep as it was, and what must run the original code."""

import contextlib
import copy
import inspect
import pickle
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn

from fusedlayers import trace, use_backend
from fusedlayers_torch import explain, patch_model, unpatch_model
from tests.huggingface.support import (
    FAMILIES,
    FUSED,
    ORIGINAL_ATTENTION,
    WIDTH,
    HuggingFaceTest,
    model_inputs,
    stock_model,
    zeroed_at_padding,
)
from tests.pytorch.support import patched, random_tensor
from tests.support.environment import for_each, needs_gpu


def saved_files(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


class PatchingTest(HuggingFaceTest):
    @contextlib.contextmanager
    def warning(self, pattern):
        """`assertWarns` touches every loaded module, which makes transformers import optional packages."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        self.assertRegex("\n".join(str(warning.message) for warning in caught), pattern)

    @for_each(**{family: family for family in FAMILIES})
    def test_round_trip_and_saved_files(self, family):
        model = stock_model(family)
        files, signature = saved_files(model), inspect.signature(model.forward)
        modules = [(module, type(module), set(vars(module))) for module in model.modules()]
        self.assertEqual(patch_model(model, skip_padding=True), 2)
        self.assertEqual(patch_model(model, skip_padding=True), 0)
        self.assertEqual(saved_files(model), files)
        self.assertEqual(inspect.signature(model.forward), signature)
        self.assertEqual(
            [type(m).__name__ for m in model.modules()], [entry[1].__name__ for entry in modules]
        )
        self.assertEqual(unpatch_model(model), 2)
        self.assertEqual([(module, type(module), set(vars(module))) for module in model.modules()], modules)

    def test_patching_again_changes_skip_padding(self):
        model, inputs = stock_model(), model_inputs()
        for skip_padding in (True, False):
            patch_model(model, skip_padding=skip_padding)
            self.assertEqual(bool((model(**inputs)[0][-1, -1] == 0).all()), skip_padding)

    @for_each(deepcopy=copy.deepcopy, pickle=lambda model: pickle.loads(pickle.dumps(model)))
    def test_copy(self, duplicate):
        stock = stock_model(layers=1)
        fused = duplicate(patched(stock, skip_padding=True))
        self.assert_skips_padding(stock, model_inputs(), fused=fused, expected=FUSED)

    def test_nothing_to_fuse_names_the_families(self):
        model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
        with self.warning("GPT2Model.*BERT, ViT and the others in fusedlayers_torch.hf.SUPPORTED"):
            self.assertEqual(patch_model(model), 0)

    def test_an_old_transformers_is_left_as_it_is(self):
        model = stock_model()
        classes = [type(module) for module in model.modules()]
        with (
            mock.patch("transformers.__version__", "4.57.6"),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            self.assertEqual(patch_model(model, skip_padding=True), 0)
        (warning,) = caught
        self.assertRegex(str(warning.message), "transformers 4.57.6 is not supported.*'transformers>=5.17'")
        self.assertEqual([type(module) for module in model.modules()], classes)

    def test_layers_without_their_model(self):
        stock = stock_model()
        fused = copy.deepcopy(stock)
        with self.warning("skip_padding has no effect on 2 layers"):
            patch_model(fused.encoder, skip_padding=True)
        self.assert_model_matches(stock, model_inputs(), fused=fused)

    @for_each(padded=False, packed=True)
    def test_no_square_mask_is_made(self, skip_padding):
        fused, inputs = patched(stock_model(), skip_padding=skip_padding), model_inputs()
        masks = []
        fused.encoder.register_forward_pre_hook(
            lambda _, __, kwargs: masks.append(kwargs["attention_mask"].shape), with_kwargs=True
        )
        fused(inputs["input_ids"], inputs["attention_mask"])
        self.assertEqual(masks, [(3, 1, 1, 13)])

    def test_hidden_states(self):
        stock, inputs = stock_model(), model_inputs()
        fused = patched(stock, skip_padding=True)

        def read(model):
            return lambda **inputs: torch.stack(model(**inputs, output_hidden_states=True).hidden_states[1:])

        def read_stock(model):
            return lambda **inputs: read(model)(**inputs) * inputs["attention_mask"][..., None]

        self.assert_model_matches(stock, inputs, fused=fused, read=read, read_stock=read_stock)
        self.assert_skips_padding(stock, inputs, fused=fused)  # the capture hooks are still there

    def test_a_hook_on_a_layer_sees_the_padded_batch(self):
        model, shapes = stock_model(), []
        model.encoder.layer[0].register_forward_hook(lambda _, __, out: shapes.append(out.shape))
        patch_model(model, skip_padding=True)
        model(**model_inputs())
        self.assertEqual(shapes, [(3, 13, WIDTH)])

    @for_each(padded=False, packed=True)
    def test_compile(self, skip_padding):
        stock = stock_model(head="ForTokenClassification", layers=1)
        fused = patched(stock, skip_padding=skip_padding)
        torch.compiler.reset()
        fused.compile(fullgraph=True, backend="aot_eager")
        self.assert_model_matches(stock, model_inputs(), fused=fused, expected=FUSED, read=zeroed_at_padding)

    def test_export(self):
        stock, inputs = stock_model().eval(), model_inputs()
        exported = torch.export.export(patched(stock, skip_padding=True), (), inputs)
        self.assertNotIn("fusedlayers.", exported.graph_module.code)
        inputs = model_inputs(padding="holes")
        torch.testing.assert_close(exported.module()(**inputs)[0], zeroed_at_padding(stock)(**inputs))

    @for_each(padded=False, packed=True)
    @needs_gpu
    def test_inference_never_synchronises(self, skip_padding):
        fused, inputs = patched(stock_model().eval(), skip_padding=skip_padding), model_inputs()
        with torch.no_grad(), self.on_triton(FUSED * 4):
            expected = fused(**inputs)[0]
            torch.cuda.set_sync_debug_mode("error")
            try:
                out = fused(**inputs)[0]
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.assertTrue(torch.equal(out, expected))

    @needs_gpu
    def test_a_graph_replays_with_other_lengths(self):
        fused, inputs = patched(stock_model().eval(), skip_padding=True), model_inputs()
        graph, others = torch.cuda.CUDAGraph(), model_inputs(padding="holes")
        with torch.no_grad(), self.on_triton(FUSED * 4):
            expected = fused(**others)[0]
            with torch.cuda.graph(graph):
                out = fused(**inputs)[0]
        for name, value in others.items():
            inputs[name].copy_(value)
        graph.replay()
        self.assertTrue(torch.equal(out, expected))


class MaskTest(HuggingFaceTest):
    @for_each(sdpa="sdpa", eager="eager")
    def test_a_wholly_padded_sequence(self, implementation):
        """Float64 treats such a row differently under a finite mask, so the reference is stock in fp32."""
        stock = stock_model(layers=1, attn_implementation=implementation)
        inputs = model_inputs(padding="empty_sequence")
        with self.on_triton(FUSED), torch.no_grad():
            torch.testing.assert_close(patched(stock)(**inputs)[0], stock(**inputs)[0])

    @for_each(boolean=lambda bias: bias > -0.5, additive=lambda bias: bias.requires_grad_())
    def test_full_mask(self, convert):
        inputs = model_inputs() | {"attention_mask": convert(random_tensor(3, 1, 13, 13))}
        stock = stock_model(layers=1)
        self.assert_model_matches(stock, inputs, fused=patched(stock, skip_padding=True), expected=FUSED)

    def test_a_key_only_4d_mask_is_packed(self):
        fused, inputs = patched(stock_model(layers=1), skip_padding=True), model_inputs()
        additive = (inputs["attention_mask"][:, None, None] - 1) * 1e4
        with self.on_triton(FUSED * 2), torch.no_grad():
            torch.testing.assert_close(fused(inputs["input_ids"], additive)[0], fused(**inputs)[0])

    @for_each(padded=False, packed=True)
    def test_a_mask_of_the_wrong_shape(self, skip_padding):
        fused, inputs = patched(stock_model(), skip_padding=skip_padding), model_inputs()
        with trace() as calls, self.assertRaisesRegex(ValueError, r"attention_mask .* \[3, 13\].*\[3, 12\]"):
            fused(inputs["input_ids"], inputs["attention_mask"][:, 1:])
        self.assertEqual(calls, [])

    def test_a_parameter_of_the_wrong_dtype(self):
        fused = patched(stock_model())
        fused.encoder.layer[0].output.dense.half()
        with trace() as calls, self.assertRaisesRegex(RuntimeError, r"output\.dense\.weight has dtype"):
            fused(**model_inputs())
        self.assertEqual(calls, [])


class OriginalCodeTest(HuggingFaceTest):
    def assert_explained(self, stock, inputs, backends, reason):
        self.assert_model_matches(stock, inputs, expected=backends)
        with use_backend("triton"), torch.no_grad():
            report = explain(patched(stock), **inputs)
        self.assertEqual([call.backend for call in report], backends)
        self.assertIn(reason, report[backends.index("portable")].reason)

    @for_each(Bert="Bert", DistilBert="DistilBert", ViT="ViT", Gte="Gte")
    def test_output_attentions(self, family):
        stock = stock_model(family, layers=1, attn_implementation="eager")
        fused, inputs = patched(stock), model_inputs(family)
        if family == "ViT":  # on a GPU the patched model's patch embedding rounds differently
            fused.embeddings = stock.embeddings
        with self.on_triton(ORIGINAL_ATTENTION + FUSED) as calls, torch.no_grad():
            ours = fused(**inputs, output_attentions=True)
            fused(**inputs)
        self.assertIn("output_attentions", calls[0].reason)
        self.assertTrue(
            torch.equal(ours.attentions[0], stock(**inputs, output_attentions=True).attentions[0])
        )

    def test_attentions_asked_for_by_the_config(self):
        stock = stock_model(layers=1, attn_implementation="eager", output_attentions=True)
        self.assert_explained(stock, model_inputs(), ORIGINAL_ATTENTION, "output_attentions")

    def test_decoder(self):
        stock = stock_model(layers=1, is_decoder=True, add_cross_attention=True)
        inputs = model_inputs() | {"encoder_hidden_states": random_tensor(3, 5, WIDTH)}
        self.assert_explained(stock, inputs, ["portable"] * 2, "decoder")

    def test_is_causal(self):
        inputs = model_inputs(padding="") | {"is_causal": True}
        self.assert_explained(stock_model(layers=1), inputs, ["portable"] * 2, "decoder")

    def test_unknown_mask_form(self):
        inputs = model_inputs() | {"attention_mask": random_tensor(3, 1, 13, 13) > 0}
        stock = stock_model(layers=1, attn_implementation="eager")
        self.assert_explained(stock, inputs, ORIGINAL_ATTENTION, "unknown mask form")

    def test_custom_attention(self):
        def mean_of_values(module, query, key, value, *args, **kwargs):
            return value.mean(2, keepdim=True).expand_as(value).transpose(1, 2), None

        transformers.AttentionInterface.register("mean_of_values", mean_of_values)
        stock = stock_model(layers=1, attn_implementation="mean_of_values")
        self.assert_explained(stock, model_inputs(), ORIGINAL_ATTENTION, "attn_implementation")

    @for_each(
        container=("attention.output", ORIGINAL_ATTENTION),
        projection=("attention.self.value", ORIGINAL_ATTENTION),
        activation=("intermediate.intermediate_act_fn", ["triton", "portable"]),
    )
    def test_hooked_child(self, case):
        path, backends = case
        stock = stock_model(layers=1)
        stock.encoder.layer[0].get_submodule(path).register_forward_hook(lambda _, __, out: 2 * out)
        self.assert_explained(stock, model_inputs(), backends, f"{path} has a hook")

    def test_replaced_child(self):
        stock = stock_model(layers=1)
        stock.encoder.layer[0].output.LayerNorm = nn.Identity()
        self.assert_explained(stock, model_inputs(), ["triton", "portable"], "Identity")

    def test_wrapped_attention_in_layers_patched_alone(self):
        class Doubled(nn.ModuleList):
            def forward(self, *args, **kwargs):
                return 2 * self[0](*args, **kwargs)[0], None

        stock = stock_model(layers=1)
        stock.encoder.layer[0].attention = Doubled([stock.encoder.layer[0].attention])
        fused = copy.deepcopy(stock)
        patch_model(fused.encoder)
        self.assert_model_matches(stock, model_inputs(), fused=fused, expected=["portable"] * 2)
        self.assert_explained(stock, model_inputs(), ORIGINAL_ATTENTION, "Doubled")

    def test_vit_heads_narrower_than_the_model(self):
        stock = stock_model("ViT", layers=1, head_dim=8)
        self.assert_model_matches(stock, model_inputs("ViT"), expected=FUSED)
