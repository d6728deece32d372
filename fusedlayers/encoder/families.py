"""How a kind of layer is written down as data: where its parts are, and how its own code runs each block.

A path names a submodule of the layer. An empty path means that the family has no such part, and so does an
`Identity` at the path of a dropout, a norm or a `Branch`'s part. A projection's path that ends in an
underscore is the start of its parameters' names, as in "self_attn.in_proj_".
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fusedlayers.runtime.host import Tensor

# The forms of a layer's mask.
SCORES = "scores"  # broadcasts to [batch, heads, length, length]; additive, or true where visible
ADDITIVE = "additive"  # the same, but only floats are understood
VISIBLE = "visible"  # [batch, length], zero at padding
PADDING = "padding"  # [batch, length], true at padding


class Branch(NamedTuple):
    """What a pre-norm block does between its last projection and the residual sum, besides dropout."""

    norm: str = ""
    scale: str = ""  # the path of LayerScale's parameter
    drop_path: str = ""  # a module with a `drop_prob`
    clamps: bool = False  # the sum, in fp16


class Attention(NamedTuple):
    module: str  # holds the attributes that are named here; empty for the layer itself
    head_size: str  # may be empty if `heads` is given
    # An attribute with a rate or a module's `p`; or the path of a module that is called; or a function that
    # chooses one, from a getter of attributes.
    weights_dropout: str | Callable[[Callable[[str], Any]], str]
    projections: tuple[str, ...]  # Q, K and V, or one that packs them in that order
    out: str
    dropout: str  # a module, or a rate
    norm: str
    # (layer, x, mask, **kwargs), with the norm and the residual. Without it, a layer falls back as a whole.
    original: Callable[..., Tensor] | None = None
    heads: str = ""
    batch_first: str = ""  # if empty, the batch always comes first
    unset: tuple[str, ...] = ("is_causal",)  # the kernels do what the module does while these are off
    # Besides each `forward`, what the kernels replace: methods, and functions of the family's module.
    methods: tuple[str, ...] = ()
    functions: tuple[str, ...] = ("eager_attention_forward", "apply_rotary_pos_emb", "rotate_half")
    # Of the scores: an attribute, or a function of a getter of attributes. Without one, head_size ** -0.5.
    scale: str | Callable[[Callable[[str], Any]], float] = "scaling"
    window: str = ""  # an attribute as in `HeadLayout`; it counts only where it stands for the model's mask
    head_norms: tuple[str, ...] = ()  # over each head of Q and of K
    branch: Branch = Branch()
    absent: tuple[str, ...] = ()  # the paths of optional parts that have no kernel
    obstacle: str = ""  # why no kernel covers this block, if none ever does
    otherwise: Any = None  # the `Attention` of a layer that lacks one of these `projections`


class Mlp(NamedTuple):
    projections: tuple[str, ...]  # if gated: up and gate, or one that packs them in that order
    activation: str  # a module or a function
    out: str
    dropout: str
    norm: str
    original: Callable[[Any, Tensor], Tensor] | None = None  # (layer, x), with the norm and the residual
    inner_dropout: str = ""
    gated: bool = False
    methods: tuple[str, ...] = ()
    gate_first: bool = False
    fixed_activation: str = ""  # in place of `activation`: the kernels' name for one that the code spells out
    functions: tuple[str, ...] = ()
    branch: Branch = Branch()
    absent: tuple[str, ...] = ()
    otherwise: Any = None


class NormKind(NamedTuple):
    eps: str  # the names of two attributes
    shape: str = ""
    rms: bool = False
    unit_offset: bool = False  # it scales by 1 + weight
    default_eps: Callable[[Tensor], float] | None = (
        None  # for an eps of None, from one of the block's weights
    )


class Calls(NamedTuple):
    """How a layer is called. Its first argument is the hidden states.

    Any other that is not named here, and does not have its default, makes it run its own code.
    """

    mask: str = "attention_mask"
    mask_form: str = SCORES
    unused: tuple[str, ...] = ()  # arguments that do not change the result
    # From (layer, x, arguments), the mask and an additive bias of the scores, each of which may be None.
    bias: Callable[[Any, Tensor, Mapping[str, Any]], tuple[Any, Any]] | None = None
    result: Callable[[Tensor, Any], Any] | None = (
        None  # what it returns, from the hidden states and that bias
    )
    rotates: Callable[[Any], bool] | None = None  # whether a layer uses its rotary tables, if not all do
    casts_weights: bool = False  # its own code copes with parameters of several dtypes


class Family(NamedTuple):
    name: str
    module: str  # defines both classes; empty for remote code
    layer_class: str
    model_class: str  # of a transformers model, whose extra keyword arguments reach the layers; or empty
    layers: str  # the list of layers, from that model; "*" stands for each entry of a list on the way
    attention: Attention
    mlp: Mlp
    norm_first: bool | str = False  # or the layer's attribute that says so
    rotary: str = ""  # the layer's argument that holds (cos, sin)
    calls: Calls = Calls()
    own_norm: NormKind | None = None  # for a norm of a class that is not the framework's
    classes: tuple[Any, ...] = ()  # of parts that `module` does not define, as themselves or by full name
    model: Any = None  # an adapter's notes on `model_class`

    @classmethod
    def of(cls, layer_class: type, attention: Attention, mlp: Mlp, **fields: Any) -> "Family":
        """For a layer class that stands alone. `fields` are those that have defaults."""
        if not isinstance(layer_class, type):
            raise TypeError(f"layer_class must be a class, not a {type(layer_class).__name__}")
        return cls(
            layer_class.__name__,
            layer_class.__module__,
            layer_class.__qualname__,
            "",
            "",
            attention,
            mlp,
            **fields,
        )

    @property
    def has_originals(self) -> bool:
        return self.attention.original is not None and self.mlp.original is not None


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
    is_constant: Callable[[Tensor], bool]  # whether a tensor of one element may be read as a number
    number: Callable[[Any], float] = float
    dropout_settings: tuple[tuple[str, Any], ...] = ()  # attributes, with the values that the kernels assume
    idle_hooks: tuple[str, ...] = ()  # the names of hooks that the adapter allows for
    largest_eps: float = float("inf")
    embeddings: tuple[type, ...] = ()
    activation_modules: bool = True  # if not, a module in an activation's place is a replaced child
    adopted_methods: tuple[str, ...] = ()  # the full names of replacements that the adapter allows for
    identities: tuple[Any, ...] = ()
    # For each class that wraps a linear layer, by full name: a function of a `Finder` and its path.
    wrapped_linears: tuple[tuple[str, Callable[[Any, str], Any]], ...] = ()
