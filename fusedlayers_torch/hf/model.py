"""The `forward` of a base model with fused layers: it reads the 2-D mask, which the layers never see."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers import dispatch
from fusedlayers.adapter.layer_calls import argument_names
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.families import Family
from fusedlayers.encoder.finder import Finder
from fusedlayers.encoder.job import Job
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_torch import compat, modes
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.batch import (
    MASKED,
    attentions_wanted,
    decoder_use,
    from_layer_mask,
    from_visible,
    stock_mask,
    unknown_attention,
)
from fusedlayers_torch.hf.families import KINDS
from fusedlayers_torch.hf.flattened import BOUNDS, flat_batch, separated
from fusedlayers_torch.hf.layer import RUNNER, descend
from fusedlayers_torch.hf.shared import KEYWORD, NeedsStockMasks, Shared
from fusedlayers_torch.hf.tables.base_model import (
    ALWAYS,
    IN_EACH_LAYER,
    KEYS_ONLY,
    STRUCTURED,
    UNREAD,
    notes,
)
from fusedlayers_torch.hf.text import TEXT_MODELS, output_maker, table_ids, takes_ids

# Attributes of the base model. With the second, its head reads padding in a call that has no `input_ids`.
SKIP_PADDING, NEEDS_IDS = "_skip_padding", "_skip_padding_needs_ids"
_MASK = "attention_mask"
_MASK_MAKERS = (
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
)


_Windows = tuple[int | None, tuple[str, ...]]  # their size, and the type of each layer


def _windows(config: Any) -> _Windows:
    return getattr(config, "sliding_window", None), tuple(getattr(config, "layer_types", None) or ())


def fused_layers(model: Any, family: Family) -> Sequence[nn.Module] | None:
    """The model's layers, if all are fused. FSDP's and checkpointing's wrappers pass the attribute on."""
    path, has_groups, inner = family.layers.partition(".*.")
    layers = list(descend(model, path) or ())
    layers = [layer for group in layers for layer in descend(group, inner) or ()] if has_groups else layers
    for layer in layers:
        # Accelerate replaces `forward` to move a layer's arguments to its device, but cannot move a Batch.
        if not hasattr(layer, RUNNER) or "forward" in layer.__dict__:
            return None
    return layers or None


class ModelReader:
    """Reads all the layers of a base model as one stack."""

    def __init__(self, stock: type, family: Family) -> None:
        self.stock, self.family, self.text = stock, family, TEXT_MODELS.get(family.name)
        self.home, self.notes = family.module or stock.__module__, notes(family)
        self.source = Source(TORCH, KINDS, self._read)

    def _masks_are_known(
        self, reader: Reader, model: Any, layers: list[Any], causal: bool, windows: _Windows
    ) -> bool:
        """Whether `causal` and the layers' windows say all that the stock masks would."""
        finder = Finder(reader, model, self.home)
        finder.require_functions(_MASK_MAKERS)
        finder.require_methods(["_create_attention_masks"], self.stock)
        entry, (window, kinds) = self.family.attention, windows
        for index, layer in enumerate(layers if self.notes.mask == STRUCTURED else ()):
            attention = Finder(reader, layer, self.home).container(entry.module)
            own = attention is not None and entry.window and reader.setting(attention, entry.window)
            if own and own not in (window, (window or 0) + 1):  # releases differ in which end they count
                return False
            name = self.notes.layer_type
            kind = (reader.setting(layer, name),) if name else kinds[index : index + 1]
            if entry.window and kind != ("sliding_attention" if own else "full_attention",):
                return False
            if (
                attention
                and self.notes.causal == IN_EACH_LAYER
                and reader.setting(attention, "is_causal") != causal
            ):
                return False
        return finder.reason is None

    def _read(self, reader: Reader, model: nn.Module, variant: tuple[bool, bool, _Windows]) -> Style | None:
        family, text, stock, (with_embeddings, causal, windows) = self.family, self.text, self.stock, variant
        layers = reader.plain_layers(model, family.layers, self.home)
        if layers is None or not reader.keeps_method(stock, "forward", stock):
            return None
        runners = [reader.look.member(reader.look.type_of(layer), RUNNER) for layer in layers]
        is_shared = len({id(layer) for layer in layers}) < len(layers)  # it could not tell its turn
        if is_shared or any([runner is None for runner in runners]):
            return None
        if self.notes.mask not in (KEYS_ONLY, UNREAD) and not self._masks_are_known(
            reader, model, layers, causal, windows
        ):
            return None
        holder = descend(model, family.layers.rpartition(".")[0])
        flags = [reader.setting(module, "gradient_checkpointing") for module in (holder, *layers)]
        checkpoints = any(flags) and any([reader.setting(layer, "training") for layer in layers])
        embeds = with_embeddings and not checkpoints
        if embeds and text and reader.is_stock(model, self.home, [text.embeddings], text.methods, stock):
            reader.read_embeddings(model, self.home, text.tables, text.norm, text.dropout)
        called = () if reader.embeddings else [part for part in (holder, *layers) if part is not model]
        if any([reader.look.own(part, compat.COMPILED_CALL) is not None for part in called]):
            return None  # compiled code cannot take its turn in a job that was made outside it
        for index, (layer, runner) in enumerate(zip(layers, runners, strict=True)):
            runner.read_layer(reader, layer, f"{family.layers}.{index}.", windows=True)
        return Style("hidden_states", splits_every_layer=checkpoints, is_optional=True)

    def weight(self, layers: Sequence[nn.Module]) -> Tensor | None:
        """One that has the dtype and device of the hidden states, which do not exist yet."""
        entry, weight = self.family.mlp, None
        while entry is not None and weight is None:
            weight, entry = getattr(descend(layers[0], entry.out), "weight", None), entry.otherwise
        return weight if isinstance(weight, Tensor) and weight.is_floating_point() else None

    def job(
        self, model: Any, layers: Sequence[nn.Module], batch: Batch, grid: Sequence[int], embeds: bool
    ) -> Job | None:
        """Only if every block runs on the same kernels."""
        like, drop = self.weight(layers), self.notes.layer_drop
        if like is None or batch.reason or TORCH.conditions(like).reason:
            return None
        if self.notes.one_by_one or (drop and model.training and drop(model) > 0):
            return None
        if dispatch.NKI in dispatch.named_backends:  # it needs the hidden states' shape
            return None
        windows = _windows(model.config) if self.family.attention.window else (None, ())
        job = prepare(self.source, model, like, batch, grid, (embeds, batch.causal, windows))
        return job if job is not None and job.route.is_one_plan else None


