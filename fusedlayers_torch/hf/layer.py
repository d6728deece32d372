"""The `forward` of a fused Hugging Face layer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlayers.adapter.layer_calls import argument_defaults, unknown_argument
from fusedlayers.dispatch import PORTABLE
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import ATTENTION, MLP
from fusedlayers.encoder.families import Family
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.batch import (
    FLASH,
    MASKED,
    attentions_wanted,
    decoder_use,
    from_layer_mask,
    unknown_attention,
)
from fusedlayers_torch.hf.families import KINDS
from fusedlayers_torch.hf.flattened import BOUNDS, separated
from fusedlayers_torch.hf.shared import KEYWORD, Probe, Shared, unusable_terms
from fusedlayers_torch.hf.tables.base_model import notes

RUNNER = "_fused_runner"  # an attribute of each fused layer class
# What transformers' models and Trainer pass down to any layer.
_COMMON_KEYWORDS = (
    *("output_hidden_states", "output_attentions", "return_dict", "num_items_in_batch"),
    *("position_ids", "is_causal", "use_cache", "cache_position"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
)


def _read(reader: Reader, layer: nn.Module, variant: None) -> Style:
    runner = getattr(type(layer), RUNNER)
    runner.read_layer(reader, layer, "")
    return runner.style


_SOURCE = Source(TORCH, KINDS, _read)


def descend(module: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        children = getattr(module, "_modules", {})
        module = children[name] if name in children else getattr(module, name, None)
    return module


class LayerRunner:
    """Reads and runs any layer of one class."""

    def __init__(self, stock: Any, family: Family) -> None:
        self.stock, self.family, self.defaults = stock, family, argument_defaults(stock.forward)
        self.names = tuple(self.defaults)
        self.known = family.calls.mask, family.rotary, *family.calls.unused
        self.is_registered = notes(family).is_registered
        self.style = Style(
            "hidden_states", casts_weights=family.calls.casts_weights, whole_layers=not family.has_originals
        )

    def read_layer(self, reader: Reader, layer: nn.Module, prefix: str, windows: bool = False) -> None:
        reader.read_layer(layer, self.family, self.stock, prefix, windows)

    def unknown_argument(self, arguments: dict[str, Any]) -> str | None:
        """A stock layer gives further keywords to the attention function, which `unknown_attention` checks.

        A user's may do anything with them.
        """
        further = [name for name in arguments if name not in _COMMON_KEYWORDS] if self.is_registered else []
        return unknown_argument(arguments, (*self.names, *further), self.defaults, self.known)

    def attention_module(self, layer: nn.Module) -> Any:
        """None if it is replaced by one that has no config."""
        entry = self.family.attention
        while entry is not None:
            module = descend(layer, entry.module)
            if hasattr(module, "config") or notes(self.family).always_eager:
                return module
            entry = entry.otherwise
        return None

    def call_stock(self, layer: nn.Module, x: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
        takes_mask = mask is not None or self.family.calls.mask in self.names
        return self.stock.forward(layer, x, **{self.family.calls.mask: mask} if takes_mask else {}, **kwargs)

    def stock_layer(self, layer: nn.Module, x: Tensor, mask: Any, kwargs: dict[str, Any]) -> Tensor:
        out = self.call_stock(layer, x, mask, kwargs)
        return out[0] if self.family.calls.result else out

    def run_alone(
        self,
        layer: nn.Module,
        x: Tensor,
        batch: Batch,
        terms: dict[str, Tensor],
        mask: Any,
        kwargs: dict[str, Any],
    ) -> Tensor:
        """`mask` and `kwargs` are for the original code."""
        attention, mlp = self.family.attention.original, self.family.mlp.original

        def original(index: int, kind: str, x: Tensor) -> Tensor:
            if kind == ATTENTION and attention:
                return attention(layer, x, mask, **kwargs)
            return mlp(layer, x) if kind == MLP and mlp else self.stock_layer(layer, x, mask, kwargs)

        if "bias" in terms and batch.mask is not None:  # the kernels take one full mask
            bias, terms = terms["bias"], {name: terms[name] for name in terms if name != "bias"}
            is_boolean = batch.mask.dtype == torch.bool
            batch.mask = torch.where(batch.mask, -torch.inf, bias) if is_boolean else batch.mask + bias
            batch.note_masks()
        job: Any = prepare(_SOURCE, layer, x, batch, x.shape, None, terms)
        return job.run(x, original, terms)


def own_batch(shared: Shared, x: Tensor, mask: Any, reason: str | None, causal: bool = False) -> Batch:
    """For a layer that runs alone. The model's batch serves only if it stands for the layer's mask."""
    batch = shared.batch or Batch(TORCH)
    fits = batch.key_mask is None or batch.key_mask.shape == x.shape[:2]
    if batch.given and batch.stands_for(mask):
        if batch.key_mask is not None and not fits:
            expected, found = list(x.shape[:2]), list(batch.key_mask.shape)
            raise ValueError(f"attention_mask must have shape {expected}, but has {found}")
        if batch.reason == reason and not causal:
            return batch
    own = from_layer_mask(mask, x, shared.implementation, shared.skips, reason)
    if batch.skips_padding and not batch.given and fits and own.key_mask is None:
        # The layer's full mask says who sees whom, and the model's where the padding is.
        own = Batch(TORCH, batch.key_mask, own.mask, skips_padding=True, marks_real=True, reason=own.reason)
    own.causal = causal
    return own


def record_original(reason: str, x: Any) -> None:
    TORCH.record(ATTENTION, PORTABLE, reason, x)
    TORCH.record(MLP, PORTABLE, reason, x)


def unusual_input(x: Any) -> str | None:
    if not isinstance(x, Tensor):
        raise TypeError(f"hidden_states must be a tensor, not {type(x).__name__}")
    return None if x.dim() == 3 else "hidden_states is not [batch, length, width]"


def _of_every_position(tables: Any, length: int) -> tuple[Tensor, Tensor]:
    """From [positions, head size] tables for the last tokens; those before them are not rotated."""
    cos, sin = tables
    before = 0, 0, length - cos.shape[0], 0
    return F.pad(cos, before, value=1.0)[None], F.pad(sin, before)[None]


def _terms(
    family: Family, layer: nn.Module, x: Tensor, arguments: dict[str, Any], shared: Shared
) -> tuple[Any, Any]:
    """The layer's mask, and what `Job.run` takes besides."""
    calls, mask, terms = family.calls, arguments.get(family.calls.mask), {}
    if family.rotary and (calls.rotates is None or calls.rotates(layer)):
        tables = arguments.get(family.rotary)
        if tables is None:
            raise TypeError(f"{family.rotary} must be the pair (cos, sin), not None")
        if tables[0].dim() == 2:
            tables = shared.converted(tables, lambda tables: _of_every_position(tables, x.shape[1]))
        terms["cos"], terms["sin"] = tables
    if calls.bias:
        mask, bias = calls.bias(layer, x, arguments)
        if bias is not None:
            terms["bias"] = bias
    return mask, terms


