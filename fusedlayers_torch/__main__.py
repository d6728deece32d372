"""`python -m fusedlayers_torch`: trains a small stock encoder, converts it, and compares the two."""

import copy
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fusedlayers.adapter.self_check import Arrays, SelfCheck
from fusedlayers_torch import patch_model
from fusedlayers_torch.host import host_for


class TorchSelfCheck(SelfCheck):
    package = "fusedlayers_torch"

    def __init__(self) -> None:
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        super().__init__(f"torch {torch.__version__}", host_for(device).chip, card)
        size = self.size
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(size.width, size.heads, size.ffn, 0.1, "gelu", batch_first=True)
        self.stock = nn.TransformerEncoder(layer, size.layers).to(device)
        self.x = torch.randn(size.batch, size.length, size.width, device=device)
        self.upstream = torch.randn_like(self.x).to(getattr(torch, self.dtype))

    def train(self) -> list[float]:
        optimizer, losses = torch.optim.Adam(self.stock.parameters(), 3e-4 if self.on_gpu else 1e-2), []
        for _ in range(self.size.steps):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(self.stock(self.x), self.x.abs())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def _prepared(self, fused: bool, dtype: str, training: bool) -> tuple[nn.Module, Tensor]:
        rounded, wanted = getattr(torch, self.dtype), getattr(torch, dtype)
        model = copy.deepcopy(self.stock).to(rounded).to(wanted).train(training)
        if fused:
            patch_model(model)
        return model, self.x.to(rounded).to(wanted, copy=True).requires_grad_()

    def results(self, fused: bool, dtype: str) -> Arrays:
        model, x = self._prepared(fused, dtype, training=False)
        out, leaves = model(x), {"input": x, **dict(model.named_parameters())}
        grads = torch.autograd.grad(out, list(leaves.values()), self.upstream.to(out.dtype))
        found = {"output": out.detach(), **dict(zip(leaves, grads, strict=True))}
        return {name: value.double().cpu().numpy() for name, value in found.items()}

    def step(self, fused: bool, training: bool) -> Callable[[], object]:
        model, x = self._prepared(fused, self.dtype, training)
        leaves, upstream = [x, *model.parameters()], self.upstream.to(x.dtype)
        if training:
            return lambda: torch.autograd.grad(model(x), leaves, upstream)
        return torch.no_grad()(lambda: model(x))

    def kept_bytes(self, fused: bool) -> int:
        model, x = self._prepared(fused, self.dtype, training=True)
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x)
        for parameter in model.parameters():
            storages.pop(parameter.untyped_storage().data_ptr(), None)
        return sum(storage.nbytes() for storage in storages.values())

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


if __name__ == "__main__":
    sys.exit(TorchSelfCheck().main())
