import torch

from fusedlayers import use_backend
from fusedlayers_torch import GraphedEncoder
from tests.huggingface.support import HuggingFaceTest, model_inputs, stock_model
from tests.pytorch.graph_stand_in import counted_recordings
from tests.pytorch.support import patched
from tests.support.environment import ON_GPU, for_each


class ServingTest(HuggingFaceTest):
    @for_each(
        bert=("Bert", "Model", {"output_hidden_states": True}),
        roberta_answers=("Roberta", "ForQuestionAnswering", {"return_dict": False}),
        distilbert_classes=("DistilBert", "ForSequenceClassification", {}),
    )
    def test_every_output_is_cut_back_for(self, variant):
        family, head, options = variant
        stock = stock_model(family, head).eval()
        served = GraphedEncoder(patched(stock), lengths=(32, 256))  # 32 is also the width
        self.assertEqual(served.lengths, [32])  # the model has 128 positions
        with counted_recordings() as recordings, use_backend("triton" if ON_GPU else "portable"):
            for length, padding in ((13, "right"), (32, "holes"), (5, "right")):
                inputs = model_inputs(family, padding, length=length) | options
                found, expected = served(**inputs), stock(**inputs)
                self.assertIs(type(found), type(expected))
                torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
        self.assertEqual(recordings.call_count, 1)

    def test_without_a_mask_and_with_skip_padding(self):
        stock, ids = stock_model().eval(), model_inputs(padding="")["input_ids"]
        served = GraphedEncoder(patched(stock, skip_padding=True))
        with counted_recordings() as recordings, use_backend("triton" if ON_GPU else "portable"):
            for length in (13, 4):
                torch.testing.assert_close(served(ids[:, :length]), stock(ids[:, :length]), atol=2e-5, rtol=0)
        self.assertEqual(recordings.call_count, 1)