def _with_mask(
    names: Sequence[str], args: tuple, kwargs: dict[str, Any], mask: Any
) -> tuple[tuple, dict[str, Any]]:
    index = names.index(_MASK)
    if len(args) > index:
        return (*args[:index], mask, *args[index + 1 :]), kwargs
    return args, kwargs | {_MASK: mask}


def _skips_padding(model: nn.Module, arguments: dict[str, Any]) -> bool:
    if not model.__dict__.get(SKIP_PADDING):
        return False
    lacks_ids = model.__dict__.get(NEEDS_IDS) and arguments.get("input_ids") is None
    if lacks_ids:
        TORCH.warn_once(
            "skip_padding has no effect on a call with inputs_embeds, since the classifier then pools the "
            "last position, padded or not."
        )
    return not lacks_ids


class _Call:
    """One call of a base model."""

    def __init__(
        self,
        reader: ModelReader,
        model: Any,
        layers: Sequence[nn.Module],
        arguments: dict[str, Any],
        source: Tensor,
    ) -> None:
        self.reader, self.model, self.layers, self.arguments, self.source = (
            reader,
            model,
            layers,
            arguments,
            source,
        )
        config, self.notes = model.config, reader.notes
        self.implementation = "eager" if self.notes.always_eager else config._attn_implementation
        self.skips = _skips_padding(model, arguments)
        self.reason = attentions_wanted(config, arguments)
        self.mask: Any = None if self.notes.mask == UNREAD else arguments.get(_MASK)
        self.causal = self.notes.causal == ALWAYS or (
            self.notes.causal == IN_EACH_LAYER and not config.__dict__.get("use_bidirectional_attention")
        )
        self.is_2d = isinstance(self.mask, Tensor) and self.mask.dim() == 2
        self.additive: torch.dtype | None = None  # the dtype of the stock masks, unless they are boolean
        if self.is_2d and self.implementation in ("eager", None):
            weight = None if reader.family.calls.casts_weights else reader.weight(layers)
            self.additive = model.dtype if weight is None else weight.dtype

    def _may_run_flat(self) -> bool:
        """A hook would split the stack, and FSDP's must not see a call that is broken off."""
        takes_any_mask = self.notes.mask in (KEYS_ONLY, STRUCTURED)
        return takes_any_mask and not self.reason and not self.layers[0]._forward_pre_hooks

    def batch(self) -> Batch | None:
        """None if only the masks that the layers get can tell."""
        mask, arguments, source = self.mask, self.arguments, self.source
        has_bounds = arguments.get(BOUNDS) is not None
        if self.is_2d and not has_bounds:
            self.mask = mask = mask.to(source.device)
            batch = from_visible(mask, self.additive, self.skips and mask.numel() > 0, self.reason)
        elif self.notes.outer_class and isinstance(mask, Tensor) and mask.shape[1:3] == (1, 1):
            batch = from_layer_mask(mask, source, self.implementation, self.skips, self.reason)
            batch.given = (mask,)
        elif mask is not None:
            return None
        elif not has_bounds and arguments.get("position_ids") is None:
            batch = Batch(TORCH, reason=self.reason)
        elif source.shape[0] == 1 and self._may_run_flat():
            return flat_batch(self.model, self.reader.stock, arguments, source, self.causal)
        else:  # the positions may put several sequences in a row
            return None
        batch.causal = self.causal
        return batch

    def job(self, batch: Batch | None) -> Job | None:
        arguments, settings, source, text = (
            self.arguments,
            self.model.config.__dict__,
            self.source,
            self.reader.text,
        )
        # Hidden states are captured between the layers, and GTE runs no more layers than its config counts.
        states_wanted = arguments.get("output_hidden_states", settings.get("output_hidden_states"))
        is_whole = len(self.layers) <= settings.get("num_hidden_layers", len(self.layers))
        if batch is None or not is_whole or states_wanted or modes.transform_in_progress(source):
            return None
        flag = arguments.get("is_causal", settings.get("is_causal")) if self.notes.causal else None
        if flag is False or (flag and not self.causal):
            return None
        embeds = (
            text is not None
            and batch.flat_rows is None
            and (self.mask is None or self.mask.shape == source.shape)
        )
        embeds = embeds and not arguments.get("debug_io") and takes_ids(text, arguments)  # type: ignore[arg-type]
        return self.reader.job(self.model, self.layers, batch, source.shape, embeds)


