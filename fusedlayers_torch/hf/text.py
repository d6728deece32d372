"""Text models whose embeddings run in the stack's plan, so that their own `forward` is not called at all."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlayers.encoder.families import Family
from fusedlayers.ops.encoder.embeddings import by_position
from fusedlayers_torch.hf import families
from fusedlayers_torch.hf.tables import bert
from fusedlayers_torch.host import PLAIN_TYPES


class TextModel(NamedTuple):
    tables: tuple[tuple[str, str], ...]  # each table's path, and the argument that holds its ids
    output_class: str  # in the family's module
    # The default positions, from the embeddings module and `input_ids`, unless they are its `position_ids`.
    positions: Callable[[Any, Tensor], Tensor] | None = None
    methods: tuple[str, ...] = ()  # that the stock `forward` calls
    embeddings: str = "embeddings"
    norm: str = "embeddings.LayerNorm"
    dropout: str = "embeddings.dropout"


_WORDS = "embeddings.word_embeddings", "input_ids"
_TYPES = "embeddings.token_type_embeddings", "token_type_ids"
_POSITIONS = "embeddings.position_embeddings", "position_ids"

_BERT = TextModel(
    (_WORDS, _TYPES, _POSITIONS),
    "BaseModelOutputWithPoolingAndCrossAttentions",
    methods=("_create_attention_masks",),
)
_ROBERTA = _BERT._replace(
    positions=lambda embeddings, ids: embeddings.create_position_ids_from_input_ids(
        ids, embeddings.padding_idx
    )
)
TEXT_MODELS = {
    families.BERT.name: _BERT,
    families.ROBERTA.name: _ROBERTA,
    families.XLM_ROBERTA.name: _ROBERTA,
    bert.CAMEMBERT.name: _ROBERTA,
    families.DISTILBERT.name: TextModel((_WORDS, _POSITIONS), "BaseModelOutput"),
}


def takes_ids(text: TextModel, arguments: dict[str, Any]) -> bool:
    """Whether the call gives token ids, in a form that the lookup kernel reads."""
    words = arguments.get("input_ids")
    if words is None or arguments.get("inputs_embeds") is not None:
        return False
    for _, name in text.tables:
        ids = arguments.get(name)
        if ids is not None and not (
            type(ids) in PLAIN_TYPES
            and ids.dtype in (torch.int64, torch.int32)
            and ids.dim() == 2
            and ids.shape[1] == words.shape[1]
            and (ids.shape[0] == words.shape[0] or ids.shape[0] == 1)
        ):
            return False
    return words.numel() > 0


def table_ids(text: TextModel, model: Any, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """With the stock model's defaults for those that are not given."""
    embeddings = model._modules[text.embeddings]
    ids = {name: arguments[name] for _, name in text.tables if arguments.get(name) is not None}
    positions = ids.get("position_ids")
    name_of: Callable[[str], str] = str
    if positions is None and text.positions:
        positions = text.positions(embeddings, ids["input_ids"])
    elif positions is None:
        positions, name_of = embeddings.position_ids, by_position
    ids[name_of("position_ids")] = positions
    if _TYPES in text.tables and "token_type_ids" not in ids:
        types = embeddings.token_type_ids
        if name_of is by_position and positions.shape != types.shape:  # only one buffer was made longer
            positions, name_of = positions[:, : ids["input_ids"].shape[1]], str
        ids[name_of("token_type_ids")] = types.take(positions.long())
    return ids


def output_maker(text: TextModel, family: Family) -> Callable[[Any, Tensor, Any], Any]:
    output_class = getattr(sys.modules[family.module], text.output_class)

    def output(model: Any, states: Tensor, return_dict: Any) -> Any:
        pooler = model._modules.get("pooler")
        pooled = {} if pooler is None else {"pooler_output": pooler(states)}
        return (
            (states, *pooled.values())
            if return_dict is False
            else output_class(last_hidden_state=states, **pooled)
        )

    return output
