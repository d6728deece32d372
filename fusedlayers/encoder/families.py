"""How a kind of layer is written down as data: where its parts are, and how its own code runs each block.

A path names a submodule of the layer. An empty path means that the family has no such part. A projection's
path that ends in an underscore is the start of its parameters' names, as in "self_attn.in_proj_".
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fusedlayers.runtime.host import Tensor


class Attention(NamedTuple):
    module: str  # holds the attributes that are named here
    head_size: str  # may be empty if `heads` is given
    weights_dropout: str  # a rate, or a dropout module
    projections: tuple[str, ...]  # Q, K and V, or one that packs them in that order
    out: str
    dropout: str
    norm: str
    original: Callable[..., Tensor]  # (layer, x, mask, **kwargs), with the norm and the residual
    heads: str = ""
    batch_first: str = ""  # if empty, the batch always comes first
    unset: tuple[str, ...] = ("is_causal",)  # the kernels do what the module does while these are off
    # Besides each `forward`, what the kernels replace: methods, and functions of the family's module.
    methods: tuple[str, ...] = ()
    functions: tuple[str, ...] = ("eager_attention_forward", "apply_rotary_pos_emb", "rotate_half")


class Mlp(NamedTuple):
    projections: tuple[str, ...]  # if gated: up and gate, or one that packs them in that order
    activation: str
    out: str
    dropout: str
    norm: str
    original: Callable[[Any, Tensor], Tensor]  # (layer, x), with the norm and the residual
    inner_dropout: str = ""
    gated: bool = False
    methods: tuple[str, ...] = ()


class Family(NamedTuple):
    name: str
    module: str  # defines both classes; empty for remote code
    layer_class: str
    model_class: str
    layers: str  # the list of layers, from the base model
    attention: Attention
    mlp: Mlp
    norm_first: bool | str = False  # or the layer's attribute that says so
    rotary: str = ""  # the layer's argument that holds (cos, sin)


class NormKind(NamedTuple):
    eps: str  # the names of two attributes
    shape: str = ""
    rms: bool = False


class ModuleKinds(NamedTuple):
    """A framework's stock modules. A class is given as itself, or by its module and name."""

    children: str  # the attribute that holds a module's submodules
    hooks: tuple[str, ...]  # and those that hold its hooks
    tensors: tuple[type, ...]  # the types of parameter whose values lie at their address
    lists: tuple[type, ...]
    linears: tuple[type, ...]
    out_first: bool  # as in `Projection`
    attention: tuple[type, ...]  # besides the classes of a family's own module
    norms: Mapping[Any, NormKind]  # a bare name is a class of the family's module
    dropouts: tuple[type, ...]
    activations: tuple[tuple[Any, str], ...]  # functions or classes, with the kernels' names for them
    number: Callable[[Any], float] = float
    dropout_settings: tuple[tuple[str, Any], ...] = ()  # attributes, with the values that the kernels assume
    idle_hooks: tuple[str, ...] = ()  # the names of hooks that the adapter allows for
    largest_eps: float = float("inf")
    embeddings: tuple[type, ...] = ()
    activation_modules: bool = True  # if not, a module in an activation's place is a replaced child
    adopted_methods: tuple[str, ...] = ()  # the full names of replacements that the adapter allows for