def model_forward(stock: Any, family: Family) -> Callable[..., Any]:
    reader, names = ModelReader(stock, family), argument_names(stock.forward)
    text, mask_use = reader.text, reader.notes.mask
    output = text and output_maker(text, family)
    parameters = inspect.signature(stock.forward).parameters.values()
    passes_keywords = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)

    def run_stock(
        self: Any, call: _Call, batch: Batch | None, job: Job | None, args: tuple, kwargs: Any
    ) -> Any:
        is_flat = batch is not None and batch.flat_rows is not None
        shared = Shared(
            None if is_flat else batch, call.implementation, call.skips, job, call.layers, call.reason
        )
        shared.takes_no_mask = mask_use == UNREAD
        is_exact = mask_use == KEYS_ONLY and call.implementation in (*MASKED, None) and not is_flat
        if batch is not None and is_exact and not batch.given:
            batch.given = (stock_mask(call.mask, call.additive) if call.is_2d else None,)
            args, kwargs = _with_mask(names, args, kwargs, batch.given[0]) if call.is_2d else (args, kwargs)
        elif job is not None and not is_exact and mask_use in (KEYS_ONLY, STRUCTURED):
            shared.has_stock_masks = False  # any 4-D mask keeps the model from building square ones
            args, kwargs = _with_mask(
                names, args, kwargs, call.source.new_empty((1, 1, 1, 0), dtype=torch.bool)
            )
        return stock.forward(self, *args, **kwargs, **{KEYWORD: shared})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        config, source, layers = self.config, arguments.get(names[0]), fused_layers(self, family)
        source = arguments.get("inputs_embeds") if source is None else source
        if (
            layers is None
            or not passes_keywords
            or not isinstance(source, Tensor)
            or source.dim() < 2
            or decoder_use(config, arguments, bool(reader.notes.causal))
            or unknown_attention(config._attn_implementation, arguments)
        ):
            return stock.forward(self, *args, **kwargs)

        call = _Call(reader, self, layers, arguments, source)
        batch = call.batch()
        job = call.job(batch)
        if text and output and job is not None and job.route.embeds:
            leg, ids = job.route.legs[0], table_ids(text, self, arguments)
            states = job.run_pieces(leg.pieces, ids, job.shared_inputs(leg, job.parameters[0]))
            return output(self, states, arguments.get("return_dict", config.__dict__.get("return_dict")))
        try:
            return run_stock(self, call, batch, job, args, kwargs)
        except NeedsStockMasks:
            return run_stock(self, call, batch, None, args, kwargs)

    return forward


def outer_forward(stock: Any) -> Callable[..., Any]:
    """For a `BaseModel.outer_class`: its layers get a mask of keys, in which padding can be found."""
    names = argument_names(stock.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments, weight = dict(zip(names, args, strict=False)) | kwargs, self.get_input_embeddings().weight
        mask, bounds, ids = arguments.get(_MASK), arguments.get(BOUNDS), arguments.get("input_ids")
        ids = arguments.get("inputs_embeds") if ids is None else ids
        if isinstance(mask, Tensor) and mask.dim() == 2:
            mask = stock_mask(mask.to(weight.device), weight.dtype)
        if bounds is not None and ids is not None:
            mask = separated(mask, ids.shape, bounds.to(weight.device), False, weight.dtype)
        args, kwargs = _with_mask(names, args, kwargs, mask)
        return stock.forward(self, *args, **kwargs)

    return forward
