"""A text model's lookups, norm and dropout run in its stack's plan."""

from unittest import mock

import torch

from fusedlayers.ops import program
from tests.huggingface.support import FUSED, VOCABULARY, HuggingFaceTest, model_inputs, stock_model
from tests.pytorch.support import DEVICE, patched
from tests.support.environment import for_each

TEXT_FAMILIES = {family: family for family in ("Bert", "Roberta", "XLMRoberta", "DistilBert")}


def counting(length=13, first=0, rows=3):
    return torch.arange(first, first + length, device=DEVICE).repeat(rows, 1)


class EmbeddingTest(HuggingFaceTest):
    @for_each(**TEXT_FAMILIES)
    def test_no_stock_lookup_runs_and_no_length_makes_a_plan(self, family):
        fused = patched(stock_model(family, layers=1), skip_padding=True)
        with self.on_triton(FUSED * 2), mock.patch("torch.nn.functional.embedding") as lookup:
            fused(**model_inputs())[0].sum().backward()
            with mock.patch.object(program, "Recording") as recording:
                fused(**model_inputs(batch=2, length=30))[0].sum().backward()
        self.assertEqual((lookup.call_count, recording.call_count), (0, 0))

    @for_each(
        types={"token_type_ids": counting() % 2},
        positions={"position_ids": counting(first=5).flip(1)},
        shared_positions={"position_ids": counting(first=5, rows=1)},
        padding_ids_that_are_visible={"input_ids": counting() % 3},
        int32={"input_ids": counting().int()},
    )
    def test_given(self, extra):
        for family in ("Bert", "Roberta"):
            self.assert_skips_padding(stock_model(family, layers=1), model_inputs() | extra, expected=FUSED)

    def test_frozen_tables(self):
        stock = stock_model(layers=1)
        stock.embeddings.word_embeddings.requires_grad_(False)
        self.assert_skips_padding(stock, model_inputs(), expected=FUSED)
        stock.embeddings.requires_grad_(False)
        self.assert_skips_padding(stock, model_inputs(), expected=FUSED)

    def test_a_table_that_grew_after_a_call(self):
        stock, inputs = stock_model(layers=1), model_inputs()
        fused = patched(stock, skip_padding=True)
        self.assert_skips_padding(stock, inputs, fused=fused, expected=FUSED)
        for model in (stock, fused):
            model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
        fused.load_state_dict(stock.state_dict())
        inputs["input_ids"][0, 0] = VOCABULARY + 4
        self.assert_skips_padding(stock, inputs, fused=fused, expected=FUSED)

    def test_an_id_out_of_range_spoils_only_its_sequence(self):
        stock, inputs = stock_model(layers=1), model_inputs()
        expected = stock(**inputs)[0]
        inputs["input_ids"][1, 0] = VOCABULARY
        with self.on_triton(FUSED):
            out = patched(stock, skip_padding=True)(**inputs)[0]
        self.assertTrue(out[1, 0].isnan().all())
        torch.testing.assert_close(out[0], expected[0], atol=2e-5, rtol=0)

    def test_a_text_longer_than_the_positions_is_refused(self):
        fused = patched(stock_model(layers=1), skip_padding=True)
        with self.assertRaisesRegex(RuntimeError, r"128.*129"), self.on_triton():
            fused(**model_inputs(length=129))
