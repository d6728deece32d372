"""The benchmark's cells, and the variants that each one compares."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlayers_torch import patch_model

DTYPE = torch.bfloat16
OURS = "fusedlayers"


class Shape(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    ffn: int


SHAPES = {
    "base": Shape(32, 512, 768, 12, 3072),
    "large": Shape(16, 1024, 1024, 16, 4096),
    "long": Shape(4, 4096, 1024, 16, 4096),
    "small": Shape(8, 128, 256, 4, 1024),
}


class Cell(NamedTuple):
    shape: str
    training: bool

    @property
    def name(self) -> str:
        return f"{self.shape} {'training' if self.training else 'inference'}"

    @property
    def clock(self) -> str:
        """The clock that decides this cell: small calls are bound by the host."""
        return "wall" if self.shape == "small" else "gpu"

    @property
    def flops(self) -> float:
        batch, length, width, _, ffn = SHAPES[self.shape]
        forward = batch * length * (8 * width**2 + 4 * width * ffn + 4 * length * width)
        return forward * (3 if self.training else 1)


CELLS = [Cell(shape, training) for training in (True, False) for shape in SHAPES]


class Variant:
    """A model with its inputs. Calling it runs forward, and in training finds all gradients."""

    def __init__(
        self, model: nn.Module, call: Callable[..., Tensor], inputs: dict[str, Any], upstream: Tensor | None
    ) -> None:
        self.forward = lambda: call(**inputs)
        self.leaves = [*(value for value in inputs.values() if value.requires_grad), *model.parameters()]
        self.upstream = upstream

    def __call__(self) -> list[Tensor]:
        if self.upstream is None:
            with torch.no_grad():
                return [self.forward()]
        out = self.forward()
        return [out.detach(), *torch.autograd.grad(out, self.leaves, self.upstream.to(out.dtype))]

    def kept_bytes(self) -> int:
        """Memory that forward leaves allocated, its output included."""
        before = torch.cuda.memory_allocated()
        out = self.forward()
        kept = torch.cuda.memory_allocated() - before
        del out
        return kept


def build(cell: Cell) -> tuple[dict[str, Variant], Variant]:
    """The variants to time, and an fp32 reference without dropout."""
    torch.manual_seed(0)
    torch.compiler.reset()
    batch, length, width, heads, ffn = SHAPES[cell.shape]
    dropout = 0.1 if cell.training else 0.0
    stock = nn.TransformerEncoderLayer(
        width, heads, ffn, dropout, "gelu", batch_first=True, device="cuda", dtype=DTYPE
    )
    src = torch.randn(batch, length, width, device="cuda", dtype=DTYPE)
    upstream = torch.randn_like(src) if cell.training else None

    def variant(
        model: nn.Module, call: Callable[..., Tensor] | None = None, dtype: torch.dtype = DTYPE
    ) -> Variant:
        inputs = {"src": src.to(dtype, copy=True).requires_grad_(cell.training)}
        return Variant(model, model if call is None else call, inputs, upstream)

    eager, fused = (copy.deepcopy(stock).train(cell.training) for _ in range(2))
    patch_model(fused)
    variants = {
        OURS: variant(fused),
        "eager": variant(eager),
        # Left in training mode, so that the compiler sees the layer's ops rather than its opaque fast path.
        "compiled": variant(stock, torch.compile(stock, dynamic=False)),
    }
    return variants, variant(copy.deepcopy(stock).float().eval(), dtype=torch.float32)
