"""BERT, its copies, and the text encoders that differ from it in a few parts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlayers.encoder.families import Attention, Calls, Family, Mlp, NormKind
from fusedlayers_torch.hf.tables.base_model import ALSO_READ, CALLS, UNREAD, BaseModel, copy, modeling


def _in_chunks(owner: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Honour `chunk_size_feed_forward`. It needs whole chunks, which packed rows seldom make."""
    size, length = getattr(owner, "chunk_size_feed_forward", 0), x.shape[1]
    if size <= 0:
        return function(x)
    chunks = F.pad(x, (0, 0, 0, -length % size)).split(size, 1)
    return torch.cat([function(chunk) for chunk in chunks], 1)[:, :length]


BERT = Family(
    "BERT",
    modeling("bert"),
    "BertLayer",
    "BertModel",
    "encoder.layer",
    Attention(
        module="attention.self",
        head_size="attention_head_size",
        weights_dropout="dropout",
        projections=("attention.self.query", "attention.self.key", "attention.self.value"),
        out="attention.output.dense",
        dropout="attention.output.dropout",
        norm="attention.output.LayerNorm",
        original=lambda layer, x, mask, **kwargs: layer.attention(x, mask, **kwargs)[0],
    ),
    Mlp(
        projections=("intermediate.dense",),
        activation="intermediate.intermediate_act_fn",
        out="output.dense",
        dropout="output.dropout",
        norm="output.LayerNorm",
        original=lambda layer, x: _in_chunks(layer, layer.feed_forward_chunk, x),
        methods=("feed_forward_chunk",),
    ),
    calls=CALLS,
)

ROBERTA = copy(BERT, "RoBERTa", "roberta", "RobertaLayer", "RobertaModel")
XLM_ROBERTA = copy(BERT, "XLM-RoBERTa", "xlm_roberta", "XLMRobertaLayer", "XLMRobertaModel")
CAMEMBERT = copy(BERT, "CamemBERT", "camembert", "CamembertLayer", "CamembertModel")

LAYOUTLM = copy(BERT, "LayoutLM", "layoutlm", "LayoutLMLayer", "LayoutLMModel")._replace(
    attention=BERT.attention._replace(
        weights_dropout="attention_dropout",
        original=lambda layer, x, mask, **kwargs: layer.attention(x, attention_mask=mask, **kwargs),
    ),
    model=BaseModel(ALSO_READ),
)

DISTILBERT = Family(
    "DistilBERT",
    modeling("distilbert"),
    "TransformerBlock",
    "DistilBertModel",
    "transformer.layer",
    Attention(
        module="attention",
        head_size="attention_head_size",
        weights_dropout="dropout",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        dropout="",
        norm="sa_layer_norm",
        original=lambda layer, x, mask, **kwargs: layer.sa_layer_norm(
            layer.attention(x, attention_mask=mask, **kwargs)[0] + x
        ),
    ),
    Mlp(
        projections=("ffn.lin1",),
        activation="ffn.activation",
        out="ffn.lin2",
        dropout="ffn.dropout",
        norm="output_layer_norm",
        original=lambda layer, x: layer.output_layer_norm(_in_chunks(layer.ffn, layer.ffn, x) + x),
        methods=("ffn.ff_chunk",),
    ),
)

ALBERT = Family(
    "ALBERT",
    modeling("albert"),
    "AlbertLayer",
    "AlbertModel",
    "encoder.albert_layer_groups.*.albert_layers",
    Attention(
        module="attention",
        head_size="attention_head_size",
        weights_dropout="attention_dropout",
        projections=("attention.query", "attention.key", "attention.value"),
        out="attention.dense",
        dropout="attention.output_dropout",
        norm="attention.LayerNorm",
        original=BERT.attention.original,
    ),
    Mlp(
        projections=("ffn",),
        activation="activation",
        out="ffn_output",
        dropout="",
        norm="full_layer_layer_norm",
        original=lambda layer, x: layer.full_layer_layer_norm(_in_chunks(layer, layer.ff_chunk, x) + x),
        methods=("ff_chunk",),
    ),
    model=BaseModel(one_by_one=True),  # it calls each layer several times
)

_UNCHUNKED_MLP = BERT.mlp._replace(
    original=lambda layer, x: layer.output(layer.intermediate(x), x), methods=()
)

MPNET = Family(
    "MPNet",
    modeling("mpnet"),
    "MPNetLayer",
    "MPNetEncoder",
    "layer",
    Attention(
        module="attention.attn",
        head_size="attention_head_size",
        weights_dropout="attention.attn.dropout",
        projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        dropout="attention.dropout",
        norm="attention.LayerNorm",
        original=BERT.attention.original,
    ),
    _UNCHUNKED_MLP,
    calls=Calls(
        unused=("position_bias",),
        bias=lambda layer, x, arguments: (arguments.get("attention_mask"), arguments.get("position_bias")),
        result=lambda x, bias: (x,),
    ),
    model=BaseModel(repeats_bias=True, outer_class="MPNetModel", always_eager=True),
)

DEBERTA = Family(
    "DeBERTa",
    modeling("deberta"),
    "DebertaLayer",
    "",
    "",
    BERT.attention._replace(obstacle="its scores depend on both content and position, which has no kernel"),
    _UNCHUNKED_MLP,
    calls=Calls(unused=("relative_pos", "rel_embeddings"), result=lambda x, bias: (x, None)),
    own_norm=NormKind("variance_epsilon"),
    model=BaseModel(UNREAD, always_eager=True),
)

FAMILIES = (
    BERT,
    ROBERTA,
    XLM_ROBERTA,
    CAMEMBERT,
    copy(BERT, "ELECTRA", "electra", "ElectraLayer", "ElectraModel"),
    copy(BERT, "ERNIE", "ernie", "ErnieLayer", "ErnieModel"),
    copy(BERT, "RoCBert", "roc_bert", "RoCBertLayer", "RoCBertModel"),
    copy(BERT, "BertGeneration", "bert_generation", "BertGenerationLayer", "BertGenerationEncoder"),
    copy(BERT, "data2vec text", "data2vec", "Data2VecTextLayer", "Data2VecTextModel")._replace(
        module=f"{modeling('data2vec')}_text"
    ),
    LAYOUTLM,
    copy(LAYOUTLM, "MarkupLM", "markuplm", "MarkupLMLayer", "MarkupLMModel"),
    copy(LAYOUTLM, "ALIGN text", "align", "AlignTextLayer", "AlignTextModel"),
    copy(LAYOUTLM, "AltCLIP text", "altclip", "AltRobertaLayer", "AltRobertaModel")._replace(
        layers="encoder.layers"
    ),
    copy(LAYOUTLM, "Chinese-CLIP text", "chinese_clip", "ChineseCLIPTextLayer", "ChineseCLIPTextModel"),
    copy(LAYOUTLM, "CLAP text", "clap", "ClapTextLayer", "ClapTextModel"),
    DISTILBERT,
    ALBERT,
    MPNET,
    DEBERTA,
    copy(DEBERTA, "DeBERTa-v2", "deberta_v2", "DebertaV2Layer", ""),
)
