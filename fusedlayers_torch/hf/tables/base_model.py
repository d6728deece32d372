"""How a base model treats its layers, and how one family's entry is copied for another."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusedlayers.encoder.families import Calls, Family

# What a base model does with a 2-D `attention_mask`. The first two pass a 4-D one on as it is.
KEYS_ONLY = "keys only"  # it hides the padded keys, and nothing else
STRUCTURED = "structured"  # it adds causality or a window
ALSO_READ = "also read"  # it hides the padded keys, but its own code needs the mask as it is
UNREAD = ""  # it takes none, or one that does not match the layers' tokens

# Where a base model's causality is stated.
ALWAYS, IN_EACH_LAYER = "always", "in each layer"

CALLS = Calls(unused=("position_ids", "use_cache", "cache_position", "encoder_attention_mask"))


class BaseModel(NamedTuple):
    """The `model` of a `Family`."""

    mask: str = KEYS_ONLY
    causal: str = ""
    layer_type: str = ""  # a layer's attribute that picks its mask, if `config.layer_types` does not
    layer_drop: Callable[[Any], float] | None = None  # the rate at which its loop leaves out a layer
    reads_padding: bool = False  # its result depends on padded positions, so they cannot be skipped
    repeats_bias: bool = False  # it copies one bias for each sequence
    outer_class: str = ""  # holds it and makes its mask, but passes it no extra keyword arguments
    always_eager: bool = False  # the layers have no config
    unless: str = ""  # a model or layer with this attribute set is left alone
    one_by_one: bool = False  # nothing is known of its loop
    is_registered: bool = False  # by a user, so nothing is known of its layers' keywords


def notes(family: Family) -> BaseModel:
    return family.model or BaseModel()


def modeling(package: str) -> str:
    return f"transformers.models.{package}.modeling_{package}"


def copy(family: Family, name: str, package: str, layer_class: str, model_class: str) -> Family:
    return family._replace(
        name=name, module=modeling(package), layer_class=layer_class, model_class=model_class
    )
