"""Text models with rotary positions."""

from collections.abc import Callable

from torch import Tensor

from fusedlayers.encoder.families import Attention, Branch, Family, Mlp, NormKind
from fusedlayers_torch.hf.tables.base_model import (
    ALSO_READ,
    CALLS,
    IN_EACH_LAYER,
    STRUCTURED,
    BaseModel,
    copy,
    modeling,
)
from fusedlayers_torch.hf.tables.bert import BERT


def _optionally(module: Callable[[Tensor], Tensor] | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)


GTE = Family(
    "GTE",
    modeling("gte"),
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
    calls=CALLS,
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

NOMIC_BERT = copy(GTE, "NomicBERT", "nomic_bert", "NomicBertLayer", "NomicBertModel")._replace(
    mlp=GTE.mlp._replace(inner_dropout="")
)

JINA = copy(GTE, "Jina v3", "jina_embeddings_v3", "JinaEmbeddingsV3Layer", "JinaEmbeddingsV3Model")._replace(
    mlp=GTE.mlp._replace(
        projections=("mlp.fc1",), activation="mlp.activation_fn", inner_dropout="", out="mlp.fc2", gated=False
    )
)

MODERNBERT = Family(
    "ModernBERT",
    modeling("modernbert"),
    "ModernBertEncoderLayer",
    "ModernBertModel",
    "layers",
    Attention(
        module="attn",
        head_size="head_dim",
        weights_dropout="attention_dropout",
        projections=("attn.Wqkv",),
        out="attn.Wo",
        dropout="attn.out_drop",
        norm="attn_norm",
        original=lambda layer, x, mask, **kwargs: (
            x + layer.attn(layer.attn_norm(x), attention_mask=mask, **kwargs)[0]
        ),
        scale="",
        window="sliding_window",
    ),
    Mlp(
        projections=("mlp.Wi",),
        activation="mlp.act",
        inner_dropout="mlp.drop",
        out="mlp.Wo",
        dropout="",
        norm="mlp_norm",
        gated=True,
        gate_first=True,
        original=lambda layer, x: x + layer.mlp(layer.mlp_norm(x)),
    ),
    norm_first=True,
    rotary="position_embeddings",
    model=BaseModel(STRUCTURED, layer_type="attention_type"),
)

EUROBERT = Family(
    "EuroBERT",
    modeling("eurobert"),
    "EuroBertDecoderLayer",
    "EuroBertModel",
    "layers",
    GTE.attention._replace(dropout="", norm="input_layernorm", original=None),
    NOMIC_BERT.mlp._replace(dropout="", norm="post_attention_layernorm", original=None),
    norm_first=True,
    rotary="position_embeddings",
    calls=CALLS,
    own_norm=NormKind("variance_epsilon", rms=True),
)

QWEN3 = copy(EUROBERT, "Qwen3", "qwen3", "Qwen3DecoderLayer", "Qwen3Model")._replace(
    attention=EUROBERT.attention._replace(
        unset=(), window="sliding_window", head_norms=("self_attn.q_norm", "self_attn.k_norm")
    ),
    model=BaseModel(STRUCTURED, causal=IN_EACH_LAYER),
)

GEMMA3 = copy(QWEN3, "Gemma 3", "gemma3", "Gemma3DecoderLayer", "Gemma3TextModel")._replace(
    attention=QWEN3.attention._replace(
        unset=("attn_logit_softcapping",), branch=Branch(norm="post_attention_layernorm")
    ),
    mlp=QWEN3.mlp._replace(
        norm="pre_feedforward_layernorm", branch=Branch(norm="post_feedforward_layernorm")
    ),
    own_norm=NormKind("eps", rms=True, unit_offset=True),
)

ESM = Family(
    "ESM",
    modeling("esm"),
    "EsmLayer",
    "EsmModel",
    "encoder.layer",
    BERT.attention._replace(
        norm="attention.LayerNorm",
        original=lambda layer, x, mask, **kwargs: layer.attention(x, attention_mask=mask, **kwargs),
        scale=lambda setting: setting("scaling") * setting("attention_head_size") ** -0.5,
    ),
    BERT.mlp._replace(
        activation="",
        fixed_activation="gelu",
        functions=("gelu",),
        norm="LayerNorm",
        original=lambda layer, x: layer.feed_forward_chunk(x),
    ),
    norm_first=True,
    rotary="position_embeddings",
    calls=CALLS._replace(
        rotates=lambda layer: getattr(layer.attention.self, "position_embedding_type", "") == "rotary"
    ),
    model=BaseModel(ALSO_READ),
)

FAMILIES = (GTE, GTE_REMOTE, NOMIC_BERT, JINA, MODERNBERT, EUROBERT, QWEN3, GEMMA3, ESM)
