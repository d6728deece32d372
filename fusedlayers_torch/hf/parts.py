"""Reads a block's submodules by a family's paths, at every call, and notices when one was changed."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers_torch import children
from fusedlayers_torch.children import LINEAR_TYPES, changed, dropout_rate, has_user_hooks, weight_and_bias
from fusedlayers_torch.hf.families import Attention, Mlp

Fused = tuple[BlockOptions, BlockInputs] | str  # or why the original code must run

_NORM_TYPES = (nn.LayerNorm, nn.RMSNorm)
_DROPOUT_TYPES = (nn.Dropout,)
_ACTIVATIONS = {  # the classes of transformers.activations
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
}


class _BlockReader:
    def __init__(self, block: Attention | Mlp, source: str, norm_first: bool) -> None:
        self.source, self.norm_first = source, norm_first
        # Each step is (the parent's index among the modules found, name, path, stock types).
        # Index 0 stands for an absent part, and 1 for the layer.
        self.steps: list[tuple[int, str, str, tuple[type, ...] | None]] = []
        self.norm = self.visit(block.norm, _NORM_TYPES)
        self.linears = [self.visit(path, LINEAR_TYPES) for path in (block.out, *block.projections)]
        self.dropout = self.visit(block.dropout, _DROPOUT_TYPES)
        paths = (block.norm, block.out, *block.projections)
        self.names = [f"{path}.{name}" for path in paths for name in ("weight", "bias")]

    def visit(self, path: str, types: tuple[type, ...] | None) -> int:
        """Add the steps to `path`. `types` is None for the family's own classes, and empty for any."""
        if not path:
            return 0
        for index, step in enumerate(self.steps):
            if step[2] == path:
                return index + 2
        parent, _, name = path.rpartition(".")
        self.steps.append((self.visit(parent, None) if parent else 1, name, path, types))
        return len(self.steps) + 1

    def find(self, layer: nn.Module) -> list[Any] | str:
        found: list[Any] = [None, layer]
        for parent, name, path, types in self.steps:
            child = found[parent]._modules.get(name)
            if child is None:
                child = getattr(found[parent], name, None)
                if types != () and (child is not None or types is not _DROPOUT_TYPES):
                    return f"{path} is not a module"
            elif types is None:
                if type(child).__module__ != self.source:
                    return f"{path} is a {_full_name(child)}"
                if has_user_hooks(child):
                    return f"{path} has a hook"
                if "forward" in child.__dict__:
                    return f"{path}.forward is replaced"
            else:
                if types and type(child) not in types and not self._is_own_rms_norm(child, types):
                    return f"{path} is a {_full_name(child)}"
                change = changed(child, path, (type(child),))
                if change:
                    return change
            found.append(child)
        return found

    def _is_own_rms_norm(self, child: Any, types: tuple[type, ...]) -> bool:
        kind = type(child)
        return types is _NORM_TYPES and kind.__name__ == "RMSNorm" and kind.__module__ == self.source

    def parameters(self, found: list[Any], x: Tensor, autocast: torch.dtype | None) -> list[Any]:
        """In the order of `BlockInputs`."""
        parameters = weight_and_bias(found[self.norm])
        for index in self.linears:
            parameters += weight_and_bias(found[index])  # type: ignore[assignment]
        return children.checked_parameters(parameters, self.names, x, "hidden_states", autocast)

    def options(
        self, found: list[Any], x: Tensor, autocast: torch.dtype | None, inner_dropout: float, **own: Any
    ) -> BlockOptions:
        norm, dropout = found[self.norm], found[self.dropout]
        rms_norm = type(norm) is not nn.LayerNorm
        eps = norm.eps if type(norm) in _NORM_TYPES else norm.variance_epsilon
        return BlockOptions(
            *children.block_dtypes(x, autocast, self.norm_first),
            self.norm_first,
            eps,
            inner_dropout,
            0.0 if dropout is None else dropout_rate(dropout),
            rms_norm,
            **own,
        )

    def obstacle(self, found: list[Any]) -> str | None:
        norm = found[self.norm]
        return "nn.RMSNorm has no eps" if type(norm) is nn.RMSNorm and norm.eps is None else None


class AttentionReader(_BlockReader):
    def __init__(self, block: Attention, source: str, norm_first: bool) -> None:
        super().__init__(block, source, norm_first)
        self.module = self.visit(block.module, None)
        self.path, self.head_size, self.weights_dropout = block.module, block.head_size, block.weights_dropout

    def read(self, layer: nn.Module, x: Tensor, autocast: torch.dtype | None, **tensors: Any) -> Fused:
        found = self.find(layer)
        if isinstance(found, str):
            return found
        module = found[self.module]
        attributes = module.__dict__
        head_size = attributes[self.head_size]
        if attributes.get("is_causal"):
            return f"{self.path} is causal"
        if attributes.get("scaling", head_size**-0.5) != head_size**-0.5:
            return f"{self.path} has its own scaling"
        out = found[self.linears[0]]
        if out.in_features != out.out_features:
            return "the heads together are not as wide as the model"
        rate = 0.0
        if module.training:
            rate = getattr(module, self.weights_dropout)
            # Dynamo cannot trace `getattr` on a symbolic float.
            rate = float(rate.p if isinstance(rate, nn.Module) else rate)  # type: ignore[arg-type]
        return self.obstacle(found) or (
            self.options(found, x, autocast, rate, heads=out.in_features // head_size),
            BlockInputs(x, *self.parameters(found, x, autocast), **tensors),
        )


class MlpReader(_BlockReader):
    def __init__(self, block: Mlp, source: str, norm_first: bool) -> None:
        super().__init__(block, source, norm_first)
        self.activation = self.visit(block.activation, ())
        self.inner_dropout = self.visit(block.inner_dropout, _DROPOUT_TYPES)
        self.gated = block.gated

    def read(self, layer: nn.Module, x: Tensor, autocast: torch.dtype | None) -> Fused:
        found = self.find(layer)
        if isinstance(found, str):
            return found
        activation, dropout = found[self.activation], found[self.inner_dropout]
        if type(activation).__module__ == "transformers.activations":
            name = _ACTIVATIONS.get(type(activation).__name__, "")
        else:
            name = children.activation_name(activation)
        rate = 0.0 if dropout is None else dropout_rate(dropout)
        return self.obstacle(found) or (
            self.options(found, x, autocast, rate, activation=name, gated=self.gated),
            BlockInputs(x, *self.parameters(found, x, autocast)),
        )


def _full_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"  # PEFT's wrapper is a "Linear" too
