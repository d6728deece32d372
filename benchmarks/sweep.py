"""Settings that no kernel was tuned for, each against stock eager with default settings."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.workloads import OURS, Variant
from fusedlayers_torch import patch_model


class Setting(NamedTuple):
    batch: int = 24
    length: int = 384
    width: int = 768
    head_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    tf32: bool = False
    autocast: bool = False
    norm_first: bool = False
    activation: str = "gelu"
    dropout: float = 0.1
    mask: str = ""
    batch_first: bool = True


SETTINGS = {
    "fp32": Setting(dtype=torch.float32),
    "fp32-TF32": Setting(dtype=torch.float32, tf32=True),
    "fp16": Setting(dtype=torch.float16),
    "autocast": Setting(dtype=torch.float32, autocast=True),
    "pre-norm": Setting(norm_first=True),
    "ReLU": Setting(activation="relu"),
    "no-dropout": Setting(dropout=0.0),
    "causal": Setting(mask="causal"),
    "float-mask": Setting(mask="float"),
    "key-mask": Setting(mask="keys"),
    "sequence-first": Setting(batch_first=False),
    "length-197": Setting(batch=48, length=197),
    "length-577": Setting(batch=16, length=577),
    "width-384": Setting(batch=64, width=384),
    "width-2048": Setting(batch=12, width=2048, head_size=128),
    "head-32": Setting(head_size=32),
    "head-96": Setting(head_size=96),
    "head-128": Setting(head_size=128),
    "batch-1": Setting(batch=1),
}


class SweepCell(NamedTuple):
    label: str
    training: bool

    @property
    def name(self) -> str:
        return f"sweep {self.label} {'training' if self.training else 'inference'}"


SWEEP_CELLS = [
    SweepCell(label, training)
    for label, setting in SETTINGS.items()
    for training in (True, False)
    if training or setting.dropout
]


def _masks(setting: Setting) -> dict[str, Any]:
    batch, length = setting[:2]
    if setting.mask == "causal":
        return {"src_mask": torch.ones(length, length, dtype=torch.bool).triu(1), "is_causal": True}
    if setting.mask == "float":
        return {"src_mask": torch.randn(length, length, dtype=setting.dtype)}
    if setting.mask == "keys":
        return {"src_key_padding_mask": torch.arange(length) >= torch.randint(1, length, (batch, 1))}
    return {}


def _off_the_fast_path(layer: nn.TransformerEncoderLayer) -> nn.Module:
    """In training mode, with no dropout."""
    layer.self_attn.dropout = layer.dropout.p = layer.dropout1.p = layer.dropout2.p = 0.0
    return layer.train()


class SweepWorkload:
    """One cell's two variants, and a reference in float64 without dropout."""

    real = ...
    slack = 1e-3

    def __init__(self, cell: SweepCell, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.cell, self.setting = cell, SETTINGS[cell.label]
        batch, length, width, head_size, dtype, *_ = setting = self.setting
        torch.backends.cuda.matmul.fp32_precision = "tf32" if setting.tf32 else "ieee"
        options: dict[str, Any] = {"norm_first": setting.norm_first, "batch_first": setting.batch_first}
        with torch.device(device):
            stock = nn.TransformerEncoderLayer(
                width,
                width // head_size,
                4 * width,
                setting.dropout,
                setting.activation,
                dtype=dtype,
                **options,
            ).train(cell.training)
            leading = (batch, length) if setting.batch_first else (length, batch)
            self.x, self.upstream = torch.randn(2, *leading, width, dtype=dtype)
            self.masks = _masks(setting)
        fused, reference = copy.deepcopy(stock), _off_the_fast_path(copy.deepcopy(stock).double())
        patch_model(fused)
        if setting.mask == "float" and not cell.training:  # the fast path would read it as a boolean mask
            _off_the_fast_path(stock)
        self.variants = {OURS: self._variant(fused, dtype), "eager": self._variant(stock, dtype)}
        self.reference = self._variant(reference, torch.float64)

    def _variant(self, model: nn.Module, dtype: torch.dtype) -> Variant:
        masks = {
            name: mask.to(dtype) if isinstance(mask, Tensor) and mask.is_floating_point() else mask
            for name, mask in self.masks.items()
        }

        def plain(src: Tensor) -> Tensor:
            return model(src, **masks)

        forward = (
            torch.autocast(self.x.device.type, torch.bfloat16)(plain) if self.setting.autocast else plain
        )
        x = self.x.to(dtype, copy=True).requires_grad_(self.cell.training)
        return Variant(model, forward, x, self.upstream.to(dtype) if self.cell.training else None, False)
