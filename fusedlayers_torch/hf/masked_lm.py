"""`fused_loss=True`: in training, a masked language model's head and loss run on the labelled tokens only."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fusedlayers.adapter.layer_calls import argument_names
from fusedlayers.dispatch import PORTABLE
from fusedlayers.encoder.modules import Modules, full_name
from fusedlayers.encoder.watch import Look
from fusedlayers.ops.linear_cross_entropy import LinearCrossEntropy
from fusedlayers_torch import lora, modes
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.families import KINDS
from fusedlayers_torch.hf.layer import descend
from fusedlayers_torch.losses import linear_cross_entropy

SUFFIX = "ForMaskedLM"
FUSED_LOSS = "_fused_loss"  # an attribute of the model
_LOSSES = "transformers.loss.loss_utils"
_IGNORED = -100
_ROW_STEP = 256  # the loss is planned for each number of rows, so ignored rows are added to make it recur
_GELU = "the exact GELU"


class Head(NamedTuple):
    """Paths from the model."""

    steps: tuple[str, ...]  # what the hidden states pass through, in order
    decoder: str  # holds the weight that gives the logits
    bias: str = ""  # a parameter that is added in place of the decoder's own bias


def _steps(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(name if name == _GELU else f"{owner}.{name}" for name in names)


_ROBERTA = Head(_steps("lm_head", "dense", _GELU, "layer_norm"), "lm_head.decoder")
_DEBERTA = "lm_predictions.lm_head"
# A model has the first head whose parts are all there.
HEADS = (
    Head(("cls.predictions.transform",), "cls.predictions.decoder"),
    _ROBERTA,
    Head(("generator_predictions",), "generator_lm_head"),
    Head(("vocab_transform", "activation", "vocab_layer_norm"), "vocab_projector"),
    Head(_steps("predictions", "dense", "activation", "LayerNorm"), "predictions.decoder"),
    Head(("head",), "decoder"),
    Head(
        _steps(_DEBERTA, "dense", "transform_act_fn", "LayerNorm"),
        "deberta.embeddings.word_embeddings",
        f"{_DEBERTA}.bias",
    ),
    Head((), "lm_head"),
)
_OWN_HEADS = {"EsmForMaskedLM": _ROBERTA._replace(bias="lm_head.bias")}
_ROW_WISE = ("torch.nn.modules.", "transformers.activations.")
_MODULES = Modules(KINDS, Look())


def no_head(model: nn.Module) -> str:
    return (
        f"fused_loss has no effect on {type(model).__name__}: it needs a whole ...{SUFFIX} model of a "
        "supported family. In a head of your own, call functional.linear_cross_entropy."
    )


def _head_of(model: nn.Module, stock: type) -> Head | None:
    heads = (_OWN_HEADS[stock.__name__],) if stock.__name__ in _OWN_HEADS else HEADS
    for head in heads:
        paths = [path for path in (*head.steps, head.decoder) if path != _GELU]
        if all([descend(model, path) is not None for path in paths]):
            return head
    return None


def _change(module: nn.Module, path: str, home: str) -> str | None:
    """Why this part of the head has to see the whole batch, if it has to."""
    name = full_name(type(module))
    is_known = name == lora.LINEAR or name.startswith((f"{home}.", *_ROW_WISE))
    change = (
        None
        if isinstance(module, nn.ModuleDict | nn.ParameterDict)
        else _MODULES.change(module, path, is_known)
    )
    for child_name, child in module.named_children():
        change = change or _change(child, f"{path}.{child_name}", home)
    return change


def _obstacle(model: Any, stock: Any, head: Head | None, home: str, by_type: bool) -> str | None:
    """With `by_type`, the model takes its loss function from transformers' table."""
    if head is None or not _MODULES.keeps_method(stock, "forward", stock):
        return "the head or its forward is replaced"
    for name, child in model.named_children():
        if child is not model.base_model and (change := _change(child, name, home)):
            return change
    decoder = descend(model, head.decoder)
    if not isinstance(decoder, nn.Embedding) and (change := _MODULES.linear_change(decoder, head.decoder)):
        return change
    if head.bias and getattr(decoder, "bias", None) is not None:
        return f"{head.decoder} has a second bias"
    loss = model._modules.get("mlm_loss_fct")
    is_usual = loss is None or (
        type(loss) is nn.CrossEntropyLoss
        and (loss.weight, loss.ignore_index, loss.reduction, loss.label_smoothing)
        == (None, _IGNORED, "mean", 0)
    )
    if (
        not is_usual
        or "_loss_function" in vars(model)
        or (by_type and model.loss_function is not sys.modules[_LOSSES].ForMaskedLMLoss)
        or vars(model).get("sparse_pred_ignore_index", _IGNORED) != _IGNORED
    ):
        return "the loss function is replaced"
    return modes.global_hooks()


def loss_forward(stock: Any) -> Callable[..., Any]:
    names, code = argument_names(stock.forward), inspect.unwrap(stock.forward)
    home = code.__module__
    output_class = sys.modules[home].MaskedLMOutput
    # Such a model hands its keywords to the loss, as the Trainer's count over all accumulated batches.
    takes_options = "loss_function" in code.__code__.co_names

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        labels = arguments.pop("labels", None)
        if not (self.training and self.__dict__.get(FUSED_LOSS) and isinstance(labels, Tensor)):
            return stock.forward(self, *args, **kwargs)
        head: Any = _head_of(self, stock)
        if reason := _obstacle(self, stock, head, home, takes_options):
            out = stock.forward(self, *args, **kwargs)
            TORCH.record(LinearCrossEntropy.name, PORTABLE, reason, labels)
            return out

        decoder, return_dict = descend(self, head.decoder), arguments.pop("return_dict", None)
        labels = labels.to(decoder.weight.device).reshape(-1)
        options = arguments if takes_options else {}
        ignored, count = options.get("ignore_index", _IGNORED), options.get("num_items_in_batch")
        # Found now, while the wait for the device costs least. A graph takes every row through the steps.
        may_wait = TORCH.may_synchronize(labels) and not modes.transform_in_progress(labels)
        labelled = (labels != ignored).nonzero()[:, 0] if may_wait else None
        encoded = self.base_model(**arguments, return_dict=True)
        rows = encoded[0].flatten(0, -2)
        if len(rows) != len(labels):
            raise ValueError(
                f"labels must have one entry for each of the {len(rows)} tokens, but has {len(labels)}"
            )
        if labelled is not None:
            rows, labels = rows.index_select(0, labelled), labels.index_select(0, labelled)
        for step in head.steps:
            rows = F.gelu(rows) if step == _GELU else descend(self, step)(rows)
        if labelled is not None:
            spare = -len(labels) % _ROW_STEP
            rows, labels = F.pad(rows, (0, 0, 0, spare)), F.pad(labels, (0, spare), value=ignored)
        loss = linear_cross_entropy(
            rows,
            decoder.weight,
            labels,
            linear_bias=descend(self, head.bias) if head.bias else decoder.bias,
            ignore_index=ignored,
            n_valid=count.to(rows.device) if isinstance(count, Tensor) else count,
        )
        out = output_class(
            loss=loss.float() if takes_options else loss,
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )
        return out if (self.config.return_dict if return_dict is None else return_dict) else out.to_tuple()

    return forward
