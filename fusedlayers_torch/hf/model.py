"""The `forward` of a base model with fused layers: it reads the 2-D mask, which the layers never see."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers import dispatch
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.families import Family
from fusedlayers.encoder.job import Job
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_torch import modes
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.batch import (
    attentions_wanted,
    decoder_use,
    from_visible,
    stock_mask,
    unknown_attention,
)
from fusedlayers_torch.hf.families import KINDS
from fusedlayers_torch.hf.layer import RUNNER
from fusedlayers_torch.hf.shared import KEYWORD, Shared
from fusedlayers_torch.hf.text import TEXT_MODELS, output_maker, table_ids, takes_ids

SKIP_PADDING = "_skip_padding"  # an attribute of the base model


def _descend(module: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        module = (
            module._modules[name] if name in getattr(module, "_modules", ()) else getattr(module, name, None)
        )
    return module


def fused_layers(model: Any, family: Family) -> Sequence[nn.Module] | None:
    """The model's layers, if all are fused. FSDP's and checkpointing's wrappers pass the attribute on."""
    layers = list(_descend(model, family.layers) or ())
    for layer in layers:
        # Accelerate replaces `forward` to move a layer's arguments to its device, but cannot move a Batch.
        if not hasattr(layer, RUNNER) or "forward" in layer.__dict__:
            return None
    return layers or None


class ModelReader:
    """Reads all the layers of a base model as one stack."""

    def __init__(self, stock: type, family: Family) -> None:
        self.stock, self.family, self.text = stock, family, TEXT_MODELS.get(family.name)
        self.home = family.module or stock.__module__
        self.source = Source(TORCH, KINDS, self._read)

    def _read(self, reader: Reader, model: nn.Module, with_embeddings: bool) -> Style | None:
        family, text, stock = self.family, self.text, self.stock
        layers = reader.plain_layers(model, family.layers, self.home)
        if layers is None or not reader.keeps_method(stock, "forward", stock):
            return None
        runners = [reader.look.member(reader.look.type_of(layer), RUNNER) for layer in layers]
        is_shared = len({id(layer) for layer in layers}) < len(layers)  # it could not tell its turn
        if is_shared or any([runner is None for runner in runners]):
            return None
        holder = _descend(model, family.layers.rpartition(".")[0])
        flags = [reader.setting(module, "gradient_checkpointing") for module in (holder, *layers)]
        checkpoints = any(flags) and any([reader.setting(layer, "training") for layer in layers])
        embeds = with_embeddings and not checkpoints
        if embeds and text and reader.is_stock(model, self.home, [text.embeddings], text.methods, stock):
            reader.read_embeddings(model, self.home, text.tables, text.norm, text.dropout)
        for index, (layer, runner) in enumerate(zip(layers, runners, strict=True)):
            runner.read_layer(reader, layer, f"{family.layers}.{index}.")
        return Style("hidden_states", splits_every_layer=checkpoints, is_optional=True)

    def weight(self, layers: Sequence[nn.Module]) -> Tensor | None:
        """One that has the dtype and device of the hidden states, which do not exist yet."""
        weight = getattr(_descend(layers[0], self.family.mlp.out), "weight", None)
        return weight if isinstance(weight, Tensor) and weight.is_floating_point() else None

    def job(
        self, model: nn.Module, layers: Sequence[nn.Module], batch: Batch, grid: Sequence[int], embeds: bool
    ) -> Job | None:
        """Only if every block runs on the same kernels."""
        like = self.weight(layers)
        if like is None or batch.reason or TORCH.conditions(like).reason:
            return None
        if dispatch.NKI in dispatch.named_backends:  # it needs the hidden states' shape
            return None
        job = prepare(self.source, model, like, batch, grid, embeds)
        return job if job is not None and job.route.is_one_plan else None


def model_forward(stock: Any, family: Family) -> Callable[..., Any]:
    reader, names = ModelReader(stock, family), tuple(inspect.signature(stock.forward).parameters)[1:]
    text, mask_index = reader.text, names.index("attention_mask")
    output = text and output_maker(text, family)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        config, mask, source = self.config, arguments.get("attention_mask"), arguments.get(names[0])
        source = arguments.get("inputs_embeds") if source is None else source
        settings, implementation, layers = (
            config.__dict__,
            config._attn_implementation,
            fused_layers(self, family),
        )
        if (
            layers is None
            or not isinstance(source, Tensor)
            or source.dim() < 2
            or decoder_use(config, arguments)
            or unknown_attention(implementation, arguments)
        ):
            return stock.forward(self, *args, **kwargs)

        skips, reason = bool(self.__dict__.get(SKIP_PADDING)), attentions_wanted(config, arguments)
        batch, job, additive = None, None, None
        if isinstance(mask, Tensor) and mask.dim() == 2:
            additive = None if implementation == "sdpa" else _hidden_dtype(self)
            mask = mask.to(source.device)
            batch = from_visible(mask, additive, skips and mask.numel() > 0, reason)
        elif (
            mask is None and arguments.get("position_ids") is None
        ):  # they may put several sequences in a row
            batch = Batch(TORCH, reason=reason)
        # Hidden states are captured between the layers, and GTE runs no more layers than its config counts.
        states_wanted = arguments.get("output_hidden_states", settings.get("output_hidden_states"))
        is_whole = len(layers) <= settings.get("num_hidden_layers", len(layers))
        if batch is not None and is_whole and not states_wanted and not modes.transform_in_progress(source):
            fits = mask is None or mask.shape == source.shape
            embeds = (
                text is not None and fits and not arguments.get("debug_io") and takes_ids(text, arguments)
            )
            job = reader.job(self, layers, batch, source.shape, embeds)
        if text and output and job is not None and job.route.embeds:
            leg, ids = job.route.legs[0], table_ids(text, self, arguments)
            states = job.run_pieces(leg.pieces, ids, job.shared_inputs(leg, job.parameters[0], {}))
            return output(self, states, arguments.get("return_dict", settings.get("return_dict")))

        if batch is not None:
            mask = None if mask is None else stock_mask(mask, additive)
            batch.given = (mask,)
            if len(args) > mask_index:
                args = (*args[:mask_index], mask, *args[mask_index + 1 :])
            else:
                kwargs["attention_mask"] = mask
        kwargs[KEYWORD] = Shared(batch, implementation, skips, job, layers, reason)
        return stock.forward(self, *args, **kwargs)

    return forward


def _hidden_dtype(model: Any) -> torch.dtype:
    weight = getattr(model.get_input_embeddings(), "weight", None)  # DataParallel's replicas have no `dtype`
    return weight.dtype if isinstance(weight, Tensor) and weight.is_floating_point() else model.dtype