def _unclear_to_flash(module: Any, mask: Any, arguments: dict[str, Any]) -> str | None:
    """Flash attention takes from its arguments what the others find in their masks."""
    if getattr(module, "sliding_window", None) or arguments.get(BOUNDS) is not None:
        return "the layers run one by one, and flash attention has a window or a flattened batch"
    if mask is None and arguments.get("position_ids") is not None:
        return "the layers run one by one, and flash attention may find several sequences in position_ids"
    return None


def _is_causal(module: Any, implementation: str | None, mask: Any, arguments: dict[str, Any]) -> bool:
    """Whether attention is causal by a flag. Otherwise any causality is in the mask."""
    if implementation not in FLASH and (implementation != "sdpa" or mask is not None):
        return False
    flag = arguments.get("is_causal")
    return bool(getattr(module, "is_causal", False) if flag is None else flag)


def _with_bounds(module: Any, x: Tensor, mask: Any, arguments: dict[str, Any]) -> Any:
    """The layer's mask for a flattened batch. Only flash attention would read the bounds itself."""
    implementation = module.config._attn_implementation
    is_square = mask is None or (isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[3] == x.shape[1])
    if implementation not in MASKED or not is_square:
        return mask
    causal, additive = _is_causal(module, implementation, mask, arguments), implementation == "eager"
    return separated(mask, x.shape, arguments[BOUNDS].to(x.device), causal, x.dtype if additive else None)


