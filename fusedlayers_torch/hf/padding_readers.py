"""Models whose answers at real positions depend on the states at padded ones, which must then be computed."""

from torch import nn

from fusedlayers_torch.hf.tables.base_model import BaseModel

_HEADS = {
    "ForXVector": "convolves over the padded frames too",
    "ForAudioFrameClassification": "has a loss over all frames",
    "ForCausalLM": "predicts the first token after left padding from a padded position",
}


def why_padding_is_read(module: nn.Module, notes: BaseModel | None) -> str | None:
    """The rest of a sentence about `module`. `notes` are its own, if it is a base model."""
    if notes and notes.reads_padding:
        return "pools the last position, padded or not"
    names = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")]
    for suffix, reason in _HEADS.items():
        if any(name.endswith(suffix) for name in names):
            return reason
    for name, child in module.named_children() if names else ():
        if name == "adapter" and type(child).__name__.endswith("Adapter"):
            return "has an adapter that convolves over the padded frames too"
        if getattr(child, "summary_type", "first") != "first":
            return f"summarises the sequence by {child.summary_type!r}, padded or not"
    return None
