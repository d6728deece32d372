"""ViT and its kin, and both towers of CLIP and its kin."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusedlayers.encoder.families import Attention, Branch, Calls, Family, Mlp
from fusedlayers_torch.hf.tables.base_model import ALWAYS, STRUCTURED, UNREAD, BaseModel, copy, modeling

_UNMASKED = BaseModel(UNREAD)

VIT = Family(
    "ViT",
    modeling("vit"),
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


def _beit_bias(layer: Any, x: Tensor, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """A bias that all layers share comes as the mask, and a layer may have one of its own."""
    mask = arguments.get("attention_mask")
    if layer.relative_position_bias is None:
        return (None, mask) if isinstance(mask, Tensor) and mask.is_floating_point() else (mask, None)
    patches = tuple([size // layer.patch_size for size in arguments["resolution"]])
    interpolates = arguments.get("interpolate_pos_encoding", False)
    bias = layer.relative_position_bias(patches, interpolates, dim_size=x.shape[1])
    return None, bias if mask is None else bias + mask


BEIT = copy(VIT, "BEiT", "beit", "BeitLayer", "BeitModel")._replace(
    attention=VIT.attention._replace(original=None, branch=Branch(scale="lambda_1", drop_path="drop_path")),
    mlp=VIT.mlp._replace(original=None, branch=Branch(scale="lambda_2", drop_path="drop_path")),
    calls=Calls(unused=("interpolate_pos_encoding", "resolution"), bias=_beit_bias),
    model=_UNMASKED,
)

_DINO_ATTENTION = VIT.attention._replace(
    dropout="",
    norm="norm1",
    original=None,
    branch=Branch(scale="layer_scale1.lambda1", drop_path="drop_path"),
)
_DINO_MLP = VIT.mlp._replace(
    dropout="",
    norm="norm2",
    original=None,
    branch=Branch(scale="layer_scale2.lambda1", drop_path="drop_path"),
)
_DINO_GATED = _DINO_MLP._replace(
    projections=("mlp.up_proj", "mlp.gate_proj"), activation="mlp.act_fn", out="mlp.down_proj", gated=True
)
# transformers 5.17 has these.
_EARLIER_ATTENTION = _DINO_ATTENTION._replace(
    module="attention.attention",
    head_size="attention_head_size",
    weights_dropout="dropout_prob",
    projections=tuple(f"attention.attention.{part}" for part in ("query", "key", "value")),
    out="attention.output.dense",
    dropout="attention.output.dropout",
)
_EARLIER_MLP = _DINO_GATED._replace(
    projections=("mlp.weights_in",),
    fixed_activation="silu",
    out="mlp.weights_out",
    gate_first=True,
    otherwise=_DINO_MLP._replace(activation="mlp.activation"),
)

DINOV2 = Family(
    "DINOv2",
    modeling("dinov2"),
    "Dinov2Layer",
    "Dinov2Encoder",
    "layer",
    _DINO_ATTENTION._replace(otherwise=_EARLIER_ATTENTION),
    _DINO_GATED._replace(otherwise=_DINO_MLP._replace(otherwise=_EARLIER_MLP)),
    norm_first=True,
    model=_UNMASKED,
)

DINOV3 = copy(DINOV2, "DINOv3", "dinov3_vit", "DINOv3ViTLayer", "DINOv3ViTEncoder")._replace(
    attention=_DINO_ATTENTION._replace(weights_dropout="dropout"),
    mlp=_DINO_GATED._replace(otherwise=_DINO_GATED._replace(projections=("mlp.up_proj",), gated=False)),
    rotary="position_embeddings",
)

CLIP_VISION = Family(
    "CLIP vision",
    modeling("clip"),
    "CLIPEncoderLayer",
    "CLIPVisionModel",
    "encoder.layers",
    Attention(
        module="self_attn",
        head_size="head_dim",
        weights_dropout="dropout",
        projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        dropout="",
        norm="layer_norm1",
        original=lambda layer, x, mask, **kwargs: (
            x + layer.self_attn(layer.layer_norm1(x), attention_mask=mask, **kwargs)[0]
        ),
        unset=(),
        scale="scale",
    ),
    VIT.mlp._replace(
        dropout="", norm="layer_norm2", original=lambda layer, x: x + layer.mlp(layer.layer_norm2(x))
    ),
    norm_first=True,
    model=_UNMASKED,
)
_CAUSAL_TEXT = BaseModel(STRUCTURED, causal=ALWAYS)
_POOLS_THE_END = BaseModel(reads_padding=True)


def _towers(name: str, package: str, prefix: str, text: BaseModel, kind: str = "Model") -> list[Family]:
    layer = f"{prefix}EncoderLayer"
    return [
        copy(CLIP_VISION, f"{name} text", package, layer, f"{prefix}Text{kind}")._replace(model=text),
        copy(CLIP_VISION, f"{name} vision", package, layer, f"{prefix}Vision{kind}"),
    ]


FAMILIES = (
    VIT,
    copy(VIT, "DeiT", "deit", "DeiTLayer", "DeiTModel"),
    copy(VIT, "I-JEPA", "ijepa", "IJepaLayer", "IJepaModel"),
    copy(VIT, "ViT-MAE", "vit_mae", "ViTMAELayer", "ViTMAEModel"),
    copy(VIT, "ViT-MSN", "vit_msn", "ViTMSNLayer", "ViTMSNModel"),
    copy(VIT, "ViViT", "vivit", "VivitLayer", "VivitModel"),
    copy(VIT, "AST", "audio_spectrogram_transformer", "ASTLayer", "ASTModel"),
    BEIT,
    DINOV2,
    copy(
        DINOV2,
        "DINOv2 with registers",
        "dinov2_with_registers",
        "Dinov2WithRegistersLayer",
        "Dinov2WithRegistersEncoder",
    ),
    DINOV3,
    *_towers("CLIP", "clip", "CLIP", _CAUSAL_TEXT),
    *_towers("MetaCLIP 2", "metaclip_2", "MetaClip2", _CAUSAL_TEXT),
    *_towers("OWL-ViT", "owlvit", "OwlViT", _CAUSAL_TEXT, "Transformer"),
    *_towers("OWLv2", "owlv2", "Owlv2", _CAUSAL_TEXT, "Transformer"),
    *_towers("SigLIP", "siglip", "Siglip", _POOLS_THE_END),
    *_towers("SigLIP 2", "siglip2", "Siglip2", _POOLS_THE_END),
    copy(CLIP_VISION, "AltCLIP vision", "altclip", "AltCLIPEncoderLayer", "AltCLIPVisionModel"),
    copy(
        CLIP_VISION, "Chinese-CLIP vision", "chinese_clip", "ChineseCLIPVisionLayer", "ChineseCLIPVisionModel"
    ),
    copy(CLIP_VISION, "Idefics2 vision", "idefics2", "Idefics2EncoderLayer", "Idefics2Encoder")._replace(
        layers="layers"
    ),
    copy(CLIP_VISION, "Idefics3 vision", "idefics3", "Idefics3EncoderLayer", "Idefics3Encoder")._replace(
        layers="layers"
    ),
    copy(CLIP_VISION, "SmolVLM vision", "smolvlm", "SmolVLMEncoderLayer", "SmolVLMEncoder")._replace(
        layers="layers"
    ),
)
