"""A tiny whole model, and padded input for it, for each entry of the table of families."""

import importlib
import inspect
import unittest
import warnings

import torch
import transformers

from fusedlayers_torch.hf.families import FAMILIES
from fusedlayers_torch.hf.tables.base_model import notes
from tests.pytorch.support import DEVICE, patched, random_tensor, randomized
from tests.support.seeds import rng

LAYERS, VOCABULARY, LENGTHS = 2, 50, (14, 9)
BY_NAME = {family.name: family for family in FAMILIES if family.module}

# A config takes those that it has.
_SIZES = {
    # At ReLU's kink, rounding would decide the gradient.
    **dict.fromkeys(("activation_function", "feed_forward_proj"), "gelu"),
    **dict.fromkeys(("hidden_size", "d_model", "dim", "projection_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "num_layers", "n_layers"), LAYERS),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "num_heads", "n_heads"), 2),
    **dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "d_ff", "hidden_dim"), 40),
    **dict.fromkeys(("vocab_size", "pronunciation_vocab_size", "shape_vocab_size"), VOCABULARY),
    **dict.fromkeys(("embedding_size", "pronunciation_embed_dim", "shape_embed_dim"), 16),
    **dict.fromkeys(("bos_token_id", "cls_token_id", "sep_token_id", "decoder_start_token_id"), 2),
    **{"pad_token_id": 1, "eos_token_id": 3, "mask_token_id": 2, "max_position_embeddings": 32},
    **{"max_2d_position_embeddings": 4, "max_depth": 2, "xpath_unit_hidden_size": 4, "use_cache": False},
    **{"head_dim": 16, "d_kv": 24, "num_key_value_heads": 1, "sliding_window": 4, "local_attention": 6},
    **{"image_size": 12, "patch_size": 4, "mlp_ratio": 1, "num_patches": 9, "pooler_output_size": 32},
    **{"num_frames": 2, "tubelet_size": (2, 4, 4), "num_mel_bins": 12, "max_length": 12},
    **{"frequency_stride": 4, "time_stride": 4, "max_source_positions": 14, "mask_ratio": 0.0},
    **{"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (2,), "mask_time_prob": 0.0},
    **{"num_conv_pos_embeddings": 3, "num_conv_pos_embedding_groups": 2, "conv_pos_kernel_size": 3},
}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "ModernBERT": _WINDOWED,
    "Qwen3": {**_WINDOWED, "use_sliding_window": True, "head_dim": 24, "attention_bias": True},
    "Gemma 3": {
        **_WINDOWED,
        "use_bidirectional_attention": True,
        "sliding_window": 6,
        "query_pre_attn_scalar": 9,
    },
    "ESM": {"position_embedding_type": "rotary"},
    "DeBERTa-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "BEiT": {"use_relative_position_bias": True, "use_shared_relative_position_bias": True},
    "DINOv3": {"num_register_tokens": 2, "pos_embed_rescale": None},
    **{name: {"do_stable_layer_norm": True} for name in BY_NAME if name.endswith("pre-norm")},
}
_SPEECH = "wav2vec2", "HuBERT", "UniSpeech", "data2vec audio"


def _whole_class(family):
    """The smallest class that makes the family's layers from a config, and takes a user's input."""
    module = importlib.import_module(family.module)
    prefix = family.layer_class.removesuffix("StableLayerNorm").removesuffix("Layer").removesuffix("Encoder")
    if family.model_class.endswith("Stack"):
        return getattr(module, family.model_class.replace("Stack", "EncoderModel"))
    own = getattr(module, notes(family).outer_class or family.model_class, object)
    is_whole = issubclass(own, transformers.PreTrainedModel)
    if is_whole and "hidden_states" not in inspect.signature(own.forward).parameters:
        return own
    return getattr(module, f"{prefix}VisionTransformer", None) or getattr(module, f"{prefix}Model")


def _config_class(kind):
    hinted = inspect.signature(kind.__init__).parameters["config"].annotation
    is_specific = isinstance(hinted, type) and hinted not in (
        inspect.Parameter.empty,
        transformers.PreTrainedConfig,
    )
    return hinted if is_specific else kind.config_class


def is_rate(name, value):
    return isinstance(value, float) and "drop" in name


def _keep_activations_near_one(module):
    """Where `randomized` alone would not, and the comparison would be of magnified rounding."""
    if hasattr(module, "key_value_proj_dim"):  # T5 does not scale its scores, so its own start scales Q
        module.q.weight.data *= module.key_value_proj_dim**-0.5
    elif type(module).__name__ == "Gemma3RMSNorm":  # it scales by 1 + weight
        module.weight.data -= 1
    elif hasattr(module, "xpath_embeddings"):  # they are the same for each token, and would drown the words
        module.word_embeddings.weight.data *= 6


def tiny_model(name, dtype="float32", head=None, **settings):
    """In training mode, with every dropout rate at zero, and distinct random values in every parameter."""
    try:
        kind = _whole_class(BY_NAME[name])
    except ModuleNotFoundError:
        raise unittest.SkipTest(f"transformers {transformers.__version__} has no {name}") from None
    config_class = _config_class(kind)
    defaults = config_class().to_dict()
    sizes = {key: value for key, value in _SIZES.items() if key in defaults}
    sizes |= {key: 0.0 for key, value in defaults.items() if is_rate(key, value)}
    config = config_class(**sizes | SETTINGS.get(name, {}) | settings)
    model = randomized((head or kind)(config)).to(DEVICE, getattr(torch, dtype))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and not any(is_rate(*item) for item in settings.items()):
            module.p = 0.0  # some rates are not in the config
        _keep_activations_near_one(module)
    return model.train()


def real_tokens(lengths=LENGTHS):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(DEVICE)


def tiny_inputs(name, model, dtype="float32"):
    """Text and speech are padded, and images are not."""
    takes, real = inspect.signature(model.forward).parameters, real_tokens()
    if name.startswith(_SPEECH):  # two samples make a frame
        return {
            "input_values": random_tensor(2, 28, dtype=dtype),
            "attention_mask": real.repeat_interleave(2, 1).long(),
        }
    if "input_ids" in takes:
        ids = torch.from_numpy(rng(4).integers(4, VOCABULARY, real.shape)).to(DEVICE)
        ids[[0, 1], [length - 1 for length in LENGTHS]] = 3  # where CLIP pools
        return {"input_ids": ids.masked_fill(~real, 1), "attention_mask": real.long()}
    if "input_features" in takes:
        return {"input_features": random_tensor(2, 12, 28, dtype=dtype)}
    if "input_values" in takes:
        return {"input_values": random_tensor(2, 12, 12, dtype=dtype)}
    if "spatial_shapes" in takes:
        shapes, mask = torch.tensor([[3, 3], [2, 3]]), real_tokens((9, 6)).long()
        return {
            "pixel_values": random_tensor(2, 9, 48, dtype=dtype),
            "pixel_attention_mask": mask,
            "spatial_shapes": shapes,
        }
    frames = (2,) if name == "ViViT" else ()
    noise = {"noise": random_tensor(2, 9)} if "noise" in takes else {}
    return {"pixel_values": random_tensor(2, *frames, 3, 12, 12, dtype=dtype), **noise}


def quietly_patched(model, **options):
    with warnings.catch_warnings(action="ignore"):  # of what is only partly fused
        return patched(model, **options)


def at_real_tokens(model):
    def call(**inputs):
        out, mask = model(**inputs)[0], inputs.get("attention_mask")
        return out if mask is None else out * mask[:, :: mask.shape[1] // out.shape[1], None]

    return call
