"""The benchmark's cells for encoders, and the variants that each one compares."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.plain_layer import expert
from fusedlayers_torch import GraphedEncoder, patch_model

DTYPE = torch.bfloat16
OURS, EXPERT = "fusedlayers", "expert"
HAS_EXPERT = importlib.util.find_spec("flash_attn") is not None


class Shape(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    ffn: int
    layers: int = 1


SHAPES = {
    "base": Shape(32, 512, 768, 12, 3072),
    "large": Shape(16, 1024, 1024, 16, 4096),
    "long": Shape(4, 4096, 1024, 16, 4096),
    "wide": Shape(12, 1500, 1280, 16, 5120),
    "small": Shape(8, 128, 256, 4, 1024),
    "BERT-serving": Shape(1, 128, 768, 12, 3072, layers=12),  # from CUDA graphs
}


class Cell(NamedTuple):
    shape: str
    training: bool
    padded: bool
    against_expert: bool = False  # and so without dropout, which FlashAttention-4 lacks

    @property
    def name(self) -> str:
        batch, mode = "padded" if self.padded else "dense", "training" if self.training else "inference"
        return f"{EXPERT} " * self.against_expert + f"{self.shape} {batch} {mode}"

    @property
    def lengths(self) -> list[int]:
        batch, length = SHAPES[self.shape][:2]
        return torch.linspace(length // 8 if self.padded else length, length, batch).long().tolist()

    @property
    def flops(self) -> float:
        """Of the real tokens alone."""
        _, _, width, _, ffn, layers = SHAPES[self.shape]
        forward = sum(
            length * (8 * width**2 + 4 * width * ffn + 4 * length * width) for length in self.lengths
        )
        return layers * forward * (3 if self.training else 1)


def _cells(shapes: tuple[str, ...], against_expert: bool) -> list[Cell]:
    return [
        Cell(shape, training, padded, against_expert)
        for padded in (False, True)
        for training in (True, False)
        for shape in shapes
    ]


EXPERT_SHAPES = ("base", "long", "wide")
CELLS = [
    *_cells(("base", "large", "long", "small"), False),
    Cell("BERT-serving", False, False),
    *_cells(EXPERT_SHAPES if HAS_EXPERT else (), True),
]


class Variant:
    """A model with its input. Calling it runs forward, and in training finds all gradients."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[[Tensor], Tensor],
        x: Tensor,
        upstream: Tensor | None,
        capturable: bool,
    ) -> None:
        self.forward, self.upstream, self.capturable = functools.partial(forward, x), upstream, capturable
        self.x, self.leaves = x, [*[x] * x.requires_grad, *model.parameters()]

    def __call__(self) -> list[Tensor]:
        if self.upstream is None:
            with torch.no_grad():
                return [self.forward()]
        out = self.forward()
        return [out.detach(), *torch.autograd.grad(out, self.leaves, self.upstream)]

    def kept_bytes(self) -> int:
        """Memory that forward leaves allocated, its output included."""
        before = torch.cuda.memory_allocated()
        out = self.forward()
        kept = torch.cuda.memory_allocated() - before
        del out
        return kept

    def peak_bytes(self) -> int:
        """The most memory that a call holds at once, its results included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self()
        return torch.cuda.max_memory_allocated() - before


class Workload:
    """One cell's variants, and an fp32 reference without dropout."""

    slack = 1e-3  # relative error that a variant may have beyond its multiple of eager's

    def __init__(self, cell: Cell, device: str = "cuda") -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        self.cell, self.is_bert = cell, cell.shape == "BERT-serving"
        batch, length, width, heads, ffn, _ = SHAPES[cell.shape]
        with torch.device(device):
            self.real = torch.arange(length) < torch.tensor(cell.lengths)[:, None]
            self.upstream = (torch.randn(batch, length, width) * self.real[..., None]).to(DTYPE)
            if self.is_bert:
                from transformers import BertConfig, BertModel

                stock: nn.Module = (
                    BertModel(BertConfig(), add_pooling_layer=False).to(DTYPE).train(cell.training)
                )
                self.x = torch.randint(1, 30000, (batch, length))
            else:
                # Never in eval mode, so that the compiler sees the layer's ops, not its opaque fast path.
                dropout = 0.1 if cell.training and not cell.against_expert else 0.0
                stock = nn.TransformerEncoderLayer(
                    width, heads, ffn, dropout, "gelu", batch_first=True, dtype=DTYPE
                )
                self.x = torch.randn(batch, length, width, dtype=DTYPE)

        eager, fused = (copy.deepcopy(stock).train(cell.training) for _ in range(2))
        patch_model(fused, skip_padding=cell.padded or self.is_bert)
        self.graphed = GraphedEncoder(fused) if self.is_bert else None
        self.variants = {
            OURS: self._variant(fused, self.graphed or fused),
            "eager": self._variant(eager, eager),
        }
        if cell.against_expert:
            packed = expert(stock, self.real)  # type: ignore[arg-type]
            self.variants[EXPERT] = self._variant(packed, lambda src, **_: packed(src))
        else:
            compiled = torch.compile(stock, dynamic=False, mode="reduce-overhead" if self.is_bert else None)
            self.variants["compiled"] = self._variant(stock, compiled)
            if cell.padded and not cell.training and not self.is_bert:
                nested = nn.TransformerEncoder(eager, 1).eval()  # type: ignore[arg-type]
                self.variants["nested"] = self._variant(nested, nested)
        reference = copy.deepcopy(stock).float().eval()
        self.reference = self._variant(reference, reference, torch.float32)

    def forget_graphs(self) -> None:
        if self.graphed:
            self.graphed.reset()

    def _variant(self, model: nn.Module, call: Callable[..., Any], dtype: torch.dtype = DTYPE) -> Variant:
        upstream = self.upstream.to(dtype) if self.cell.training else None
        if self.is_bert:
            mask = self.real.long()
            return Variant(model, lambda ids: call(ids, attention_mask=mask)[0], self.x, upstream, False)
        padding = ~self.real if self.cell.padded else None
        x = self.x.to(dtype, copy=True).requires_grad_(self.cell.training)
        capturable = not isinstance(model, nn.TransformerEncoder)
        return Variant(model, lambda src: call(src, src_key_padding_mask=padding), x, upstream, capturable)
