"""Each family against its stock model: outputs and every gradient."""

import torch
from torch import nn

from fusedlayers import trace, use_backend
from fusedlayers_torch.hf.gte_remote import rotary_tables
from tests.huggingface.support import (
    FAMILIES,
    FUSED,
    WIDTH,
    HuggingFaceTest,
    assert_matches,
    model_inputs,
    model_results,
    stock_model,
    zeroed_at_padding,
)
from tests.pytorch.support import DEVICE, patched, randomized
from tests.support.environment import DTYPES, for_each

HALF = DTYPES[-1]
TEXT_FAMILIES = [family for family in FAMILIES if family != "ViT"]
each_family = for_each(**{family: family for family in FAMILIES})


class FamilyTest(HuggingFaceTest):
    @each_family
    def test_padded(self, family):
        self.assert_model_matches(stock_model(family), model_inputs(family))

    @for_each(**{family: family for family in TEXT_FAMILIES})
    def test_skip_padding(self, family):
        self.assert_skips_padding(stock_model(family, dtype=HALF), model_inputs(family, "holes"), HALF)

    @for_each(Bert="Bert", Gte="Gte")
    def test_skip_padding_in_inference(self, family):
        stock = stock_model(family, dtype=HALF, layers=3, dropout=0.3).eval()
        with torch.no_grad():
            self.assert_skips_padding(stock, model_inputs(family, "left"), HALF, expected=FUSED * 3)

    @for_each(Bert="Bert", ViT="ViT", Gte="Gte")
    def test_without_a_mask(self, family):
        self.assert_model_matches(stock_model(family, dtype=HALF), model_inputs(family, "", HALF), HALF)

    @each_family
    def test_portable(self, family):
        stock, inputs = stock_model(family).double(), model_inputs(family, "holes", "float64")
        exact = model_results(stock, inputs, zeroed_at_padding)
        for skip_padding in (False, True):
            with trace() as calls:
                ours = model_results(patched(stock, skip_padding=skip_padding), inputs, zeroed_at_padding)
            self.assertEqual([call.backend for call in calls], ["portable"] * 4)
            torch.testing.assert_close(ours, exact, atol=1e-10, rtol=1e-10)

    @for_each(
        classifier=("Roberta", "ForSequenceClassification"),
        masked_lm=("DistilBert", "ForMaskedLM"),
        tagger=("Gte", "ForTokenClassification"),
        images=("ViT", "ForImageClassification"),
    )
    def test_task_head(self, case):
        family, head = case
        stock, inputs = stock_model(family, head, layers=1), model_inputs(family)
        self.assert_model_matches(stock, inputs, expected=FUSED)

    @for_each(tanh="gelu_new", torch_tanh="gelu_pytorch_tanh", silu="silu", swish="swish", relu="relu")
    def test_activation(self, name):
        with torch.no_grad():
            self.assert_model_matches(stock_model(layers=1, hidden_act=name), model_inputs(), expected=FUSED)

    def test_vit_without_qkv_bias(self):
        stock = stock_model("ViT", layers=1, qkv_bias=False)
        self.assert_model_matches(stock, model_inputs("ViT"), expected=FUSED)

    def test_gte_with_rms_norm_and_given_positions(self):
        stock = stock_model("Gte", layers=1)
        for name in ("post_attention_layernorm", "post_mlp_layernorm"):
            setattr(stock.layers[0], name, nn.RMSNorm(WIDTH, 1e-6, device=DEVICE))
        inputs = model_inputs("Gte", "left")
        inputs["position_ids"] = 2 * inputs["attention_mask"].cumsum(1)
        self.assert_skips_padding(randomized(stock), inputs, expected=FUSED)

    def test_autocast(self):
        stock, inputs = stock_model(), model_inputs()

        def read(model):
            def call(**inputs):
                with torch.autocast(DEVICE, getattr(torch, HALF), enabled=model.dtype == torch.float32):
                    return zeroed_at_padding(model)(**inputs)

            return call

        self.assert_model_matches(stock, inputs, HALF, patched(stock, skip_padding=True), read=read)

    def test_chunked_feed_forward_takes_packed_rows(self):
        for family in ("Bert", "DistilBert"):
            stock = stock_model(family, chunk_size_feed_forward=13)
            inputs = model_inputs(family)
            self.assertTrue(inputs["attention_mask"].sum() % 13)
            with use_backend("portable"):
                ours = model_results(patched(stock, skip_padding=True), inputs)
            assert_matches(ours, stock, inputs, "float32", zeroed_at_padding)

    def test_ntk_tables_for_remote_gte_equal_the_native_class(self):
        theta, factor, head_size = 20000.0, 8.0, WIDTH // 2
        rope = {"rope_type": "linear", "rope_theta": theta * factor, "factor": factor ** (2 / head_size)}
        native = stock_model("Gte", rope_parameters=rope).rotary_emb
        positions = torch.arange(100, device=DEVICE)[None]
        expected = native(torch.zeros(1, device=DEVICE), positions)
        ours = rotary_tables(positions, head_size, theta, factor)
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)  # angles up to 100, in fp32

    def test_position_ids_without_a_mask(self):
        """Newer versions read restarting positions as several sequences in a row."""
        inputs = model_inputs(padding="") | {"position_ids": torch.arange(13, device=DEVICE)[None] % 7}
        self.assert_model_matches(stock_model(layers=1), inputs, expected=FUSED)
