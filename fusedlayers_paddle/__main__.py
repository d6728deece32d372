"""`python -m fusedlayers_paddle`: trains a small stock encoder, converts it, and compares the two."""

import copy
import sys
from collections.abc import Callable

from fusedlayers_paddle.version import why_paddle_is_unusable

if problem := why_paddle_is_unusable():
    sys.exit(problem)

import paddle
from paddle import Tensor, nn

from fusedlayers.adapter.self_check import Arrays, SelfCheck
from fusedlayers.runtime.host import Chip
from fusedlayers_paddle import patch_model
from fusedlayers_paddle.host import host_for


class PaddleSelfCheck(SelfCheck):
    package = "fusedlayers_paddle"

    def __init__(self) -> None:
        device, host = paddle.get_device(), host_for(paddle.empty([1]))
        is_gpu = device.startswith("gpu")
        chip = host.chip if host else Chip("hip" if is_gpu else device, 0, 1)
        card = paddle.device.cuda.get_device_name() if is_gpu else device.upper()
        super().__init__(f"Paddle {paddle.__version__}", chip, card)
        size = self.size
        paddle.seed(0)
        layer = nn.TransformerEncoderLayer(size.width, size.heads, size.ffn, 0.1, "gelu")
        self.stock = nn.TransformerEncoder(layer, size.layers)
        self.x = paddle.randn([size.batch, size.length, size.width])
        self.upstream = paddle.randn(self.x.shape).astype(getattr(paddle, self.dtype))

    def train(self) -> list[float]:
        optimizer = paddle.optimizer.Adam(3e-4 if self.on_gpu else 1e-2, parameters=self.stock.parameters())
        losses = []
        for _ in range(self.size.steps):
            loss = nn.functional.mse_loss(self.stock(self.x), self.x.abs())
            loss.backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
            losses.append(float(loss))
        return losses

    def _prepared(self, fused: bool, dtype: str, training: bool) -> tuple[nn.Layer, Tensor]:
        rounded, wanted = getattr(paddle, self.dtype), getattr(paddle, dtype)
        model = copy.deepcopy(self.stock).to(dtype=rounded).to(dtype=wanted)
        model.train() if training else model.eval()
        if fused:
            patch_model(model)
        x = self.x.astype(rounded).astype(wanted).detach()
        x.stop_gradient = False
        return model, x

    def results(self, fused: bool, dtype: str) -> Arrays:
        model, x = self._prepared(fused, dtype, training=False)
        out, leaves = model(x), {"input": x, **dict(model.named_parameters())}
        grads = paddle.grad(out, list(leaves.values()), self.upstream.astype(out.dtype))
        found = {"output": out, **dict(zip(leaves, grads, strict=True))}
        return {name: value.astype("float64").numpy() for name, value in found.items()}

    def step(self, fused: bool, training: bool) -> Callable[[], object]:
        model, x = self._prepared(fused, self.dtype, training)
        leaves, upstream = [x, *model.parameters()], self.upstream.astype(x.dtype)
        if training:
            return lambda: paddle.grad(model(x), leaves, upstream)
        return paddle.no_grad()(lambda: model(x))

    def kept_bytes(self, fused: bool) -> int:
        model, x = self._prepared(fused, self.dtype, training=True)
        kept = {}

        def note(tensor: Tensor) -> Tensor:
            kept[tensor.data_ptr()] = tensor
            return tensor

        with paddle.autograd.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x)
        for parameter in model.parameters():
            kept.pop(parameter.data_ptr(), None)
        return sum(int(tensor.size) * tensor.element_size() for tensor in kept.values())

    def synchronize(self) -> None:
        if self.on_gpu:
            paddle.device.synchronize()


if __name__ == "__main__":
    sys.exit(PaddleSelfCheck().main())
