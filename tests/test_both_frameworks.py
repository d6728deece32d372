"""The same weights give the same outputs and gradients in PyTorch and Paddle, in one process."""

import unittest

import numpy as np

from fusedlayers.checkpoints import convert_checkpoint
from tests.support.cases import LayerCase
from tests.support.environment import for_each, installed


@unittest.skipUnless(installed("torch") and installed("paddle"), "needs both PyTorch and Paddle")
class BothFrameworksTest(unittest.TestCase):
    @for_each(
        padded=LayerCase(padding="right"),
        pre_norm_with_a_learned_mask=LayerCase(norm_first=True, activation="silu", mask="float"),
    )
    def test_a_layer(self, case):
        from fusedlayers_paddle import load_checkpoint
        from tests.paddlepaddle import support as with_paddle
        from tests.pytorch import support as with_torch

        torch_layer = with_torch.patched(with_torch.stock_layer(case))
        paddle_layer = with_paddle.patched(with_paddle.stock_layer(case))
        state = {key: value.cpu().numpy() for key, value in torch_layer.state_dict().items()}
        load_checkpoint(paddle_layer, state, "torch")
        check = with_paddle.PaddleTest()
        with check.on_triton():
            from_paddle = with_paddle.results(paddle_layer, with_paddle.layer_inputs(case))
            from_torch = with_torch.results(torch_layer, with_torch.layer_inputs(case))
        gradients = convert_checkpoint({key: from_torch.pop(key) for key in state}, "torch", "paddle")
        check.assert_close(from_paddle, from_torch | gradients)

    def test_a_model_with_other_layers(self):
        import paddle
        import torch

        from fusedlayers_paddle import export_checkpoint
        from tests.paddlepaddle import support as with_paddle
        from tests.pytorch import support as with_torch

        def build(nn, support):
            encoder = nn.TransformerEncoder(support.stock_layer(), 2)
            return support.patched(nn.Sequential(nn.Embedding(32, 32), encoder, nn.Linear(32, 32)))

        paddle_model = with_paddle.randomized(build(paddle.nn, with_paddle))
        torch_model = build(torch.nn, with_torch).to(with_torch.DEVICE)
        state = export_checkpoint(paddle_model, "torch")
        torch_model.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})
        tokens, check = np.arange(14).reshape(2, 7), with_paddle.PaddleTest()
        with check.on_triton():
            from_paddle = paddle_model(paddle.to_tensor(tokens)).numpy()
            from_torch = torch_model(torch.from_numpy(tokens).to(with_torch.DEVICE)).numpy(force=True)
        check.assert_close({"output": from_paddle}, {"output": from_torch})
