"""Models whose answers at real positions depend on the states at padded ones, which must then be computed."""

from torch import nn

from fusedlayers_torch.hf.tables.base_model import BaseModel

_HEADS = {
    "ForXVector": "convolves over the padded frames too",
    "ForAudioFrameClassification": "has a loss over all frames",
    "DPRReader": "takes a softmax over all positions",
}


def _stock_names(module: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")]


def finds_last_token_by_id(module: nn.Module) -> bool:
    """Without `input_ids` or a `pad_token_id`, such a classifier pools the last position, padded or not."""
    is_classifier = any(name.endswith("ForSequenceClassification") for name in _stock_names(module))
    return is_classifier and "score" in module._modules


def why_last_position_is_read(module: nn.Module, notes: BaseModel | None) -> str | None:
    """The rest of a sentence about `module`. `notes` are its own, if it is a base model."""
    if notes and notes.reads_padding:
        return "pools the last position, padded or not"
    for child in module.children() if _stock_names(module) else ():
        if getattr(child, "summary_type", "first") != "first":
            return f"summarises the sequence by {child.summary_type!r}, padded or not"
    return None


def why_padding_is_read(module: nn.Module, notes: BaseModel | None) -> str | None:
    """As `why_last_position_is_read`, for any padded position."""
    names, expansion = _stock_names(module), getattr(module, "query_expansion", None)
    if isinstance(expansion, dict) and not expansion.get("attend"):  # sentence-transformers' ColBERT
        return "scores the masked tokens that expand a query"
    if "GenerationMixin" in names and not getattr(module.config, "is_encoder_decoder", False):
        return "predicts the first token after left padding from a padded position"
    for suffix, reason in _HEADS.items():
        if any(name.endswith(suffix) for name in names):
            return reason
    if names and type(module._modules.get("adapter")).__name__.endswith("Adapter"):
        return "has an adapter that convolves over the padded frames too"
    return why_last_position_is_read(module, notes)
