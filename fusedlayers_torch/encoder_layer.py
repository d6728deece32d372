"""The drop-in for `nn.TransformerEncoderLayer`."""

import copy
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from fusedlayers.ops.attention import AttentionBlock
from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.mlp import MlpBlock
from fusedlayers_torch import bridge, children
from fusedlayers_torch.children import LINEAR_TYPES, Parameters, changed, dropout_rate, weight_and_bias
from fusedlayers_torch.layer_inputs import additive, check_masks, check_src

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
    """

    @classmethod
    def from_stock(cls, layer: nn.TransformerEncoderLayer) -> Self:
        """A new fused layer that shares the parameters of `layer`."""
        if not isinstance(layer, _Stock):
            raise TypeError(f"layer must be an nn.TransformerEncoderLayer, not {type(layer).__name__}")
        return _recast(layer, cls)

    def to_stock(self) -> nn.TransformerEncoderLayer:
        """A new stock layer that shares this layer's parameters."""
        return _recast(self, _Stock)

    def __prepare_scriptable__(self) -> nn.TransformerEncoderLayer:
        return self.to_stock()  # TorchScript cannot hold the kernels

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if not isinstance(src, Tensor):
            raise TypeError(f"src must be a tensor, not {type(src).__name__}")
        if src.is_nested:
            return self._forward_nested(src, src_mask, src_key_padding_mask, is_causal)
        attention: Any = self._modules["self_attn"]
        autocast = children.autocast_dtype(src)
        if type(attention) is nn.MultiheadAttention and not torch.jit.is_tracing():
            check_src(src, attention.embed_dim, self.norm_first, is_causal)
            if src_mask is not None or src_key_padding_mask is not None or is_causal:
                heads, batch_first = attention.num_heads, attention.batch_first
                check_masks(src, src_mask, src_key_padding_mask, is_causal, heads, batch_first, autocast)

        # Both blocks' parameters are checked before either runs.
        transform = bridge.transform_in_progress(src) or children.global_hooks()
        attention_parts = transform or self._attention_change() or self._attention_parameters(src, autocast)
        mlp_parts = transform or self._mlp_change() or self._mlp_parameters(src, autocast)

        x = None
        if isinstance(attention_parts, str):
            bridge.record_portable(AttentionBlock.name, attention_parts)
        else:
            x = self._fused_attention(
                src, src_mask, src_key_padding_mask, is_causal, attention_parts, autocast
            )
        if x is None:
            x = self._portable_attention(src, src_mask, src_key_padding_mask, is_causal)

        out = None
        if isinstance(mlp_parts, str):
            bridge.record_portable(MlpBlock.name, mlp_parts)
        else:
            if isinstance(attention_parts, str):  # a changed child may have returned anything
                mlp_parts = self._mlp_parameters(x, autocast)
            out = self._fused_mlp(x, mlp_parts, autocast)
        if out is None:
            out = x + self._ff_block(self.norm2(x)) if self.norm_first else self.norm2(x + self._ff_block(x))
        return out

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

    def _attention_parameters(self, src: Tensor, autocast: torch.dtype | None) -> Parameters:
        modules: Any = self._modules
        attention = modules["self_attn"]
        parameters = (
            *weight_and_bias(modules["norm1"]),
            *weight_and_bias(attention._modules["out_proj"]),
            *weight_and_bias(attention, "in_proj_weight", "in_proj_bias"),
        )
        return children.checked_parameters(parameters, _ATTENTION_NAMES, src, "src", autocast)

    def _mlp_parameters(self, src: Tensor, autocast: torch.dtype | None) -> Parameters:
        modules: Any = self._modules
        parameters = (
            *weight_and_bias(modules["norm2"]),
            *weight_and_bias(modules["linear2"]),
            *weight_and_bias(modules["linear1"]),
        )
        return children.checked_parameters(parameters, _MLP_NAMES, src, "src", autocast)

    def _fused_attention(
        self,
        src: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
        parameters: Parameters,
        autocast: torch.dtype | None,
    ) -> Tensor | None:
        modules: Any = self._modules
        attention = modules["self_attn"]
        batched, causal = src.dim() == 3, is_causal and padding is None
        if causal:
            mask = None
        elif mask is not None:
            heads = attention.num_heads if mask.dim() == 3 else 1
            mask = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (mask.shape[0] // heads, heads))
        if not batched:
            src, padding = src[None], None if padding is None else padding[None]
        options = BlockOptions(
            *children.block_dtypes(src, autocast, self.norm_first),
            self.norm_first,
            modules["norm1"].eps,
            float(attention.dropout) if attention.training else 0.0,
            dropout_rate(modules["dropout1"]),
            heads=attention.num_heads,
            causal=causal,
            sequence_first=batched and not attention.batch_first,
        )
        out = bridge.run_fused(
            AttentionBlock, options, BlockInputs(src.contiguous(), *parameters, key_mask=padding, mask=mask)
        )
        return out if batched or out is None else out[0]

    def _portable_attention(
        self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor:
        # Float masks also keep MultiheadAttention off its own fast path, which cannot be exported.
        if torch.jit.is_tracing() and mask is None and padding is None:
            padding = torch.zeros_like(
                src[..., 0] if src.dim() == 2 or self.self_attn.batch_first else src[..., 0].t()
            )
        elif not torch.jit.is_tracing() and src.numel() == 0:
            mask, padding, is_causal = None, None, False  # the stock block cannot reshape empty masks
        mask, padding = additive(mask, src.dtype), additive(padding, src.dtype)
        if self.norm_first:
            return src + self._sa_block(self.norm1(src), mask, padding, is_causal=is_causal)
        return self.norm1(src + self._sa_block(src, mask, padding, is_causal=is_causal))

    def _fused_mlp(self, x: Tensor, parameters: Parameters, autocast: torch.dtype | None) -> Tensor | None:
        modules: Any = self._modules
        options = BlockOptions(
            *children.block_dtypes(x, autocast, self.norm_first),
            self.norm_first,
            modules["norm2"].eps,
            dropout_rate(modules["dropout"]),
            dropout_rate(modules["dropout2"]),
            activation=children.activation_name(self.activation),
        )
        return bridge.run_fused(MlpBlock, options, BlockInputs(x.contiguous(), *parameters))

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
        out = FusedTransformerEncoderLayer.forward(self, padded, None, padding)
        return torch.nested.as_nested_tensor(
            [rows[:length] for rows, length in zip(out, lengths, strict=True)]
        )


def _recast(layer: nn.Module, target: type[_Module]) -> _Module:
    """A copy of `layer` as a `target`, unless that would lose behaviour that a subclass added."""
    for name in ("forward", "_sa_block", "_ff_block"):
        known = (getattr(kind, name) for kind in (_Stock, FusedTransformerEncoderLayer, target))
        if getattr(type(layer), name) not in known or (name == "forward" and name in layer.__dict__):
            raise TypeError(f"layer overrides {name}, which converting it to {target.__name__} would lose")
    return _copy_sharing_tensors(layer, target)


def _copy_sharing_tensors(module: nn.Module, kind: type[_Module]) -> _Module:
    """Submodules are copied too, so that `train()` or a hook on one layer leaves the other alone."""
    twin = object.__new__(kind)
    for name, value in module.__dict__.items():
        twin.__dict__[name] = copy.copy(value) if isinstance(value, dict | set) else value
    twin.__dict__.pop("_compiled_call_impl", None)  # bound to the original
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copy_sharing_tensors(child, type(child))
    return twin
