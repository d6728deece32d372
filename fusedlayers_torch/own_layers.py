"""Layer classes that stand alone: timm's and torchvision's ViT blocks, and those that users register."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedlayers.adapter.own_layers import RUNNER, OwnLayers, Runner
from fusedlayers.adapter.verification import Bench
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.families import Attention, Branch, Calls, Family, Mlp, ModuleKinds
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.families import KINDS

TIMM = Family(
    "timm's ViT",
    "timm.models.vision_transformer",
    "Block",
    "",
    "",
    Attention(
        module="attn",
        head_size="head_dim",
        weights_dropout=lambda setting: "attn_drop" if setting("fused_attn") else "attn.attn_drop",
        projections=("attn.qkv",),
        out="attn.proj",
        dropout="attn.proj_drop",
        norm="norm1",
        scale=lambda setting: setting("head_dim") ** -0.5 if setting("fused_attn") else setting("scale"),
        head_norms=("attn.q_norm", "attn.k_norm"),
        branch=Branch(scale="ls1.gamma", drop_path="drop_path1"),
        absent=("attn.norm", "attn.gate"),
    ),
    Mlp(
        projections=("mlp.fc1",),
        activation="mlp.act",
        inner_dropout="mlp.drop1",
        out="mlp.fc2",
        dropout="mlp.drop2",
        norm="norm2",
        branch=Branch(scale="ls2.gamma", drop_path="drop_path2"),
        absent=("mlp.norm",),
    ),
    norm_first=True,
    calls=Calls(mask="attn_mask"),
    classes=(
        "timm.layers.attention.Attention",
        "timm.layers.mlp.Mlp",
        "timm.layers.layer_scale.LayerScale",
        "timm.layers.drop.DropPath",
    ),
)

TORCHVISION = Family(
    "torchvision's ViT",
    "torchvision.models.vision_transformer",
    "EncoderBlock",
    "",
    "",
    Attention(
        module="self_attention",
        head_size="head_dim",
        weights_dropout="dropout",
        projections=("self_attention.in_proj_",),
        out="self_attention.out_proj",
        dropout="dropout",
        norm="ln_1",
        batch_first="batch_first",
        unset=("bias_k", "add_zero_attn"),
    ),
    Mlp(
        projections=("mlp.0",),
        activation="mlp.1",
        inner_dropout="mlp.2",
        out="mlp.3",
        dropout="mlp.4",
        norm="ln_2",
        absent=("mlp.5",),
    ),
    norm_first=True,
)


def _refuse_scripting(module: nn.Module) -> None:
    raise RuntimeError(
        f"torch.jit.script cannot take a fused {type(module).__name__}: use torch.export, or "
        "unpatch_model first"
    )


def _members(runner: Runner) -> dict[str, Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return runner.run(self, args, kwargs)

    return {"forward": forward, "__prepare_scriptable__": _refuse_scripting}


def _new_fused(stock: type) -> nn.Module:
    return OWN_LAYERS.classes.new(stock)


OWN_LAYERS = OwnLayers(TORCH, KINDS, (TIMM, TORCHVISION), _members, _new_fused)


def _read_sequence(reader: Reader, sequence: nn.Module, variant: None) -> Style | None:
    layers = reader.plain_layers(sequence, "", "")
    if layers is None or not reader.keeps_method(nn.Sequential, "forward", nn.Sequential):
        return None
    for index, layer in enumerate(layers):
        kind = reader.look.type_of(layer)
        runner = reader.look.member(kind, RUNNER)
        if kind not in OWN_LAYERS.classes.stock or runner.family.calls.result or runner.family.rotary:
            return None
        reader.read_layer(layer, runner.family, runner.stock, f"{index}.")
    return Style("input", is_optional=True)


_SEQUENCE = Source(TORCH, KINDS, _read_sequence)


class FusedSequential(nn.Sequential):
    """A sequence of such layers. It runs them together if all are on the kernels."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, Tensor) and input.dim() == 3:
            job = prepare(_SEQUENCE, self, input, Batch(TORCH), input.shape)
            if job is not None and job.route.is_one_plan:
                return job.run(input, None)
        return nn.Sequential.forward(self, input)


class TorchBench(Bench):
    framework = TORCH
    kinds: ModuleKinds = KINDS

    def copy(self, layer: nn.Module) -> nn.Module:
        # A hook may hold the whole model, and a copy of its table is to be empty anyway.
        tables: dict[int, Any] = {
            id(table): type(table)()
            for module in layer.modules()
            for table in map(vars(module).get, KINDS.hooks)  # type: ignore[misc]
        }
        for tensor in (*layer.parameters(), *layer.buffers()):
            if tensor.is_meta:
                ones = torch.ones_like(tensor, device="cpu")
                tables[id(tensor)] = nn.Parameter(ones, False) if isinstance(tensor, nn.Parameter) else ones
        return copy.deepcopy(layer, tables).to("cpu", torch.float64).requires_grad_(False)

    def keeping_generator(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[])

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.copy())

    def assign(self, parameter: Tensor, values: np.ndarray) -> None:
        parameter.copy_(torch.as_tensor(values))

    def gradients(self, loss: Callable[[], Tensor], leaves: Sequence[Tensor]) -> list[np.ndarray]:
        try:
            wanting = [leaf.requires_grad_() for leaf in leaves]
            return [grad.numpy() for grad in torch.autograd.grad(loss(), wanting, materialize_grads=True)]
        finally:
            for leaf in leaves:
                leaf.requires_grad_(False)

    def verify(self, layer: Any, family: Family) -> None:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            super().verify(layer, family)


verify = TorchBench().verify