def _result(family: Family, out: Tensor, terms: dict[str, Tensor]) -> Any:
    return family.calls.result(out, terms.get("bias")) if family.calls.result else out


def _run_alone(
    runner: LayerRunner, layer: nn.Module, x: Any, arguments: dict[str, Any], shared: Shared | None
) -> Any:
    family, module = runner.family, runner.attention_module(layer)
    given, config = arguments.pop(family.calls.mask, None), getattr(module, "config", None)
    may_be_causal = "is_causal" not in family.attention.unset
    if config is not None and arguments.get(BOUNDS) is not None and not unusual_input(x):
        given = _with_bounds(module, x, given, arguments)
    reason = unusual_input(x) or (None if config is None else decoder_use(config, arguments, may_be_causal))
    reason = reason or runner.unknown_argument(arguments)
    if runner.is_registered and given is not None and family.calls.mask not in runner.names:
        reason = reason or f"{family.calls.mask} is given, and forward does not name it"
    if module is None and (shared is None or family.calls.bias or may_be_causal):
        reason = reason or f"{family.attention.module} is replaced"
    if reason:
        record_original(reason, x)
        return runner.call_stock(layer, x, given, arguments)

    shared = shared or Shared(None, "eager", skips=False)
    reason = family.attention.obstacle or shared.reason
    if config is not None:
        shared.implementation = config._attn_implementation
        reason = family.attention.obstacle or unknown_attention(
            shared.implementation, arguments, runner.known
        )
        reason = reason or attentions_wanted(config, arguments, module)
    implementation = shared.implementation
    causal = may_be_causal and _is_causal(module, implementation, given, arguments)
    if implementation in FLASH:
        reason = reason or _unclear_to_flash(module, given, arguments)
    elif implementation is not None and implementation not in MASKED:
        reason = reason or f"the layers run one by one, and attn_implementation is {implementation}"
    mask, terms = _terms(family, layer, x, arguments | {family.calls.mask: given}, shared)
    batch = own_batch(shared, x, mask, reason or unusable_terms(terms), causal)
    return _result(family, runner.run_alone(layer, x, batch, terms, given, arguments), terms)


def layer_forward(runner: LayerRunner) -> Callable[..., Any]:
    family, names, repeats_bias = runner.family, runner.names, notes(runner.family).repeats_bias

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        shared, arguments = kwargs.pop(KEYWORD, None), dict(zip(names, args, strict=False)) | kwargs
        if isinstance(shared, Probe):
            shared.arguments = arguments
            raise shared
        x: Any = arguments.pop(names[0], None)
        if shared is not None and shared.job is not None:
            turn = shared.turn_of(self)  # the stock loop gives every layer what it gave the first
            if turn or not (unusual_input(x) or runner.unknown_argument(arguments)):
                mask, terms = _terms(family, self, x, arguments, shared)
                if turn or shared.suits_job(x, mask, terms):
                    if repeats_bias and "bias" in terms:
                        terms["bias"] = shared.converted(terms["bias"], lambda bias: bias[:1])
                    return _result(family, shared.run_turn(turn, x, terms), terms)
            shared.give_up_job()
        return _run_alone(runner, self, x, arguments, shared)

    return forward
