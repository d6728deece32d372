"""The supported families of transformers, as data. `fusedlayers/encoder/families.py` explains the fields."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlayers.encoder.families import Attention, Family, Mlp, NormKind
from fusedlayers_torch import kinds

KINDS = kinds.KINDS._replace(
    norms={
        **kinds.KINDS.norms,
        nn.RMSNorm: NormKind("eps", "normalized_shape", rms=True),
        "RMSNorm": NormKind("variance_epsilon", rms=True),
    },
    activations=(
        *kinds.KINDS.activations,
        ("transformers.activations.GELUActivation", "gelu"),
        ("transformers.activations.GELUTanh", "gelu_tanh"),
        ("transformers.activations.NewGELUActivation", "gelu_tanh"),
        ("transformers.activations.SiLUActivation", "silu"),
    ),
    idle_hooks=("output_capturing_hook",),  # transformers leaves these after `output_hidden_states=True`
)

BERT = Family(
    "BERT",
    "transformers.models.bert.modeling_bert",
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
)

ROBERTA = BERT._replace(
    name="RoBERTa",
    module="transformers.models.roberta.modeling_roberta",
    layer_class="RobertaLayer",
    model_class="RobertaModel",
)

XLM_ROBERTA = BERT._replace(
    name="XLM-RoBERTa",
    module="transformers.models.xlm_roberta.modeling_xlm_roberta",
    layer_class="XLMRobertaLayer",
    model_class="XLMRobertaModel",
)

DISTILBERT = Family(
    "DistilBERT",
    "transformers.models.distilbert.modeling_distilbert",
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

VIT = Family(
    "ViT",
    "transformers.models.vit.modeling_vit",
    "ViTLayer",
    "ViTModel",
    "layers",
    Attention(
        module="attention",
        head_size="head_dim",
        weights_dropout="attention_dropout",
        projections=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        out="attention.o_proj",
        dropout="dropout",
        norm="layernorm_before",
        original=lambda layer, x, mask, **kwargs: (
            x + layer.dropout(layer.attention(layer.layernorm_before(x), mask, **kwargs)[0])
        ),
    ),
    Mlp(
        projections=("mlp.fc1",),
        activation="mlp.activation_fn",
        out="mlp.fc2",
        dropout="dropout",
        norm="layernorm_after",
        original=lambda layer, x: x + layer.dropout(layer.mlp(layer.layernorm_after(x))),
    ),
    norm_first=True,
)

GTE = Family(
    "GTE",
    "transformers.models.gte.modeling_gte",
    "GteLayer",
    "GteModel",
    "layers",
    Attention(
        module="self_attn",
        head_size="head_dim",
        weights_dropout="attention_dropout",
        projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.o_proj",
        dropout="post_attention_dropout",
        norm="post_attention_layernorm",
        original=lambda layer, x, mask, **kwargs: layer.post_attention_layernorm(
            x + layer.post_attention_dropout(layer.self_attn(x, attention_mask=mask, **kwargs)[0])
        ),
    ),
    Mlp(
        projections=("mlp.up_proj", "mlp.gate_proj"),
        activation="mlp.act_fn",
        inner_dropout="mlp.dropout",
        out="mlp.down_proj",
        dropout="post_mlp_dropout",
        norm="post_mlp_layernorm",
        gated=True,
        original=lambda layer, x: layer.post_mlp_layernorm(x + layer.post_mlp_dropout(layer.mlp(x))),
    ),
    rotary="position_embeddings",
)

GTE_REMOTE = Family(
    "GTE's remote code (NewModel)",
    "",
    "NewLayer",
    "NewModel",
    "encoder.layer",
    Attention(
        module="attention",
        head_size="attention_head_size",
        weights_dropout="dropout",
        projections=("attention.qkv_proj",),
        out="attention.o_proj",
        dropout="hidden_dropout",
        norm="attn_ln",
        original=lambda layer, x, mask, **kwargs: layer.attn_ln(
            x + _optionally(layer.hidden_dropout, layer.attention(x, mask, **kwargs)[0])
        ),
    ),
    Mlp(
        projections=("mlp.up_gate_proj",),
        activation="mlp.act_fn",
        inner_dropout="mlp.hidden_dropout",
        out="mlp.down_proj",
        dropout="hidden_dropout",
        norm="mlp_ln",
        gated=True,
        original=lambda layer, x: layer.mlp_ln(x + _optionally(layer.hidden_dropout, layer.mlp(x))),
    ),
)

FAMILIES = (BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, VIT, GTE, GTE_REMOTE)


def _in_chunks(owner: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Honour `chunk_size_feed_forward`. It needs whole chunks, which packed rows seldom make."""
    size, length = getattr(owner, "chunk_size_feed_forward", 0), x.shape[1]
    if size <= 0:
        return function(x)
    chunks = F.pad(x, (0, 0, 0, -length % size)).split(size, 1)
    return torch.cat([function(chunk) for chunk in chunks], 1)[:, :length]


def _optionally(module: Callable[[Tensor], Tensor] | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)
