"""The drop-in for `nn.TransformerEncoderLayer`."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

from fusedlayers.adapter.modules import copy_sharing_tensors
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.checks import require_bool
from fusedlayers.encoder.description import ATTENTION, MLP
from fusedlayers.encoder.families import Attention, Family, Mlp
from fusedlayers.encoder.fp8 import set_fp8
from fusedlayers.encoder.prepare import ROUTES, Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_torch import modes
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.kinds import KINDS
from fusedlayers_torch.layer_inputs import additive, check_masks, check_src
from fusedlayers_torch.scripting import refuse_overrides, renamed

_Stock = nn.TransformerEncoderLayer
_Module = TypeVar("_Module", bound=nn.Module)


def _stock_attention(
    layer: Any, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
) -> Tensor:
    # Float masks also keep MultiheadAttention off its own fast path, which cannot be exported.
    if torch.jit.is_tracing():
        if mask is None and padding is None:
            padding = torch.zeros_like(x[..., 0].t() if layer._batch_axis() else x[..., 0])
    elif x.numel() == 0:
        mask, padding, is_causal = None, None, False  # the stock block cannot reshape empty masks
    mask, padding = additive(mask, x.dtype), additive(padding, x.dtype)
    if layer.norm_first:
        return x + layer._sa_block(layer.norm1(x), mask, padding, is_causal=is_causal)
    return layer.norm1(x + layer._sa_block(x, mask, padding, is_causal=is_causal))


def _stock_mlp(layer: Any, x: Tensor) -> Tensor:
    return x + layer._ff_block(layer.norm2(x)) if layer.norm_first else layer.norm2(x + layer._ff_block(x))


FAMILY = Family(
    "nn.TransformerEncoderLayer",
    _Stock.__module__,
    "TransformerEncoderLayer",
    "TransformerEncoder",
    "layers",
    Attention(
        module="self_attn",
        head_size="",
        heads="num_heads",
        weights_dropout="dropout",
        projections=("self_attn.in_proj_",),
        out="self_attn.out_proj",
        dropout="dropout1",
        norm="norm1",
        original=_stock_attention,
        batch_first="batch_first",
        unset=("bias_k", "add_zero_attn"),
        methods=("_sa_block",),
        functions=(),
    ),
    Mlp(
        projections=("linear1",),
        activation="activation",
        inner_dropout="dropout",
        out="linear2",
        dropout="dropout2",
        norm="norm2",
        original=_stock_mlp,
        methods=("_ff_block",),
    ),
    norm_first="norm_first",
)


def _read(reader: Reader, layer: nn.Module, batch_first: bool) -> Style:
    reader.read_layer(layer, FAMILY, _Stock)
    return Style("src", copies_x=batch_first)  # the stock layer then keeps a transposed copy of its input


_SOURCE = Source(TORCH, KINDS, _read)


class FusedTransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`nn.TransformerEncoderLayer` on fused kernels: the same arguments, parameters and results.

    In every mode it matches the stock layer's ordinary path, never its inference fast path.
    With `skip_padding` it does no work on padded tokens, and returns zeros for them.
    """

    skip_padding = False
    # What TorchScript, which cannot hold the kernels, compiles and leaves out.
    _scripted_forward = renamed(_Stock.forward, "_scripted_forward")
    __jit_ignored_attributes__: ClassVar[list[str]] = [ROUTES]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = nn.functional.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        skip_padding: bool = False,
    ) -> None:
        require_bool("skip_padding", skip_padding)
        super().__init__(
            d_model,
            nhead,
            dim_feedforward,
            dropout,
            activation,
            layer_norm_eps,
            batch_first,
            norm_first,
            bias,
            device,
            dtype,
        )
        self.skip_padding = skip_padding

    @classmethod
    def from_stock(cls, layer: nn.TransformerEncoderLayer, *, skip_padding: bool = False) -> Self:
        """A new fused layer that shares the parameters of `layer`."""
        if not isinstance(layer, _Stock):
            raise TypeError(f"layer must be an nn.TransformerEncoderLayer, not {type(layer).__name__}")
        require_bool("skip_padding", skip_padding)
        fused = _recast(layer, cls)
        fused.skip_padding = skip_padding
        return fused

    def to_stock(self) -> nn.TransformerEncoderLayer:
        """A new stock layer that shares this layer's parameters."""
        stock = _recast(self, _Stock)
        stock.__dict__.pop("skip_padding", None)
        set_fp8(stock, False)
        return stock

    def __prepare_scriptable__(self) -> Self:
        if self.skip_padding:
            raise RuntimeError(
                "torch.jit.script cannot keep skip_padding: use torch.export, or to_stock() first"
            )
        refuse_overrides(self, type(self))
        return self

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        _batch: Any = None,  # from a FusedTransformerEncoder that skips padding
    ) -> Tensor:
        if torch.jit.is_scripting():
            return self._scripted_forward(src, src_mask, src_key_padding_mask, is_causal)
        else:
            return self._forward(src, src_mask, src_key_padding_mask, is_causal, _batch)

    def _forward(
        self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool, batch: Batch | None
    ) -> Tensor:
        if (node := modes.call_in_fx_graph(self, src, mask, padding, is_causal, batch)) is not None:
            return node
        if not isinstance(src, Tensor):
            raise TypeError(f"src must be a tensor, not {type(src).__name__}")
        if src.is_nested:
            return self._forward_nested(src, mask, padding, is_causal)
        self._check_arguments(src, mask, padding, is_causal)
        axis, unbatched = self._batch_axis(), src.dim() == 2
        if unbatched:
            src, padding = src.unsqueeze(axis), None if padding is None else padding[None]
        if batch is None or not batch.stands_for(mask, padding):
            batch = self._describe_batch(mask, padding, is_causal, self.skip_padding or batch is not None)
        job: Any = prepare(_SOURCE, self, src, batch, src.shape, axis == 0)
        out = job.run(src, lambda _, kind, x: self._original(kind, x, mask, padding, is_causal))
        return out.squeeze(axis) if unbatched else out

    def _batch_axis(self) -> int:
        return 0 if getattr(self._modules["self_attn"], "batch_first", False) else 1

    def _check_arguments(
        self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> None:
        attention = self._modules["self_attn"]
        if isinstance(attention, nn.MultiheadAttention) and not torch.jit.is_tracing():
            check_src(src, attention.embed_dim, self.norm_first, is_causal)
            if mask is not None or padding is not None or is_causal:
                autocast = modes.autocast_dtype(src)
                check_masks(
                    src, mask, padding, is_causal, attention.num_heads, attention.batch_first, autocast
                )

    def _describe_batch(
        self, mask: Tensor | None, padding: Tensor | None, is_causal: bool, skips: bool
    ) -> Batch:
        causal, attention, by_head = is_causal and padding is None, self._modules["self_attn"], None
        if (
            mask is not None
            and not causal
            and isinstance(attention, nn.MultiheadAttention)
            and not torch.jit.is_tracing()
        ):
            heads = attention.num_heads
            by_head = (
                mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (mask.shape[0] // heads, heads))
            )
            # The stock layer keeps no mask that it has converted or summed, so the caller may refill one.
            if torch.is_grad_enabled() and (mask.dtype == torch.bool or padding is not None):
                by_head = by_head.clone()
        return Batch(
            TORCH,
            padding,
            by_head,
            causal=causal,
            sequence_first=self._batch_axis() == 1,
            skips_padding=skips,
            given=(mask, padding),
        )

    def _original(
        self, kind: str, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor:
        if kind == ATTENTION:
            return _stock_attention(self, x, mask, padding, is_causal)
        return _stock_mlp(self, x) if kind == MLP else _Stock.forward(self, x, mask, padding, is_causal)

    def _forward_nested(
        self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor:
        """`nn.TransformerEncoder` passes nested tensors in inference when the padding is trailing."""
        if src.layout != torch.strided or not self.self_attn.batch_first:
            raise AssertionError("a nested src needs the strided layout and batch_first=True")
        if mask is not None or padding is not None or is_causal:
            raise AssertionError(
                "a nested src cannot be combined with src_mask, src_key_padding_mask or is_causal"
            )
        sequences = src.unbind()
        padded = nn.utils.rnn.pad_sequence(list(sequences), batch_first=True)
        lengths = [len(sequence) for sequence in sequences]
        padding = (torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]).to(src.device)
        out = self._forward(padded, None, padding, False, self._describe_batch(None, padding, False, True))
        return torch.nested.as_nested_tensor(
            [rows[:length] for rows, length in zip(out, lengths, strict=True)]
        )


def _recast(layer: nn.Module, target: type[_Module]) -> _Module:
    """A copy of `layer` as a `target`, unless that would lose behaviour that a subclass added."""
    for name in ("forward", "_sa_block", "_ff_block"):
        known = (getattr(kind, name) for kind in (_Stock, FusedTransformerEncoderLayer, target))
        if getattr(type(layer), name) not in known or (name == "forward" and name in layer.__dict__):
            raise TypeError(f"layer overrides {name}, which converting it to {target.__name__} would lose")
    return copy_sharing_tensors(layer, target, "_modules")
