"""The encoders of encoder-decoder models, and of speech models."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusedlayers.encoder.families import Attention, Branch, Calls, Family, Mlp, NormKind
from fusedlayers_torch.hf.tables.base_model import ALSO_READ, UNREAD, BaseModel, copy, modeling


def _t5_bias(layer: Any, x: Tensor, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """The first layer makes it, and the stack hands it to the others."""
    attention, bias = layer.layer[0].SelfAttention, arguments.get("position_bias")
    length = x.shape[1]
    if bias is None and attention.has_relative_attention_bias:
        bias = attention.compute_bias(length, length, device=x.device).contiguous()
    elif bias is None:  # a later layer must not make one
        bias = x.new_zeros((1, attention.n_heads, length, length))
    return arguments.get("attention_mask"), bias


_CLAMPED = Branch(clamps=True)
_T5_MLP = Mlp(
    projections=("layer.1.DenseReluDense.wi",),
    activation="layer.1.DenseReluDense.act",
    inner_dropout="layer.1.DenseReluDense.dropout",
    out="layer.1.DenseReluDense.wo",
    dropout="layer.1.dropout",
    norm="layer.1.layer_norm",
    branch=_CLAMPED,
)

T5 = Family(
    "T5 encoder",
    modeling("t5"),
    "T5Block",
    "T5Stack",
    "block",
    Attention(
        module="layer.0.SelfAttention",
        head_size="key_value_proj_dim",
        weights_dropout="dropout",
        projections=tuple(f"layer.0.SelfAttention.{part}" for part in "qkv"),
        out="layer.0.SelfAttention.o",
        dropout="layer.0.dropout",
        norm="layer.0.layer_norm",
        branch=_CLAMPED,
    ),
    _T5_MLP._replace(
        projections=("layer.1.DenseReluDense.wi_1", "layer.1.DenseReluDense.wi_0"),
        gated=True,
        otherwise=_T5_MLP,
    ),
    norm_first=True,
    calls=Calls(
        unused=("position_bias",),
        bias=_t5_bias,
        result=lambda x, bias: (x, bias, None),
        casts_weights=True,  # loading in fp16 leaves `wo` in fp32
    ),
    own_norm=NormKind("variance_epsilon", rms=True),
    model=BaseModel(unless="is_decoder"),
)

BART = Family(
    "BART encoder",
    modeling("bart"),
    "BartEncoderLayer",
    "BartEncoder",
    "layers",
    Attention(
        module="self_attn",
        head_size="head_dim",
        weights_dropout="dropout",
        projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        dropout="dropout",
        norm="self_attn_layer_norm",
    ),
    Mlp(
        projections=("fc1",),
        activation="activation_fn",
        inner_dropout="activation_dropout",
        out="fc2",
        dropout="dropout",
        norm="final_layer_norm",
    ),
    model=BaseModel(layer_drop=lambda encoder: encoder.layerdrop),
)

MBART = copy(BART, "mBART encoder", "mbart", "MBartEncoderLayer", "MBartEncoder")._replace(
    mlp=BART.mlp._replace(branch=_CLAMPED), norm_first=True
)

WHISPER = copy(MBART, "Whisper encoder", "whisper", "WhisperEncoderLayer", "WhisperEncoder")._replace(
    model=BART.model._replace(mask=UNREAD)
)

WAV2VEC2 = Family(
    "wav2vec2",
    modeling("wav2vec2"),
    "Wav2Vec2EncoderLayer",
    "Wav2Vec2Encoder",
    "layers",
    Attention(
        module="attention",
        head_size="head_dim",
        weights_dropout="dropout",
        projections=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        out="attention.out_proj",
        dropout="dropout",
        norm="layer_norm",
    ),
    Mlp(
        projections=("feed_forward.intermediate_dense",),
        activation="feed_forward.intermediate_act_fn",
        inner_dropout="feed_forward.intermediate_dropout",
        out="feed_forward.output_dense",
        dropout="feed_forward.output_dropout",
        norm="final_layer_norm",
        absent=("adapter_layer",),
    ),
    model=BaseModel(ALSO_READ, layer_drop=lambda encoder: encoder.config.layerdrop),
)


def _both_norm_orders(name: str, package: str, prefix: str) -> tuple[Family, Family]:
    layer, model = f"{prefix}EncoderLayer", f"{prefix}Encoder"
    stable = copy(WAV2VEC2, f"{name} pre-norm", package, f"{layer}StableLayerNorm", f"{model}StableLayerNorm")
    return copy(WAV2VEC2, name, package, layer, model), stable._replace(norm_first=True)


FAMILIES = (
    T5,
    copy(T5, "mT5 encoder", "mt5", "MT5Block", "MT5Stack"),
    BART,
    copy(BART, "Marian encoder", "marian", "MarianEncoderLayer", "MarianEncoder"),
    copy(BART, "PLBart encoder", "plbart", "PLBartEncoderLayer", "PLBartEncoder"),
    copy(
        BART,
        "BlenderbotSmall encoder",
        "blenderbot_small",
        "BlenderbotSmallEncoderLayer",
        "BlenderbotSmallEncoder",
    ),
    MBART,
    copy(MBART, "Blenderbot encoder", "blenderbot", "BlenderbotEncoderLayer", "BlenderbotEncoder"),
    copy(MBART, "M2M100 encoder", "m2m_100", "M2M100EncoderLayer", "M2M100Encoder"),
    copy(MBART, "Pegasus encoder", "pegasus", "PegasusEncoderLayer", "PegasusEncoder"),
    WHISPER,
    *_both_norm_orders("wav2vec2", "wav2vec2", "Wav2Vec2"),
    *_both_norm_orders("HuBERT", "hubert", "Hubert"),
    *_both_norm_orders("UniSpeech", "unispeech", "UniSpeech"),
    *_both_norm_orders("UniSpeech-SAT", "unispeech_sat", "UniSpeechSat"),
    copy(
        WAV2VEC2, "data2vec audio", "data2vec", "Data2VecAudioEncoderLayer", "Data2VecAudioEncoder"
    )._replace(module=f"{modeling('data2vec')}_audio"),
)
