"""The drop-in for `nn.TransformerEncoderLayer`."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from fusedlayers.adapter.modules import copy_sharing_tensors
from fusedlayers.encoder.layer import LayerBlock
from fusedlayers.encoder.padding import Packing, check_skip_padding
from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.mlp import MlpBlock
from fusedlayers_torch import bridge, children, shortcut
from fusedlayers_torch.children import LINEAR_TYPES, Parameters, changed, dropout_rate, weight_and_bias
from fusedlayers_torch.layer_inputs import additive, check_masks, check_src
from fusedlayers_torch.packing import plan_packing

_Stock = nn.TransformerEncoderLayer
_Module = TypeVar("_Module", bound=nn.Module)

_ATTENTION_NAMES = (
    "norm1.weight",
    "norm1.bias",
    "self_attn.out_proj.weight",
    "self_attn.out_proj.bias",
    "self_attn.in_proj_weight",
    "self_attn.in_proj_bias",
)
_MLP_NAMES = (
    "norm2.weight",
    "norm2.bias",
    "linear2.weight",
    "linear2.bias",
    "linear1.weight",
    "linear1.bias",
)


class FusedTransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`nn.TransformerEncoderLayer` on fused kernels: the same arguments, parameters and results.

    In every mode it matches the stock layer's ordinary path, never its inference fast path.
    With `skip_padding` it does no work on padded tokens, and returns zeros for them.
    """

    skip_padding = False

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
        check_skip_padding(skip_padding)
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
        check_skip_padding(skip_padding)
        fused = _recast(layer, cls)
        fused.skip_padding = skip_padding
        return fused

    def to_stock(self) -> nn.TransformerEncoderLayer:
        """A new stock layer that shares this layer's parameters."""
        stock = _recast(self, _Stock)
        stock.__dict__.pop("skip_padding", None)
        return stock

    def __prepare_scriptable__(self) -> nn.TransformerEncoderLayer:
        if self.skip_padding:
            raise RuntimeError(
                "torch.jit.script cannot keep skip_padding: use torch.export, or to_stock() first"
            )
        return stock_view(self, _Stock)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        _packing: Packing | None = None,  # from FusedTransformerEncoder, which plans it once
    ) -> Tensor:
        if not isinstance(src, Tensor):
            raise TypeError(f"src must be a tensor, not {type(src).__name__}")
        if src.is_nested:
            return self._forward_nested(src, src_mask, src_key_padding_mask, is_causal)
        mask, padding = src_mask, src_key_padding_mask
        self._check_arguments(src, mask, padding, is_causal)
        unbatched = src.dim() == 2
        if unbatched:
            src, padding = src.unsqueeze(self._batch_axis()), None if padding is None else padding[None]
        if _packing is None and self.skip_padding and padding is not None:
            _packing = plan_packing(src, padding, self._batch_axis() == 1, mask)
        out = self._run(src, mask, padding, is_causal, _packing, padded=True)
        return out.squeeze(self._batch_axis()) if unbatched else out

    def _batch_axis(self) -> int:
        return 0 if getattr(self._modules["self_attn"], "batch_first", False) else 1

    def _check_arguments(
        self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> None:
        attention = self._modules["self_attn"]
        if isinstance(attention, nn.MultiheadAttention) and not torch.jit.is_tracing():
            check_src(src, attention.embed_dim, self.norm_first, is_causal)
            if mask is not None or padding is not None or is_causal:
                autocast = children.autocast_dtype(src)
                check_masks(
                    src, mask, padding, is_causal, attention.num_heads, attention.batch_first, autocast
                )

    def _run(
        self,
        x: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
        packing: Packing | None,
        padded: bool,
    ) -> Tensor:
        """`x` is a batch, padded or packed, as for `run_layer`."""
        causal = is_causal and padding is None
        given = {"key_mask": padding, "mask": None if causal or mask is None else self._by_head(mask)}
        settings = causal, type(self)._sa_block, type(self)._ff_block

        def describe() -> tuple[LayerBlock, LayerBlock]:
            return self._blocks(
                x, given, causal, lambda x: self._stock_attention(x, mask, padding, is_causal)
            )

        return shortcut.run(self, x, describe, given, settings, packing, padded)

    def _blocks(
        self, x: Tensor, masks: dict[str, Any], causal: bool, stock_attention: Callable[[Tensor], Tensor]
    ) -> tuple[LayerBlock, LayerBlock]:
        autocast = children.autocast_dtype(x)
        shared = (*children.block_dtypes(x, autocast, self.norm_first), self.norm_first)
        transform = bridge.transform_in_progress(x) or children.global_hooks()
        attention = (
            transform
            or self._attention_change()
            or self._describe_attention(x, masks, causal, shared, autocast)
        )
        mlp = transform or self._mlp_change() or self._describe_mlp(x, shared, autocast)
        return LayerBlock(AttentionBlock, attention, stock_attention), LayerBlock(
            MlpBlock, mlp, self._stock_mlp
        )

    def _by_head(self, mask: Tensor) -> Tensor:
        attention = self._modules["self_attn"]
        if not isinstance(attention, nn.MultiheadAttention) or torch.jit.is_tracing():
            return mask  # for no kernel, and unchecked
        heads = attention.num_heads
        return mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (mask.shape[0] // heads, heads))

    def _attention_change(self) -> str | None:
        modules: Any = self._modules
        attention = modules["self_attn"]
        if type(self)._sa_block is not _Stock._sa_block or "_sa_block" in self.__dict__:
            return "_sa_block is overridden"
        change = (
            changed(attention, "self_attn", (nn.MultiheadAttention,))
            or changed(attention._modules["out_proj"], "self_attn.out_proj", LINEAR_TYPES)
            or changed(modules["dropout1"], "dropout1", (nn.Dropout,))
            or changed(modules["norm1"], "norm1", (nn.LayerNorm,))
        )
        if not change and (
            attention.bias_k is not None or attention.add_zero_attn or not attention._qkv_same_embed_dim
        ):
            return "self_attn has add_bias_kv, add_zero_attn, kdim or vdim set"
        return change

    def _mlp_change(self) -> str | None:
        modules: Any = self._modules
        if type(self)._ff_block is not _Stock._ff_block or "_ff_block" in self.__dict__:
            return "_ff_block is overridden"
        activation = modules.get("activation")
        return (
            changed(modules["linear1"], "linear1", LINEAR_TYPES)
            or changed(modules["linear2"], "linear2", LINEAR_TYPES)
            or changed(modules["dropout"], "dropout", (nn.Dropout,))
            or changed(modules["dropout2"], "dropout2", (nn.Dropout,))
            or changed(modules["norm2"], "norm2", (nn.LayerNorm,))
            or (None if activation is None else changed(activation, "activation", (type(activation),)))
        )

    def _describe_attention(
        self,
        x: Tensor,
        masks: dict[str, Any],
        causal: bool,
        shared: tuple[str, str, bool],
        autocast: torch.dtype | None,
    ) -> tuple[BlockOptions, BlockInputs]:
        modules: Any = self._modules
        attention, norm = modules["self_attn"], modules["norm1"]
        found = (
            *weight_and_bias(norm),
            *weight_and_bias(attention._modules["out_proj"]),
            *weight_and_bias(attention, "in_proj_weight", "in_proj_bias"),
        )
        parameters: Parameters = children.checked_parameters(found, _ATTENTION_NAMES, x, "src", autocast)
        heads = attention.num_heads
        rates = float(attention.dropout) if attention.training else 0.0, dropout_rate(modules["dropout1"])
        options = BlockOptions(
            *shared, norm.eps, *rates, heads=heads, causal=causal, sequence_first=not attention.batch_first
        )
        return options, BlockInputs(x, *parameters, **masks)

    def _describe_mlp(
        self, x: Tensor, shared: tuple[str, str, bool], autocast: torch.dtype | None
    ) -> tuple[BlockOptions, BlockInputs]:
        modules: Any = self._modules
        norm = modules["norm2"]
        found = (
            *weight_and_bias(norm),
            *weight_and_bias(modules["linear2"]),
            *weight_and_bias(modules["linear1"]),
        )
        parameters: Parameters = children.checked_parameters(found, _MLP_NAMES, x, "src", autocast)
        rates = dropout_rate(modules["dropout"]), dropout_rate(modules["dropout2"])
        options = BlockOptions(
            *shared, norm.eps, *rates, activation=children.activation_name(self.activation)
        )
        return options, BlockInputs(x, *parameters)

    def _stock_attention(
        self, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor:
        # Float masks also keep MultiheadAttention off its own fast path, which cannot be exported.
        if torch.jit.is_tracing():
            if mask is None and padding is None:
                padding = torch.zeros_like(x[..., 0].t() if self._batch_axis() else x[..., 0])
        elif x.numel() == 0:
            mask, padding, is_causal = None, None, False  # the stock block cannot reshape empty masks
        mask, padding = additive(mask, x.dtype), additive(padding, x.dtype)
        if self.norm_first:
            return x + self._sa_block(self.norm1(x), mask, padding, is_causal=is_causal)
        return self.norm1(x + self._sa_block(x, mask, padding, is_causal=is_causal))

    def _stock_mlp(self, x: Tensor) -> Tensor:
        return x + self._ff_block(self.norm2(x)) if self.norm_first else self.norm2(x + self._ff_block(x))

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
        out = FusedTransformerEncoderLayer.forward(
            self, padded, None, padding, _packing=plan_packing(padded, padding)
        )
        return torch.nested.as_nested_tensor(
            [rows[:length] for rows, length in zip(out, lengths, strict=True)]
        )


def stock_view(module: nn.Module, kind: type[_Module]) -> _Module:
    """For TorchScript, which cannot hold the kernels. It tracks submodules by `id`, so none is copied."""
    view = object.__new__(kind)
    view.__dict__.update(module.__dict__)
    return view


def _recast(layer: nn.Module, target: type[_Module]) -> _Module:
    """A copy of `layer` as a `target`, unless that would lose behaviour that a subclass added."""
    for name in ("forward", "_sa_block", "_ff_block"):
        known = (getattr(kind, name) for kind in (_Stock, FusedTransformerEncoderLayer, target))
        if getattr(type(layer), name) not in known or (name == "forward" and name in layer.__dict__):
            raise TypeError(f"layer overrides {name}, which converting it to {target.__name__} would lose")
    return copy_sharing_tensors(layer, target, "_modules")
